"""`stackreel hang`"""

import sys
from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli.locks import UNKNOWN_HOLDERS, holder_lines, lock_label, too_old_lines
from stackreel.cli.quantities import DURATION
from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import (
    BY_DESIGN,
    clock,
    count,
    culprit,
    doing,
    duration,
    location,
    screen_width,
    table,
    width_of,
    wrapped_table,
)
from stackreel.daemon.query.selection import SECOND

DEADLOCK_STATUS = 3
_NAMES_SHOWN = 8


@click.command()
@click.option(
    "--threshold", type=DURATION, default="10s", show_default=True, help="How long counts as stuck."
)
@click.option(
    "-n", "--limit", type=click.IntRange(1, 1000), default=10, show_default=True, help="Stuck places to list."
)
@query_options
def hang(select: Select, threshold: float, limit: int, as_json: bool) -> None:
    """Find deadlocks and stuck threads; exit status 3 on a deadlock."""
    answer = select.ask("hang", threshold=max(1, round(threshold * SECOND)), limit=limit)
    show(answer, as_json, _render)
    if not all(each["resolved"] for each in answer["deadlocks"]):
        sys.exit(DEADLOCK_STATUS)


def _render(answer: dict[str, Any]) -> Iterator[str]:
    yield from too_old_lines(answer, "deadlocks")
    for deadlock in answer["deadlocks"]:
        yield from _deadlock(deadlock)
    notable = [each for each in answer["stuck"] if not each["routine"]]
    contended = [each for each in notable if each["contention"] and each["ongoing"]]
    unproved = [each for each in contended if not (each["holder"] or each["timed"])]
    if unproved and not answer["deadlocks"]:
        yield "no deadlock is proved, but there may be one: not every holder is known"
    elif not answer["deadlocks"]:
        calm = not (answer["stuck"] or answer["queued_tasks"])
        yield "no deadlock found" + f", and no work stuck for {duration(answer['threshold'])}" * calm
    for stuck in notable:
        yield ""
        yield from _stuck(stuck)
    if unproved:
        yield from ("", UNKNOWN_HOLDERS)
    if routine := answer["stuck"][len(notable) :]:
        yield from ("", BY_DESIGN)
        rows = [
            (duration(each["end"] - each["start"]), f"{_some(each['threads'])}: {_doing(each)}")
            for each in routine
        ]
        for lines in wrapped_table(rows, ">"):
            yield from lines
    if more := answer["stuck_count"] - len(answer["stuck"]):
        yield f"and {more} more; raise --limit to see them"
    if queued := answer["queued_tasks"]:
        yield from (
            "",
            f"Queued for an asyncio Lock or Semaphore: {count(queued, 'task')}. See `stackreel tasks`.",
        )


def _deadlock(deadlock: dict[str, Any]) -> Iterator[str]:
    where = f"in pid {deadlock['pid']} ({deadlock['service']})"
    start, end = clock(deadlock["start"]), clock(deadlock["end"])
    if deadlock["resolved"]:
        yield f"A cycle of waits {where} from {start} to about {end}, after which the process went on"
    else:
        yield f"DEADLOCK {where} since {start}" + f", last seen at {end}" * (not deadlock["ongoing"])
    rows = [
        (
            each["thread"],
            _holds(each["holds"])
            + _wants(each["wants"], each["holds"]["lock"] * (len(deadlock["cycle"]) > 1)),
            f"{each['function']}  {location(each['file'], each['line'])}",
        )
        for each in deadlock["cycle"]
    ]
    lines = [f"  {line}" for line in table(rows, "<<<", fit=False)]
    if (width := screen_width()) and any(width_of(line) > width for line in lines):
        # Shortening would hide which lock is held.
        lines = [line for thread, what, where in rows for line in (f"  {thread} {what}", f"    in {where}")]
    yield from lines
    for each in deadlock["cycle"]:
        if took := each["holds"]["took"]:
            yield f"  {each['thread']} took {lock_label(each['holds'])} in {culprit(took)}"
    if deadlock["behind"]:
        yield "  also stuck: " + _some(
            [f"{each['thread']} ({_wants(each['wants'])})" for each in deadlock["behind"]]
        )


def _holds(held: dict[str, Any]) -> str:
    return "" if held["kind"] in ("join", "Future") else f"holds {lock_label(held)}, "


def _wants(wanted: dict[str, Any], namesake: str = "") -> str:
    if wanted["kind"] == "join":
        return f"joins {wanted['thread']}"
    if wanted["kind"] == "Future":
        return f"waits for a result from {wanted['thread']}"
    return f"wants {'another ' * (namesake == wanted['lock'] != '')}{lock_label(wanted)}"


def _stuck(stuck: dict[str, Any]) -> Iterator[str]:
    length = duration(stuck["end"] - stuck["start"])
    when = f"for {length} so far" if stuck["ongoing"] else f"for {length} from {clock(stuck['start'])}"
    yield f"{_some(stuck['threads'])} in pid {stuck['pid']} ({stuck['service']}), {when}"
    yield f"  {_doing(stuck)}"
    if stuck["contention"]:
        yield from (f"  {line}" for line in holder_lines(stuck["holder"]))


def _doing(stuck: dict[str, Any]) -> str:
    what = doing(stuck["activity"], stuck["call"])
    if stuck["activity"] == "idle":
        what = "waiting on an empty queue"
    elif stuck["kind"] == "join":
        what = "joining a thread"
    elif stuck["kind"]:
        kind = f"{stuck['kind']} " * bool(stuck["lock"] and not stuck["contention"])
        what = f"waiting for {kind}{lock_label(stuck)}"
    return f"{what}{', with a timeout,' if stuck['timed'] else ''} in {culprit(stuck)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (
        f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
    )
