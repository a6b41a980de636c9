"""`stackreel flame`"""

import json
import time
from typing import Any

import click

from stackreel.cli.output import refuse_overwriting, write_output
from stackreel.cli.select import Select, query_options
from stackreel.cli.terminal import duration, gap_lines, heading
from stackreel.config.errors import StackreelError, printable
from stackreel.daemon.query.selection import SECOND
from stackreel.web.pages import flame_page

MODE_NAMES = {"cpu": "CPU time", "wall": "wall time", "gil": "GIL time"}

idle_option = click.option(
    "--idle", is_flag=True, help="In wall mode, also count threads that wait for work."
)


@click.command()
@click.option(
    "-o", "--output", default="flame.html", show_default=True, metavar="FILE|-", help="Where to write it."
)
@click.option(
    "--by", type=click.Choice(["service", "process", "thread"]), default="service", help="The top row."
)
@click.option("--lines", is_flag=True, help="A box for each line, not for each function.")
@click.option("--fold-libraries", is_flag=True, help="Of library code, only the function that was called.")
@idle_option
@query_options
def flame(select: Select, output: str, as_json: bool, **options: Any) -> None:
    """Write a flame graph: one HTML file with zoom and search."""
    refuse_overwriting(output, select.file)
    answer = select.ask("flame", **options)
    if as_json:
        click.echo(json.dumps(answer))
        return
    coverage, total, mode = answer["coverage"], answer["graph"]["total"][0], MODE_NAMES[select.mode]
    if not total:
        remedy = "add --idle" if select.mode == "wall" else "try --mode wall"
        raise StackreelError(f"the selection has no {mode} to show; {remedy}")
    amount = f"{duration(total)} of {mode}"
    if answer["idle"]:
        amount += f", and {duration(answer['idle'])} idle that is not shown"
    summary = [amount, describe_span(coverage), f"{coverage['share']:.0%} covered", *gap_lines(coverage)]
    write_output(output, flame_page(title_of(coverage), " · ".join(summary), answer["graph"]))
    for note in heading(coverage):
        click.echo(printable(note), err=True)
    if output != "-":
        click.echo(printable(f"wrote {output}: {amount}"), err=True)


def title_of(coverage: dict[str, Any]) -> str:
    services = coverage["services"]
    return ", ".join(services[:3]) + (f" and {len(services) - 3} more" if services[3:] else "")


def describe_span(coverage: dict[str, Any]) -> str:
    """With date and zone, since a file is read on other days and in other places."""
    first, last = (time.localtime(coverage[edge] / SECOND) for edge in ("first", "last"))
    end = time.strftime("%H:%M:%S %Z" if first[:3] == last[:3] else "%Y-%m-%d %H:%M:%S %Z", last)
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', first)} to {end}"
