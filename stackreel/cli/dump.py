"""`stackreel dump`"""

from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import clock, count, doing, duration, location


@click.command()
@click.option(
    "--all", "apart", is_flag=True, help="List each thread, even those with the same stack and state."
)
@query_options
def dump(select: Select, apart: bool, as_json: bool) -> None:
    """Show every thread's stack, now or --at a past moment."""
    if not (select.since or select.until or select.at or select.trace or select.file):
        select = select._replace(since="1m")
    show(select.ask("dump"), as_json, lambda answer: _render(answer, apart))


def _render(answer: dict[str, Any], apart: bool) -> Iterator[str]:
    for process in answer["processes"]:
        yield ""
        yield (
            f"{process['service']}, pid {process['pid']}, Python {process['python']}, "
            f"{count(len(process['threads']), 'thread')} at {clock(answer['time'], tenths=True)}"
        )
        groups: dict[Any, list[dict[str, Any]]] = {}
        for thread in process["threads"]:
            alike = doing(thread["activity"], thread["call"]), thread["task"], str(thread["stack"])
            groups.setdefault(thread["tid"] if apart else alike, []).append(thread)
        for threads in sorted(groups.values(), key=lambda threads: threads[0]["activity"] == "idle"):
            yield f"  {_names(threads)}: {_state(threads, answer['time'])}"
            yield from _frames(threads[0]["stack"], apart)


def _names(threads: list[dict[str, Any]]) -> str:
    if len(threads) == 1:
        return f"{threads[0]['name'] or 'thread'} ({threads[0]['tid']})"
    names = ", ".join(thread["name"] or str(thread["tid"]) for thread in threads[:2])
    return names + (f" and {len(threads) - 2} more" if threads[2:] else "")


def _state(threads: list[dict[str, Any]], now: int) -> str:
    thread = max(threads, key=lambda thread: thread["since"])
    text = doing(thread["activity"], thread["call"])
    if thread["activity"] != "skipped" and (length := now - thread["since"]) >= 100_000:
        text += f" for {'over ' if thread['began_earlier'] or threads[1:] else ''}{duration(length)}"
    if thread["gil"] and thread["activity"] not in ("python", "gc"):
        text += ", holding the GIL"
    if thread["task"]:
        text += f", in task {thread['task']}"
    if (age := max(each["age"] for each in threads)) >= 100_000:
        text += f" (seen {duration(age)} earlier)"
    return text


def _frames(stack: list[list[Any]], unfolded: bool) -> Iterator[str]:
    """Outermost first, as in a traceback."""
    at = 0
    while at < len(stack):
        name, file, line = stack[at]
        repeats = 1
        while not unfolded and at + repeats < len(stack) and stack[at + repeats] == stack[at]:
            repeats += 1
        yield f"    {name}  {location(file, line)}" + (f"  ({repeats} times)" if repeats > 1 else "")
        at += repeats
    if not stack:
        yield "    [no Python frames]"
