"""`stackreel web`"""

import contextlib
import os
from datetime import UTC, datetime
from urllib.parse import urlencode

import click

from stackreel.cli.select import Select, select_options
from stackreel.client import Client
from stackreel.config.errors import printable
from stackreel.daemon.query.selection import SECOND
from stackreel.web.server import ADDRESS, Site


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On loopback.  [default: a free one]")
@select_options
def web(select: Select, port: int) -> None:
    """Browse the recording: a timeline, flame graphs, threads and diffs. A selection is the first view."""
    view = _first_view(select)
    title = os.path.basename(select.file) if select.file else os.uname().nodename
    with Site(port, select.file, select.socket, title) as site:
        click.echo(site.url + (view and f"#{view}"))
        if "SSH_CONNECTION" in os.environ:
            tunnel = f"ssh -L {site.port}:{ADDRESS}:{site.port} {os.uname().nodename}"
            click.echo(printable(f"To reach it from your own machine: {tunnel}"), err=True)
        click.echo("Whoever has this address on this host sees what you may see. Ctrl-C stops it.", err=True)
        with contextlib.suppress(KeyboardInterrupt):
            site.serve_forever(poll_interval=3600)


def _first_view(select: Select) -> str:
    """The URL's fragment, as static/state.js reads it. Fails if there is nothing to browse."""
    view = {
        "service": select.service,
        "pid": ",".join(map(str, select.pids)),
        "thread": select.thread,
        "mode": "" if select.mode == "cpu" else select.mode,
    }
    timed = select.since or select.until or select.at or select.trace
    if timed or select.file:
        coverage = select.ask("series", points=1, marks=False)["coverage"]
        edges = (datetime.fromtimestamp(coverage[edge] / SECOND, UTC) for edge in ("first", "last"))
        if timed:
            view["window"] = "..".join(f"{edge:%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z" for edge in edges)
    else:
        Client(select.socket).close()
    return urlencode({key: value for key, value in view.items() if value}, safe=":,")
