"""`stackreel stalls`, `slow`, `gc` and `gil`: what delayed a thread, for how long, and at which line."""

from collections.abc import Callable, Iterator
from typing import Any

import click

from stackreel.cli.exact import session_lines
from stackreel.cli.quantities import DURATION
from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import clock, count, culprit, duration, estimate, location, table, wrapped_table
from stackreel.daemon.query.places import remarks

Answer = dict[str, Any]
_LINES_SHOWN = 10


def _options(threshold: str, limit: int, stacks: bool = True) -> Callable[[Any], Any]:
    def add(command: Any) -> Any:
        command = query_options(command)
        if stacks:
            command = click.option("--stacks", is_flag=True, help="Print the whole stack of each.")(command)
        command = click.option(
            "-n",
            "--limit",
            type=click.IntRange(1, 100_000),
            default=limit,
            show_default=True,
            help="How many to list.",
        )(command)
        return click.option(
            "--threshold",
            default=threshold,
            show_default=True,
            metavar="DURATION",
            type=DURATION,
            callback=lambda context, parameter, seconds: max(1, round(seconds * 1e6)),
            help="The shortest that counts.",
        )(command)

    return add


@click.command()
@_options("100ms", 20)
def stalls(select: Select, as_json: bool, stacks: bool, **options: int) -> None:
    """Show each time that an event loop was blocked."""
    show(select.ask("stalls", **options), as_json, lambda answer: _stalls(answer, stacks))


@click.command()
@_options("100ms", 20)
def slow(select: Select, as_json: bool, stacks: bool, **options: int) -> None:
    """Show single long calls, whichever function they were of."""
    show(select.ask("slow", **options), as_json, lambda answer: _slow(answer, stacks))


@click.command()
@_options("50ms", 10)
def gc(select: Select, as_json: bool, stacks: bool, **options: int) -> None:
    """Show the garbage collector's share, its longest pauses, and the lines that set it off."""
    show(select.ask("gc", **options), as_json, lambda answer: _gc(answer, stacks))


@click.command()
@_options("100ms", 10, stacks=False)
def gil(select: Select, as_json: bool, **options: int) -> None:
    """Show who waited for the GIL, and whose stack had it."""
    show(select.ask("gil", **options), as_json, _gil)


def length_of(found: Answer) -> str:
    if not found["error"]:
        return "≥" * bool(found.get("at_least")) + duration(found["length"])
    return ("≥" if found.get("at_least") else "") + estimate(found["length"], found["error"])


def cause_of(found: Answer) -> str:
    return str(found["call"] if found["cause"] == "io" and found["call"] else found["cause"])


def _listing(answer: Answer, stacks: bool, where: Callable[[Answer], str] = culprit) -> Iterator[str]:
    """The longest in order of time; if that is not all of them, also every line's count."""
    longest = answer["longest"]
    several = len({found["pid"] for found in longest}) > 1
    rows = [
        (
            clock(found["start"], True),
            length_of(found),
            cause_of(found),
            f"pid {found['pid']}" * several,
            ", ".join([where(found), *remarks(found)]),
        )
        for found in longest
    ]
    for lines, found in zip(wrapped_table(rows, "<><<"), longest, strict=True):
        yield from lines
        if stacks:
            yield f"  in {found['thread']}" + (f", task {found['task']}" if found["task"] else "")
            yield from (f"    {name}  {location(file, number)}" for name, file, number in found["stack"])
    if answer["count"] > len(longest):
        yield ""
        yield f"Those are each line's longest. All {answer['count']:,}, by line:"
        yield from _by_line(answer, where)


def _by_line(answer: Answer, where: Callable[[Answer], str]) -> list[str]:
    rows = [
        (f"{line['count']:,}", duration(line["total"]), length_of(longest), cause_of(longest), where(longest))
        for line in answer["lines"][:_LINES_SHOWN]
        for longest in [line["longest"]]
    ]
    return table(rows, ">>><<", ("COUNT", "IN ALL", "LONGEST", "CAUSE", "WHERE"))


def _resolution(answer: Answer, samples: int) -> Iterator[str]:
    interval = answer["coverage"]["interval"]
    if (shortest := samples * interval) > answer["threshold"]:
        yield f"Samples are {duration(interval)} apart; those under {duration(shortest)} can be missed."


def _stalls(answer: Answer, stacks: bool) -> Iterator[str]:
    over = f"of {duration(answer['threshold'])} or more"
    if not answer["loops"]:
        yield "No asyncio or uvloop event loop was running."
    elif not answer["count"]:
        certain = "certain " * bool(answer["unsure"]["count"])
        yield f"No {certain}stall {over} in {count(answer['loops'], 'event loop')}."
    else:
        yield f"{count(answer['count'], 'stall')} {over}, {duration(answer['total'])} in all"
        yield ""
        yield from _listing(answer, stacks)
    if answer["unsure"]["count"]:
        yield ""
        yield "Samples cannot tell whether these were far briefer, as most in their functions were:"
        yield from _listing(answer["unsure"], stacks)
        yield "`stackreel trace start` samples more often."
    yield from _resolution(answer, 2)


def call_of(found: Answer) -> str:
    """Names the function that was called, where the line to blame does not."""
    if found["called"] in (found["function"], found["via"]):
        return culprit(found)
    names = [frame[0] for frame in found["stack"]]
    if found["called"] in names and names.index(found["called"]) < names.index(found["function"]):
        return culprit(found | {"via": found["called"]})
    return f"{culprit(found)}, in {found['called']}"


def _slow(answer: Answer, stacks: bool) -> Iterator[str]:
    yield from session_lines(answer["sessions"])
    over = f"of {duration(answer['threshold'])} or more"
    if answer["count"]:
        yield f"{count(answer['count'], 'call')} {over}"
        yield ""
        yield from _listing(answer, stacks, call_of)
    else:
        yield f"No call is known to have taken {duration(answer['threshold'])} or more."
    if answer["unsure"]["count"]:
        yield ""
        yield "Samples cannot tell whether each of these was one call or many in a row:"
        yield from _listing(answer["unsure"], stacks, call_of)
        yield "`stackreel trace start --calls long` times each call."
    if answer["gevent"]:
        yield ""
        yield "Under gevent a call is timed only from one switch to the next, so one that waits is missed."
    yield from _resolution(answer, 3)


def _gc(answer: Answer, stacks: bool) -> Iterator[str]:
    if not answer["gc"]:
        yield f"No sample shows the garbage collector, in {duration(answer['cpu'])} of CPU."
        return
    yield f"The garbage collector took {duration(answer['gc'])}, {answer['gc'] / answer['cpu']:.1%} of CPU."
    yield ""
    rows = [
        (f"{line['time'] / answer['gc']:.0%}", duration(line["time"]), culprit(line))
        for line in answer["triggers"]
    ]
    yield from table(rows, ">><", ("SHARE", "TIME", "SET OFF BY"))
    yield ""
    over = f"of {duration(answer['threshold'])} or more"
    yield f"{count(answer['count'], 'pause')} {over}" if answer["count"] else f"No pause {over}."
    yield from _listing(answer, stacks)


def holder_of(episode: Answer) -> str:
    waiters, holder = episode["waiters"], episode["holder"]
    who = waiters[0]["thread"] if len(waiters) == 1 else count(len(waiters), "thread")
    return f"{who} waited; " + (f"held by {culprit(holder)}" if holder else "holder unknown")


def _gil(answer: Answer) -> Iterator[str]:
    if not answer["waited"]:
        yield "No sample shows a thread waiting for the GIL."
        return
    coverage = answer["coverage"]
    average = answer["waited"] / max(1, coverage["last"] - coverage["first"])
    yield (
        f"{count(answer['waiter_count'], 'thread')} waited {duration(answer['waited'])} for the GIL, "
        f"{average:.2f} at a time on average."
    )
    yield ""
    rows = [
        (
            duration(each["waited"]),
            duration(each["longest"]) if each["longest"] else "-",
            str(each["pid"]),
            each["thread"],
        )
        for each in answer["waiters"]
    ]
    yield from table(rows, ">>><", ("WAITED", "LONGEST", "PID", "THREAD"))
    if answer["holders"]:
        yield ""
        held = [(duration(line["waited"]), culprit(line)) for line in answer["holders"]]
        yield from table(held, "><", ("WAITED", "WHILE THIS HAD THE GIL"))
    if answer["count"]:
        yield ""
        yield f"{count(answer['count'], 'wait')} of {duration(answer['threshold'])} or more"
        waits = [(clock(each["start"], True), length_of(each), holder_of(each)) for each in answer["longest"]]
        for lines in wrapped_table(waits, "<>"):
            yield from lines
