"""`stackreel tasks`"""

from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli.locks import too_old_lines
from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import clock, count, duration, location, table
from stackreel.daemon.query.selection import SECOND

_LEAST_GROWTH = 0.05  # tasks a second


@click.command()
@click.option("--chains", is_flag=True, help="Show each group's whole await chain.")
@click.option(
    "-n", "--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, help="Groups to list."
)
@query_options
def tasks(select: Select, chains: bool, limit: int, as_json: bool) -> None:
    """Show what suspended asyncio tasks wait for, now or --at a past moment."""
    show(select.ask("tasks", limit=limit), as_json, lambda answer: _render(answer, chains))


def _render(answer: dict[str, Any], chains: bool) -> Iterator[str]:
    yield from too_old_lines(answer, "tasks")
    if not (listings := answer["listings"]):
        yield "no asyncio tasks were listed in this time"
        return
    total, time = sum(each["tasks"] for each in listings), max(each["time"] for each in listings)
    yield f"{count(total, 'task')} in {count(len(listings), 'process')} at {clock(time)}"
    groups = answer["groups"]
    several = len({group["service"] for group in groups}) > 1
    rows = [
        (
            f"{group['count']:,}",
            group["service"] if several else "",
            group["function"],
            location(group["file"], group["line"]),
            group["awaits"],
            _trend(group),
        )
        for group in groups
    ]
    for line, group in zip(table(rows, "><<<<<"), groups, strict=True):
        yield line
        if chains:
            yield f"      the oldest is {group['oldest']}"
            yield from (f"      {name}  {location(file, number)}" for name, file, number in group["stack"])
    if more := answer["group_count"] - len(groups):
        yield f"and {count(more, 'smaller group')}; raise --limit to see them"


def _trend(group: dict[str, Any]) -> str:
    parts = [f"oldest over {duration(group['age'])}"] if group["age"] >= SECOND else []
    # One task that has moved on to this line is no growth.
    if group["count"] > 1 and abs(growth := group["growth"] or 0) >= _LEAST_GROWTH:
        parts.append(f"{growth:+.{0 if abs(growth) >= 9.95 else 1}f}/s")
    return ", ".join(parts)
