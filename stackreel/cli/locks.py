"""`stackreel locks`"""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from stackreel.cli.exact import lock_lines
from stackreel.cli.quantities import DURATION
from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import clock, count, culprit, doing, duration, estimate, location, table
from stackreel.daemon.query.selection import SECOND

UNKNOWN_HOLDERS = "A Lock's holder shows only in `with` or `try`; `stackreel trace start --locks` sees any."
_LINES_SHOWN = 3  # of one episode's waiters


@click.command()
@click.option("--threshold", type=DURATION, help="Leave out what is shorter than this, such as 100ms.")
@click.option(
    "-n", "--limit", type=click.IntRange(1, 1000), default=10, show_default=True, help="Rows in each list."
)
@query_options
def locks(select: Select, threshold: float | None, limit: int, as_json: bool) -> None:
    """Show who waited for which lock, and who held it."""
    show(select.ask("locks", threshold=round((threshold or 0) * SECOND), limit=limit), as_json, _render)


def lock_label(lock: Mapping[str, Any]) -> str:
    return str(lock["lock"] or f"an unnamed {lock['kind']}")


def holder_lines(holder: Mapping[str, Any] | None) -> Iterator[str]:
    if not holder:
        yield "holder unknown"
        return
    yield f"held by {holder['thread']}" + (f", taken in {culprit(holder['took'])}" if holder["took"] else "")
    if holder["doing"]:
        yield f"  {doing(holder['activity'], holder['call'])} in {culprit(holder['doing'])}"


def too_old_lines(answer: Mapping[str, Any], what: str) -> Iterator[str]:
    if pids := answer["too_old"]:
        who = f"pid {pids[0]}" + (f" and {len(pids) - 1} more" if pids[1:] else "")
        yield f"{what} cannot be seen in {who}: that needs CPython 3.11 or later"


def _render(answer: dict[str, Any]) -> Iterator[str]:
    yield from too_old_lines(answer, "locks and their holders")
    yield from _sampled(answer)
    yield from lock_lines(answer["exact"])


def _sampled(answer: dict[str, Any]) -> Iterator[str]:
    episodes = answer["episodes"]
    if not episodes:
        yield "no lasting contention was recorded"
    for episode in episodes:
        yield ""
        yield from _episode(episode, answer["coverage"]["processes"] > 1)
    if not (answer["exact"] or all(episode["holder"] for episode in episodes)):
        yield from ("", UNKNOWN_HOLDERS)
    if answer["episode_count"] > len(episodes):
        yield ""
        yield f"all {count(answer['episode_count'], 'episode')}, by lock:"
        rows = [
            (duration(each["waited"]), f"{each['waits']:,}", duration(each["longest"]), lock_label(each))
            for each in answer["locks"]
        ]
        yield from table(rows, ">>><", ("waited", "waits", "longest", "lock"))
    for title, kinds in (
        ("waits for locks, by line:", (True,)),
        ("waits for conditions, which nobody holds:", (False,)),
        ("other waits, not told apart:", (None,)),
    ):
        if lines := [line for line in answer["lines"] if line["contention"] in kinds]:
            yield ""
            yield title
            yield from table(map(_line, lines), ">>><<", ("waited", "waits", "longest", "for", "in"))


def _episode(episode: dict[str, Any], with_pid: bool) -> Iterator[str]:
    length = episode["end"] - episode["start"]
    yield (
        f"{clock(episode['start'], tenths=True)}  "
        + (f"{duration(length)} so far" if episode["ongoing"] else estimate(length, episode["error"]))
        + f"  {lock_label(episode)}, {count(episode['waiters'], 'waiter')}"
        + (f", {episode['service']} pid {episode['pid']}" if with_pid else "")
    )
    yield from (f"  {line}" for line in holder_lines(episode["holder"]))
    if episode["holders"] > 1:
        yield f"  {count(episode['holders'], 'thread')} held it in turn"
    for line in episode["lines"][:_LINES_SHOWN]:
        who = line["thread"] + (f" and {line['threads'] - 1:,} more" if line["threads"] > 1 else "")
        longest = "up to " * (line["waits"] > 1) + duration(line["longest"])
        yield f"  {who} waited {longest} in {culprit(line)}"
    if more := len(episode["lines"][_LINES_SHOWN:]):
        yield f"  and others at {count(more, 'more line')}; --json has them"


def _line(line: dict[str, Any]) -> tuple[str, ...]:
    return (
        duration(line["waited"]),
        f"{line['waits']:,}",
        duration(line["end"] - line["start"]),
        " ".join(filter(None, (line["kind"] != "import" and line["kind"], line["lock"]))),
        f"{line['function']}  {location(line['file'], line['line'])}",
    )
