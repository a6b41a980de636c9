"""Writing what a command made to the file that -o names."""

import os
import sys

import click

from stackreel.config.errors import printable


def refuse_overwriting(output: str, *recordings: str | None) -> None:
    for path in recordings:
        if path and os.path.exists(path) and os.path.exists(output) and os.path.samefile(path, output):
            raise click.UsageError(f"-o would overwrite the recording {printable(output)}; name another file")


def write_output(output: str, content: bytes) -> None:
    """`-` is standard output."""
    if output == "-":
        sys.stdout.buffer.write(content)
    else:
        with open(output, "wb") as file:
            file.write(content)
