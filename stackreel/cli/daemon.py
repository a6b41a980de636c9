"""`stackreel daemon` and `stackreel daemon stop`"""

import os
import subprocess
import sys

import click

from stackreel.cli import socket_option
from stackreel.config.errors import StackreelError


@click.group(invoke_without_command=True)
@click.option("--config", metavar="FILE", help="The settings.  [default: the usual file, if there is one]")
@click.option("--detach", is_flag=True, help="Go into the background, and return once the daemon is ready.")
@socket_option
@click.pass_context
def daemon(context: click.Context, config: str | None, detach: bool, socket: str | None) -> None:
    """Record the Python processes of this host."""
    if context.invoked_subcommand:
        context.obj = config, socket
        return
    command = [sys.executable, "-P", "-m", "stackreel.daemon"]
    command += [os.path.abspath(os.path.expanduser(config))] if config else []
    if socket:
        os.environ["STACKREEL_SOCKET"] = socket = os.path.abspath(socket)
        if (configured := _socket_of(config)) != socket:
            raise click.UsageError(f"the settings put the socket at {configured}; leave out --socket")
    if not detach:
        os.execv(sys.executable, command)
    nowhere = subprocess.DEVNULL
    process = subprocess.Popen(
        [*command, "--detached"],
        stdin=nowhere,
        stdout=nowhere,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stderr
    complaint, ready, greeting = process.stderr.read().partition(b"\0")
    sys.stdout.buffer.write(greeting)
    sys.stderr.buffer.write(complaint)
    if not (ready or complaint):
        raise StackreelError("the daemon ended as it started; run it without --detach to see why")
    sys.exit(0 if ready else 1)


@daemon.command()
@click.option("--config", metavar="FILE", help="Stop the daemon that was started with these settings.")
@socket_option
@click.pass_obj
def stop(outer: tuple[str | None, str | None], config: str | None, socket: str | None) -> None:
    """Stop the daemon, and wait until it has written everything."""
    from stackreel.client import Client

    socket = socket or outer[1]
    if not socket and (config := config or outer[0]):
        socket = _socket_of(config)
    with Client(socket) as client:
        client.stop()


def _socket_of(config: str | None) -> str:
    from stackreel.config.loading import load_settings, settings_file

    return load_settings(settings_file(config)).daemon.socket
