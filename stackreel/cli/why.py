"""`stackreel why`"""

import shlex
from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli.select import Select, query_options, show
from stackreel.cli.terminal import BY_DESIGN, clock, culprit, duration, wrapped_table


@click.command()
@click.option(
    "-n", "--limit", type=click.IntRange(1, 1000), default=10, show_default=True, help="How many to list."
)
@query_options
def why(select: Select, limit: int, as_json: bool) -> None:
    """Rank everything that made a service slow, and name the command to run next."""
    show(select.ask("why", limit=limit), as_json, lambda answer: _render(answer, select))


def _render(answer: dict[str, Any], select: Select) -> Iterator[str]:
    coverage, findings = answer["coverage"], answer["findings"]
    cores = answer["cpu"] / max(1, coverage["last"] - coverage["first"])
    yield f"CPU {duration(answer['cpu'])}, {cores:.2f} cores"
    yield ""
    notable = [each for each in findings if not each["routine"]]
    if not notable:
        yield "Nothing stands out: no stall, contention, long pause or slow call, and little CPU."
    several = len(coverage["services"]) > 1
    rows = [
        (
            clock(each["start"], True) if each["start"] else "in all" * bool(each["length"]),
            duration(each["length"]) if each["length"] else "",
            each["kind"].replace("deadlock", "DEADLOCK"),
            each["service"] * several,
            _text(each),
        )
        for each in findings
    ]
    for number, lines in enumerate(wrapped_table(rows, "<><<")):
        if number == len(notable):
            yield from ("", BY_DESIGN)
        yield from lines
    if answer["more"]:
        yield f"and {answer['more']} more; raise --limit to see them"
    yield ""
    yield "next: " + shlex.join(["stackreel", *_next(notable or findings, select)])


def _text(finding: dict[str, Any]) -> str:
    text = " ".join(filter(None, (finding["before"], finding["place"] and culprit(finding["place"]))))
    times = f" ({finding['count']}x)" if finding["count"] > 1 else ""
    return ", ".join(filter(None, (text, finding["after"]))) + times


def _next(findings: list[dict[str, Any]], select: Select) -> list[str]:
    if not findings:
        return ["top", *select.words(mode="wall")]
    first = findings[0]
    select = select._replace(mode="cpu")
    if first["service"] and first["service"].isprintable() and not first["service"].startswith("-"):
        select = select._replace(service=first["service"])
    if first["query"] == "top":
        return ["top", *select.words(mode="cpu" if first["kind"] == "cpu" else "wall")]
    if first["start"] and first["query"] != "hang":
        select = select._replace(since=None, until=None, trace="", at=clock(first["start"], True))
    return [first["query"], *select.words(), *["--stacks"] * (first["query"] in ("stalls", "slow"))]
