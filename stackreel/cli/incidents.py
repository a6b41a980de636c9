"""`stackreel incidents`"""

import sys
from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli import json_option, socket_option
from stackreel.cli.output import write_output
from stackreel.cli.status import present
from stackreel.cli.terminal import clock, table
from stackreel.client import Client
from stackreel.config.errors import printable


@click.command()
@click.argument("name", required=False)
@click.option("-o", "--output", metavar="FILE|-", help="Where to copy it.  [default: NAME.reel]")
@json_option
@socket_option
def incidents(name: str | None, output: str | None, as_json: bool, socket: str | None) -> None:
    """List the recordings that triggers saved, or copy one."""
    if as_json if name else output:
        raise click.UsageError(
            "give a NAME to copy that recording, with -o, or none for the list, with --json"
        )
    if output == "-" and sys.stdout.isatty():
        raise click.UsageError("a recording is not text; give -o a file, or use a pipe")
    with Client(socket) as client:
        if not name:
            present(client.call("incident_list"), as_json, _lines)
            return
        name = name.removesuffix(".reel")
        write_output(output := output or f"{name}.reel", client.call("incident_get", {"name": name}))
    if output != "-":
        click.echo(printable(f"wrote {output}; next: stackreel why --file {output}"), err=True)


def _lines(found: list[dict[str, Any]]) -> Iterator[str]:
    if not found:
        yield "no trigger has saved a recording of yours; [[triggers]] in the settings says when one does"
        return
    rows = (
        (
            clock(each["saved"]),
            f"{each['size'] / 1e3:,.0f} kB",
            each["name"],
            "" if each["complete"] else "still tracing",
        )
        for each in found
    )
    yield from table(rows, ">><<", ("SAVED", "SIZE", "NAME", ""))
