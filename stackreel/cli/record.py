"""`stackreel record`"""

import contextlib
import os
import shlex
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

import click

from stackreel.cli.output import cannot_write
from stackreel.cli.quantities import DURATION, RATE
from stackreel.cli.terminal import clean, count, duration
from stackreel.config.errors import StackreelError

_PROBLEMS_SHOWN = 5


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--pid", type=click.IntRange(1, (1 << 31) - 1), metavar="PID", help="A running process.")
@click.option(
    "--duration", "seconds", type=DURATION, help="Such as 10s.  [default: until it ends, or Ctrl-C]"
)
@click.option("--rate", type=RATE, default=100, show_default=True, help="Ticks a second.")
@click.option("--exact", is_flag=True, help="Hold the running thread for each sample.")
@click.option("-o", "--output", required=True, metavar="FILE.reel", help="Where the recording goes.")
@click.argument("command", nargs=-1)
def record(
    pid: int | None, seconds: float | None, rate: float, exact: bool, output: str, command: tuple[str, ...]
) -> None:
    """Record a process or a command, and its children, with no daemon.

    The exit status is the command's. A command that outlasts --duration gets SIGTERM.
    """
    if bool(pid) == bool(command):
        raise click.UsageError("give either --pid PID or -- COMMAND")
    if output == "-":
        raise click.UsageError("a recording is a file; give its name to -o")
    if command and not shutil.which(command[0]):
        raise StackreelError(f"{command[0]} is not a program that can be run; for a script, put python first")
    from stackreel.daemon import oneshot

    with _replacing(output) as file:
        outcome = oneshot.record(pid, list(command), file, seconds, rate, exact)
        for problem in outcome.problems[:_PROBLEMS_SHOWN]:
            click.echo(f"stackreel: {clean(problem)}", err=True)
        if not outcome.processes:
            if not outcome.problems:
                click.echo(
                    "stackreel: no CPython process ran long enough to be sampled;"
                    " check the command, or raise --rate or --duration",
                    err=True,
                )
            sys.exit(outcome.status or 1)
    taken = outcome.ticks / (outcome.ticks + outcome.missed)
    click.echo(
        f"recorded {count(outcome.processes, 'process')} for {duration(outcome.seconds * 1e6)}"
        f" at {rate * taken:.0f} Hz; next: stackreel top --file {clean(shlex.quote(output))}",
        err=True,
    )
    sys.exit(outcome.status)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """Fails at once if the file cannot be written, and leaves it as it was if recording fails."""
    path = os.path.realpath(path) if os.path.isfile(path) else path
    special = os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)
    draft = path if special else f"{path}.{os.getpid()}.partial"
    try:
        file = open(draft, "wb" if special else "xb")  # noqa: SIM115
    except OSError as error:
        raise cannot_write(path, error) from None
    try:
        with file:
            yield file
        if not special:
            os.replace(draft, path)
    except BaseException:
        if not special:
            os.unlink(draft)
        raise
