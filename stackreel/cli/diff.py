"""`stackreel diff`"""

import json
import os
from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli import json_option, socket_option
from stackreel.cli.flame import MODE_NAMES, describe_span, idle_option, title_of
from stackreel.cli.output import refuse_overwriting, write_output
from stackreel.cli.select import Select
from stackreel.cli.terminal import call_chain, count, heading, location, print_lines, table
from stackreel.cli.times import parse_moment
from stackreel.config.errors import StackreelError, printable
from stackreel.daemon.query.diff import compare
from stackreel.daemon.query.selection import END_OF_TIME, MODES
from stackreel.web.pages import flame_page

_SIDES = ("before", "after")


@click.command()
@click.argument("service", default="")
@click.option("--before", required=True, metavar="A", help="A range (07:00..07:10), a trace or a .reel file.")
@click.option("--after", required=True, metavar="B", help="The same; `5m..` is the last five minutes.")
@click.option("--thread", default="", metavar="NAME", help="Only threads with this name or pattern.")
@click.option("--file", metavar="FILE.reel", help="Look for ranges in this recording, and need no daemon.")
@click.option("--mode", type=click.Choice(MODES), default="cpu", show_default=True, help="Which time counts.")
@idle_option
@click.option("-n", "--limit", type=click.IntRange(0), default=20, show_default=True, help="Rows; 0 is all.")
@click.option("-o", "--output", metavar="FILE|-", help="Also write the difference as a flame graph.")
@socket_option
@json_option
def diff(
    before: str, after: str, idle: bool, limit: int, output: str | None, as_json: bool, **common: Any
) -> None:
    """Show which functions cost more or less than before."""
    if as_json and output == "-":
        raise click.UsageError("--json takes standard output, so -o must name a file")
    selects = [
        _side(name, text, Select(**common)) for name, text in zip(_SIDES, (before, after), strict=True)
    ]
    if output:
        refuse_overwriting(output, *(select.file for select in selects))
    sides = []
    for name, select in zip(_SIDES, selects, strict=True):
        try:
            sides.append(select.ask("diff_side", idle=idle))
        except StackreelError as error:
            raise StackreelError(f"--{name}: {error}") from None
        except click.BadParameter as error:
            raise click.BadParameter(error.message, param_hint=f"--{name}") from None
    answer = compare(sides[0], sides[1], graph=bool(output))
    if output:
        spans = [f"{name}: {describe_span(answer[name]['coverage'])}" for name in _SIDES]
        summary = " · ".join([_verdict(answer), *spans])
        write_output(output, flame_page(title_of(answer["after"]["coverage"]), summary, answer.pop("graph")))
    if as_json:
        click.echo(json.dumps(answer))
    elif output != "-":
        print_lines(_render(answer, limit))
        if output:
            click.echo(printable(f"wrote {output}"), err=True)


def _side(name: str, text: str, common: Select) -> Select:
    if text.endswith(".reel") or ("/" in text and os.path.exists(text)):
        return common._replace(file=text)
    since, dots, until = text.partition("..")
    if dots and since:
        return common._replace(since=since, until=until or None)
    if text and not (dots or common.file or _is_moment(text)):
        return common._replace(trace=text)
    expected = "a range such as 07:00..07:10 or 5m.., " + ("" if common.file else "a trace, ")
    raise click.BadParameter(f"expected {expected}or a .reel file, got {text!r}", param_hint=f"--{name}")


def _is_moment(text: str) -> bool:
    try:
        return bool(parse_moment(text, END_OF_TIME // 2)) and not text.isalpha()
    except ValueError:
        return False


def _verdict(answer: dict[str, Any]) -> str:
    before, after = (answer[name]["total"] for name in _SIDES)
    change = f"{answer['change']:+.3f}" if answer["change"] else "within noise"
    return f"{MODE_NAMES[answer['mode']]}: {before:.3f} to {after:.3f} {answer['unit']} ({change})"


def _render(answer: dict[str, Any], limit: int) -> Iterator[str]:
    for name in _SIDES:
        for line in heading(answer[name]["coverage"]):
            yield f"{name:7}{line}"
    yield _verdict(answer)
    yield ""
    changed = answer["functions"]
    if not changed:
        yield "no function differs by more than sampling noise; longer ranges show smaller ones"
        return
    largest = sorted(changed, key=lambda row: -abs(row["change"]))[: limit or None]
    shown = sorted(largest, key=lambda row: row["origin"] != "own")
    rows = [
        [
            f"{row['change']:+.3f}",
            f"{row['before']:.3f}",
            f"{row['after']:.3f}",
            call_chain(row) + (" and callees" if row["with_callees"] else ""),
            location(row["file"], row["line"]),
        ]
        for row in shown
    ]
    lines = table(rows, ">>><<", ["CHANGE", "BEFORE", "AFTER", "FUNCTION", ""])
    if 0 < (own := sum(row["origin"] == "own" for row in shown)) < len(shown):
        lines.insert(1 + own, "libraries and the rest, also counted in the code that called them:")
    yield from lines
    if more := len(changed) - len(shown):
        yield f"{count(more, 'smaller change')}; --limit 0 shows all"
