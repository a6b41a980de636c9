"""The `stackreel` command. A command's module is imported only when that command runs."""

import importlib
import os
import signal
import sys
from typing import NoReturn

import click

from stackreel.config.errors import StackreelError, explain, printable

# Name -> "module:attribute" of its click command in this package, in the order that --help lists them.
COMMANDS: dict[str, str] = {
    # Answers
    "why": "why:why",
    "top": "top:top",
    "dump": "dump:dump",
    "stalls": "delays:stalls",
    "slow": "delays:slow",
    "gc": "delays:gc",
    "gil": "delays:gil",
    "locks": "locks:locks",
    "hang": "hang:hang",
    "tasks": "tasks:tasks",
    "export": "export:export",
    "flame": "flame:flame",
    "diff": "diff:diff",
    "web": "web:web",
    # Recording
    "record": "record:record",
    "trace": "trace:trace",
    "run": "run:run",
    "attach": "run:attach",
    "incidents": "incidents:incidents",
    # The daemon
    "ps": "status:ps",
    "status": "status:status",
    "daemon": "daemon:daemon",
    "config": "config:config",
}

socket_option = click.option(
    "--socket", metavar="PATH", help="The daemon's socket.  [default: $STACKREEL_SOCKET, or the usual place]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")


class LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        return command


@click.group(cls=LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stackreel")
@socket_option
def stackreel(socket: str | None) -> None:
    """A flight recorder for Python on Linux."""
    if socket:
        os.environ["STACKREEL_SOCKET"] = socket


def main() -> NoReturn:
    """Exit status: 0 fine, 1 error, 2 usage. A command with another status calls `sys.exit`."""
    try:
        status = stackreel.main(prog_name="stackreel", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except StackreelError as error:
        _fail(str(error))
    except OSError as error:
        _fail(explain(error))
    sys.exit(status if isinstance(status, int) else 0)


def _fail(message: str) -> NoReturn:
    sys.exit(f"stackreel: {printable(message)}")
