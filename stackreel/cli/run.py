"""`stackreel run` and `stackreel attach`: two ways to put the agent into a program."""

import os
import signal
import sys
from pathlib import Path

import click

from stackreel.cli import socket_option
from stackreel.config.errors import StackreelError, printable

_BOOT = Path(__file__).resolve().parent.parent / "agent" / "boot"
_NOT_RUN = {FileNotFoundError: 127}  # as a shell has it; any other failure is 126


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--locks", is_flag=True, help="Track who holds each lock from the start, at some cost.")
@socket_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(locks: bool, socket: str | None, command: tuple[str, ...]) -> None:
    """Start a program, and its Python children, with the dormant agent."""
    # As it was given: this interpreter may have added LC_CTYPE to its own.
    given = Path("/proc/self/environ").read_bytes().split(b"\0")
    environment = dict(os.fsdecode(entry).split("=", 1) for entry in given if b"=" in entry[1:])
    others = environment.get("PYTHONPATH", "")
    if str(_BOOT) not in others.split(os.pathsep):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_BOOT), others)))
    if socket := socket or os.environ.get("STACKREEL_SOCKET"):
        environment["STACKREEL_SOCKET"] = os.path.abspath(socket)
    if locks:
        environment["STACKREEL_LOCKS"] = "1"
    if os.path.basename(command[0]).startswith("python") and {"-I", "-E", "-S"} & set(command[1:2]):
        raise StackreelError(
            f"python {command[1]} would not load the agent; leave it out, or `import stackreel.agent`"
        )
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        click.echo(printable(f"stackreel: cannot run {command[0]}: {error.strerror}"), err=True)
        sys.exit(_NOT_RUN.get(type(error), 126))  # type: ignore[arg-type]


@click.command()
@click.argument("pids", metavar="PID...", nargs=-1, required=True, type=click.IntRange(1, (1 << 31) - 1))
@socket_option
def attach(pids: tuple[int, ...], socket: str | None) -> None:
    """Load the agent into running processes of Python 3.14 or later."""
    from stackreel.attaching import attach_agent

    for pid in pids:
        click.echo(f"pid {pid} {attach_agent(pid, socket)}")


def attach_where_missing(service: str, pids: tuple[int, ...], socket: str | None) -> None:
    """For `trace start --attach`. One that fails does not keep the others from being traced."""
    from stackreel.attaching import attach_agent
    from stackreel.client import Client
    from stackreel.daemon.query.selection import Selection

    if not pids:
        with Client(socket) as client:
            selected = Selection(service).has_process
            pids = tuple(each["pid"] for each in client.ps() if selected(each["pid"], each["service"]))
    failures = []
    for pid in pids:
        try:
            attach_agent(pid, socket)
        except StackreelError as error:
            failures.append(error)
    if failures and len(failures) == len(pids):
        raise failures[0]
    for failure in failures:
        click.echo(printable(f"stackreel: {failure}"), err=True)
