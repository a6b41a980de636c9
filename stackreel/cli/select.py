"""SELECT: the options that every query command takes, and asking the daemon or reading a file."""

import contextlib
import functools
import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click

from stackreel.cli import json_option, socket_option
from stackreel.cli.times import Moment, parse_moment
from stackreel.config.errors import StackreelError
from stackreel.daemon.query.selection import AROUND, MODES, SECOND, Selection

_OPTIONS = [
    click.argument("service", default=""),
    click.option(
        "--pid",
        "pids",
        type=click.IntRange(1, 1 << 31),
        multiple=True,
        metavar="PID",
        help="Only this process.",
    ),
    click.option("--thread", default="", metavar="NAME", help="Only threads with this name, pattern or id."),
    click.option(
        "--since", metavar="T", help="5m, 03:07 or ISO 8601.  [default: 5m, or all of a file or trace]"
    ),
    click.option("--until", metavar="T", help="The end of the range.  [default: now]"),
    click.option("--at", metavar="T", help="A moment, and half a minute on each side of it."),
    click.option("--trace", default="", metavar="NAME", help="The time and processes of this trace."),
    click.option("--file", metavar="FILE.reel", help="Read this recording, and need no daemon."),
    click.option(
        "--mode", type=click.Choice(MODES), default="cpu", show_default=True, help="Which time counts."
    ),
    socket_option,
]


class Select(NamedTuple):
    """Times stay as they were typed, so `5m` moves on between one question and the next."""

    service: str = ""
    pids: tuple[int, ...] = ()
    thread: str = ""
    since: str | None = None
    until: str | None = None
    at: str | None = None
    trace: str = ""
    file: str | None = None
    mode: str = "cpu"
    socket: str | None = None

    def selection(self) -> Selection:
        if self.trace and self.file:
            raise click.UsageError("a file has no traces; give --trace or --file")
        since, until, at = self._moments()
        if since and until and since.time > until.time:
            # In `--since 09:00 --until 10:00` at half past nine, ten o'clock is today's.
            until = (
                parse_moment(self.until or "", since.time + 86_000 * SECOND)
                if ":" in (self.until or "")
                else until
            )
        first, last = since and since.time, until and until.time
        if at and at.whole_minute and last is None:
            last = at.time + 60 * SECOND + AROUND
        return Selection(
            self.service, self.pids, self.thread, first, last, at and at.time, self.trace, self.mode
        )

    def _moments(self) -> Iterator[Moment | None]:
        texts = {"--since": self.since, "--until": self.until, "--at": self.at}
        now = time.time_ns() // 1000
        if self.file and any(texts.values()) and os.path.isfile(self.file):
            from stackreel.daemon.store.payloads import last_written

            now = last_written(self.file) or now
        for option, text in texts.items():
            try:
                yield None if text is None else parse_moment(text, now)
            except ValueError as error:
                raise click.BadParameter(str(error), param_hint=option) from None

    def ask(self, query: str, **options: Any) -> dict[str, Any]:
        return ask(query, self.selection(), options, self.file, self.socket)

    def words(self, **changes: Any) -> list[str]:
        """The arguments that select this again, for a command to suggest."""
        select = self._replace(**changes)
        words = [select.service] if select.service else []
        for pid in select.pids:
            words += "--pid", str(pid)
        for name in ("thread", "since", "until", "at", "trace", "file", "socket"):
            if value := getattr(select, name):
                words += f"--{name}", value
        return words if select.mode == "cpu" else [*words, "--mode", select.mode]


def ask(
    query: str, selection: Selection, options: dict[str, Any], file: str | None, socket: str | None
) -> dict[str, Any]:
    with _progress_line() as progress:
        if file is not None:
            from stackreel.daemon.query.table import execute
            from stackreel.daemon.store.paths import list_chunks
            from stackreel.daemon.store.sources import is_folder

            if is_folder(file) and not list_chunks(file):
                raise StackreelError(f"{file} holds no chunks; name a .reel file, or STORE/OWNER")
            gc.set_threshold(200_000)  # queries make many tuples and few cycles
            return execute(query, [file], selection, options, progress)
        from stackreel.client import Client

        with Client(socket) as client:
            answer: dict[str, Any] = client.query(query, selection.to_wire(), options, progress)
            return answer


@contextlib.contextmanager
def _progress_line() -> Iterator[Callable[[int, int], None] | None]:
    due = time.monotonic() + 1
    shown = False

    def progress(done: int, total: int) -> None:
        nonlocal due, shown
        if time.monotonic() >= due:
            due, shown = time.monotonic() + 0.1, True
            click.echo(f"\rreading the recording: {done / max(1, total):.0%}\x1b[K", err=True, nl=False)

    try:
        yield progress if sys.stderr.isatty() else None
    finally:
        if shown:
            click.echo("\r\x1b[K", err=True, nl=False)


def select_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds SELECT to a command, which gets it as its argument `select`."""

    @functools.wraps(command)
    def with_select(**arguments: Any) -> Any:
        select = Select(**{name: arguments.pop(name) for name in Select._fields})
        return command(select=select, **arguments)

    return functools.reduce(lambda function, option: option(function), reversed(_OPTIONS), with_select)


def query_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """SELECT, and --json as the argument `as_json`."""
    return select_options(json_option(command))


def show(answer: dict[str, Any], as_json: bool, render: Callable[[dict[str, Any]], Iterator[str]]) -> None:
    """Prints an answer as JSON, or else its heading and the lines that `render` makes of it."""
    if as_json:
        click.echo(json.dumps(answer))
    else:
        from stackreel.cli.terminal import heading, print_lines

        print_lines([*heading(answer["coverage"]), *render(answer)])
