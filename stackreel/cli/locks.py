"""`stackreel locks`"""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from stackreel.cli.exact import lock_lines
from stackreel.cli.quantities import DURATION
from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import clock, count, culprit, doing, duration, estimate, location, table
from stackreel.daemon.query.selection import SECOND

_LINES_SHOWN = 3  # of one episode's waiters


@click.command()
@click.option("--threshold", type=DURATION, help="Leave out what is shorter than this, such as 100ms.")
@click.option(
    "--limit", type=click.IntRange(1, 1000), default=10, show_default=True, help="Rows in each list."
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


def _render(answer: dict[str, Any]) -> Iterator[str]:
    yield from _sampled(answer)
    yield from lock_lines(answer["exact"])


def _sampled(answer: dict[str, Any]) -> Iterator[str]:
    episodes = answer["episodes"]
    if not episodes:
        yield "no lock was contended for long"
    for episode in episodes:
        yield ""
        yield from _episode(episode, answer["coverage"]["processes"] > 1)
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
        ("waits that were too brief to tell:", (None,)),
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
    by_line: dict[str, list[dict[str, Any]]] = {}
    for wait in episode["waits"]:
        by_line.setdefault(culprit(wait), []).append(wait)
    for line, waits in list(by_line.items())[:_LINES_SHOWN]:
        others = len({wait["tid"] for wait in waits}) - 1
        who = waits[0]["thread"] + (f" and {others} more" if others else "")
        longest = duration(waits[0]["end"] - waits[0]["start"])
        yield f"  {who} waited {'up to ' if waits[1:] else ''}{longest} in {line}"


def _line(line: dict[str, Any]) -> tuple[str, ...]:
    return (
        duration(line["waited"]),
        f"{line['waits']:,}",
        duration(line["end"] - line["start"]),
        " ".join(filter(None, (line["kind"] != "import" and line["kind"], line["lock"]))),
        f"{line['function']}  {location(line['file'], line['line'])}",
    )
