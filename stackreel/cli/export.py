"""`stackreel export`"""

import json
import sys

import click

from stackreel.cli.output import refuse_overwriting, write_output
from stackreel.cli.select import Select, query_options
from stackreel.cli.terminal import clean, gap_lines, heading

# Each format's query answers with "text" or with "data" in bytes.
FORMATS = {
    "folded": "folded",
    "pprof": "pprof",
    "speedscope": "speedscope",
    "perfetto": "perfetto",
    "reel": "reel",
}


@click.command()
@click.option("--format", "form", type=click.Choice(list(FORMATS)), required=True, help="What to write.")
@click.option(
    "-o", "--output", metavar="FILE|-", required=True, help="Where to write it; - is standard output."
)
@query_options
def export(select: Select, form: str, output: str, as_json: bool) -> None:
    """Write a selection in a format that other tools read, or as a recording of its own."""
    if as_json and output == "-":
        raise click.UsageError("--json describes the export on standard output, so -o must name a file")
    if output == "-" and form in ("reel", "pprof") and sys.stdout.isatty():
        raise click.UsageError(f"{form} is not text; give -o a file, or use a pipe")
    refuse_overwriting(output, select.file)
    answer = select.ask(FORMATS[form])
    content = answer.pop("data") if "data" in answer else answer.pop("text").encode()
    write_output(output, content)
    if output == "-":
        notes = list(gap_lines(answer["coverage"]))
    else:
        notes = [*heading(answer["coverage"]), f"wrote {output}, {len(content):,} bytes"]
    if answer.get("left_out"):
        notes.append(f"left out records of unknown kinds: {', '.join(answer['left_out'])}")
    if as_json:
        click.echo(json.dumps(answer | {"file": output, "size": len(content)}))
    else:
        for note in notes:
            click.echo(clean(note), err=True)
