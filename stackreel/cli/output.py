"""Writing what a command made to the file that -o names."""

import os
import sys

import click

from stackreel.config.errors import StackreelError, printable


def refuse_overwriting(output: str, *recordings: str | None) -> None:
    for path in recordings:
        if path and os.path.exists(path) and os.path.exists(output) and os.path.samefile(path, output):
            raise click.UsageError(f"-o would overwrite the recording {printable(output)}; name another file")


def write_output(output: str, content: bytes) -> None:
    """`-` is standard output."""
    if output == "-":
        sys.stdout.buffer.write(content)
        return
    try:
        with open(output, "wb") as file:
            file.write(content)
    except OSError as error:
        raise cannot_write(output, error) from None


def cannot_write(path: str, error: OSError) -> StackreelError:
    return StackreelError(f"cannot write {path}: {error.strerror}; give another file to -o")
