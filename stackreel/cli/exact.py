"""The parts of `top`, `slow` and `locks` that come from exact traces."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from stackreel.cli.terminal import clock, count, culprit, duration, location, table

Answer = dict[str, Any]
_NOTES_SHOWN = 5
_LATE = 50_000  # microseconds
_WAITS_OF_A_LINE = 2


def session_lines(sessions: list[Answer]) -> Iterator[str]:
    """What each trace timed, and whatever it is known to have missed."""
    traces: dict[tuple[str, str], list[Answer]] = {}
    for session in sessions:
        traces.setdefault((session["trace"], session["mode"]), []).append(session)
    for (name, mode), same in traces.items():
        what = {
            "all": "every call",
            "ring": "each thread's last calls",
            "long": f"calls of {duration(same[0]['threshold'])} or more",
        }.get(mode, "every lock operation")
        processes = count(len({session["pid"] for session in same}), "process")
        span = f"{clock(min(each['start'] for each in same))} to {clock(max(each['end'] for each in same))}"
        yield f"exact, from trace {name}: {' '.join([what, *same[0]['filters']])}; {processes}, {span}"
        first = min(each["start"] for each in same)
        if late := {each["pid"] for each in same if each["start"] > first + _LATE}:
            yield f"{count(len(late), 'process')} joined later; what they did before that is missing"
    notes = [f"pid {session['pid']}: {note}" for session in sessions for note in _notes(session)]
    yield from notes[:_NOTES_SHOWN]
    if len(notes) > _NOTES_SHOWN:
        yield f"and {len(notes) - _NOTES_SHOWN:,} more notes; --json lists them"
    if muted := max((session["muted"] for session in sessions), default=0):
        yield f"{count(muted, 'short, frequent function')} muted; `slow` estimates those from samples"


def _notes(session: Answer) -> Iterator[str]:
    if session["problem"]:
        yield session["problem"]
    if session["dropped"]:
        what = "hold or wait" if session["mode"] == "locks" else "call"
        yield f"dropped {count(session['dropped'], what)} that came too fast or too deep"
    if session["damaged"]:
        yield f"damaged batches left out: {session['damaged']:,}"
    for name in session["overlapped"]:
        yield f"trace {name} overlaps it and is left out; see it with --trace"


def _precise(microseconds: float) -> str:
    return f"{microseconds:.1f} µs" if microseconds < 9.95 else duration(microseconds)


def call_lines(exact: Answer) -> Iterator[str]:
    yield from session_lines(exact["sessions"])
    rows = [
        (
            f"{row['calls']:,}",
            "-" if row["self"] is None else duration(row["self"]),
            "≥" * row["at_least"] + duration(row["total"]),
            "≥" * row["at_least"] + _precise(row["total"] / row["calls"]) if row["calls"] else "-",
            duration(row["longest"]),
            row["name"],
            location(row["file"], row["line"]),
        )
        for row in exact["rows"]
    ]
    if not rows:
        is_ring = any(each["mode"] == "ring" and not each["ended"] for each in exact["sessions"])
        yield "no calls yet; `stackreel trace dump` fetches a ring" if is_ring else "no such call was made"
        return
    yield ""
    yield from table(rows, ">>>>><<", ("CALLS", "SELF", "TOTAL", "EACH", "LONGEST", "FUNCTION", ""))
    if exact["more"]:
        yield f"and {exact['more']:,} more; -n 0 shows all"


def lock_lines(exact: Answer | None) -> Iterator[str]:
    if not exact:
        return
    yield ""
    yield from session_lines(exact["sessions"])
    if not exact["lines"]:
        yield "no lock was used"
        return
    rows = [
        (
            "-" if row["condition"] else f"{row['acquired']:,}",
            "-" if row["condition"] else duration(row["held"]),
            f"{row['waits']:,}",
            duration(row["waited"]) if row["waits"] else "-",
            row["lock"] + " (condition)" * row["condition"],
            f"{row['function']}  {location(row['file'], row['line'])}",
        )
        for row in exact["lines"]
    ]
    yield ""
    yield from table(rows, ">>>><<", ("taken", "held", "waits", "waited", "lock", "in"))
    if exact["more"]:
        yield f"and {count(exact['more'], 'more line')}; raise --limit"
    if exact["waits"]:
        yield ""
        yield "the longest waits:"
    shown: Counter[tuple[str, int]] = Counter()
    for wait in exact["waits"]:
        shown[line := (wait["file"], wait["line"])] += 1
        if shown[line] > _WAITS_OF_A_LINE:
            continue
        outcome = " so far" * wait["ongoing"] + ", then gave up" * wait["failed"]
        length = duration(wait["end"] - wait["start"]) + outcome
        when = clock(wait["start"], tenths=True)
        yield f"{when}  {length}  {wait['lock']}: {wait['thread']} in {culprit(wait)}"
        if not (holder := wait["holder"]):
            yield "  holder unknown: it was taken before the trace and not released during it"
        else:
            where = f"in {culprit(holder['took'])}" if holder["took"] else "before the trace"
            yield f"  held by {holder['thread']}, taken {where}"
