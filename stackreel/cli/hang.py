"""`stackreel hang`"""

import sys
from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli.locks import holder_lines, lock_label, too_old_lines
from stackreel.cli.quantities import DURATION
from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import clock, culprit, doing, duration, location, screen_width, table, width_of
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
    if answer["deadlocks"]:
        sys.exit(DEADLOCK_STATUS)


def _render(answer: dict[str, Any]) -> Iterator[str]:
    yield from too_old_lines(answer, "deadlocks")
    for deadlock in answer["deadlocks"]:
        yield from _deadlock(deadlock)
    if not answer["deadlocks"]:
        yield "no deadlock found" + (
            "" if answer["stuck"] else f", and no thread on one line for {duration(answer['threshold'])}"
        )
    for stuck in answer["stuck"]:
        yield ""
        yield from _stuck(stuck)
    if more := answer["stuck_count"] - len(answer["stuck"]):
        yield f"and {more} more; --limit shows them"


def _deadlock(deadlock: dict[str, Any]) -> Iterator[str]:
    until = "" if deadlock["ongoing"] else f", last seen at {clock(deadlock['end'])}"
    yield f"DEADLOCK in pid {deadlock['pid']} ({deadlock['service']}) since {clock(deadlock['start'])}{until}"
    rows = [
        (
            each["thread"],
            _holds(each["holds"]) + _wants(each["wants"]),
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


def _wants(wanted: dict[str, Any]) -> str:
    if wanted["kind"] == "join":
        return f"joins {wanted['thread']}"
    if wanted["kind"] == "Future":
        return f"waits for a result from {wanted['thread']}"
    return f"wants {lock_label(wanted)}"


def _stuck(stuck: dict[str, Any]) -> Iterator[str]:
    length = duration(stuck["end"] - stuck["start"])
    when = f"for {length} so far" if stuck["ongoing"] else f"for {length} from {clock(stuck['start'])}"
    yield f"{_some(stuck['threads'])} in pid {stuck['pid']} ({stuck['service']}), {when}"
    what = doing(stuck["activity"], stuck["call"])
    if stuck["activity"] == "lock" and stuck["kind"]:
        what = f"waiting for {lock_label(stuck)}" if stuck["kind"] != "join" else "joining a thread"
    yield f"  {what}{', with a timeout,' if stuck['timed'] else ''} in {culprit(stuck)}"
    if stuck["contention"]:
        yield from (f"  {line}" for line in holder_lines(stuck["holder"]))


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (
        f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
    )
