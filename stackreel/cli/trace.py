"""`stackreel trace start|stop|dump|list`"""

import shlex
import time
from collections.abc import Iterator
from typing import Any

import click

from stackreel.cli import json_option, socket_option
from stackreel.cli.quantities import DURATION, RATE
from stackreel.cli.status import present
from stackreel.cli.terminal import clock, count, duration, table
from stackreel.client import Client
from stackreel.daemon.answers import TraceInfo


@click.group()
def trace() -> None:
    """Sample some processes more finely for a while."""


@trace.command()
@click.argument("service", default="")
@click.option(
    "--pid", "pids", type=click.IntRange(1, 1 << 31), multiple=True, metavar="PID", help="Only this process."
)
@click.option("--duration", "seconds", type=DURATION, required=True, help="Such as 30s or 5m.")
@click.option("--name", default="", help="What to call it in --trace.  [default: trace-1, trace-2, ...]")
@click.option("--rate", type=RATE, help="Ticks a second.  [default: 1000; 200 with --calls]")
@click.option("--exact", is_flag=True, help="Hold the running thread for each sample.")
@click.option(
    "--calls",
    type=click.Choice(["long", "all", "ring"]),
    callback=lambda context, parameter, mode: mode or "",
    help="Time calls exactly: the slow ones, all, or each thread's last. Needs the agent.",
)
@click.option(
    "--threshold", type=DURATION, help="The shortest call that --calls long keeps.  [default: 10ms]"
)
@click.option(
    "--module", "modules", multiple=True, metavar="PATTERN", help="Only calls in this module or package."
)
@click.option(
    "--function", "functions", multiple=True, metavar="PATTERN", help="Only calls of this function."
)
@click.option("--exclude", multiple=True, metavar="PATTERN", help="No calls of this module or function.")
@click.option("--locks", is_flag=True, help="Record every acquire, wait and release. Needs the agent.")
@click.option("--attach", is_flag=True, help="First load the agent where it is missing (Python 3.14+).")
@json_option
@socket_option
def start(
    service: str, pids: tuple[int, ...], seconds: float, as_json: bool, socket: str | None, **options: Any
) -> None:
    """Start a trace. It stops by itself."""
    if options.pop("attach"):
        from stackreel.cli.run import attach_where_missing

        if not (options["calls"] or options["locks"]) or not (service or pids):
            raise click.UsageError("--attach needs a SERVICE or --pid, and --calls or --locks")
        attach_where_missing(service, pids, socket)
    with Client(socket) as client:
        present(client.start_trace(seconds, service=service, pids=pids, **options), as_json, _started_lines)


@trace.command()
@click.argument("name")
@json_option
@socket_option
def stop(name: str, as_json: bool, socket: str | None) -> None:
    """Stop a trace before its time."""
    with Client(socket) as client:
        present(client.stop_trace(name), as_json, _stopped_lines)


@trace.command()
@click.argument("name")
@json_option
@socket_option
def dump(name: str, as_json: bool, socket: str | None) -> None:
    """Save each thread's last calls, of a trace with --calls ring. The trace goes on."""
    with Client(socket) as client:
        present(
            client.dump_trace(name), as_json, lambda trace: iter([f"{name}: dumped", *_next_lines(trace)])
        )


@trace.command("list")
@json_option
@socket_option
def list_traces(as_json: bool, socket: str | None) -> None:
    """List running and finished traces."""
    with Client(socket) as client:
        present(client.traces(), as_json, _list_lines)


def _started_lines(trace: TraceInfo) -> Iterator[str]:
    processes = count(len(trace["pids"]), "process")
    yield f"{trace['name']}: {processes} at {trace['rate']:g} Hz until {clock(trace['end'])}"
    if trace["calls"] == "ring":
        yield f"to save the last calls: stackreel trace dump {shlex.quote(trace['name'])}"
    yield from _next_lines(trace)


def _next_lines(trace: TraceInfo) -> Iterator[str]:
    yield from (f"problem: {problem}" for problem in trace["problems"])
    query = (
        "slow" if trace["calls"] == "long" else "locks" if trace["locks"] and not trace["calls"] else "top"
    )
    yield f"next: stackreel {query} --trace {shlex.quote(trace['name'])}"


def _stopped_lines(trace: TraceInfo) -> Iterator[str]:
    yield f"{trace['name']}: stopped after {duration(trace['end'] - trace['start'])}"
    yield from _next_lines(trace)


def _list_lines(traces: list[TraceInfo]) -> Iterator[str]:
    if not traces:
        yield "no traces yet; start one with `stackreel trace start SERVICE --duration 30s`"
        return
    rows = [
        (
            trace["name"],
            f"{duration(max(0, trace['end'] - time.time() * 1e6))} left" if trace["running"] else "done",
            clock(trace["start"]),
            duration(trace["end"] - trace["start"]),
            f"{trace['rate']:g}",
            ",".join(name for name in ("exact", "calls", "locks") if trace.get(name)) or "-",
            str(trace["uid"]),
            ": ".join(filter(None, (trace["service"], count(len(trace["pids"]), "process")))),
        )
        for trace in traces
    ]
    yield from table(rows, "<<>>><><", ("NAME", "STATE", "START", "LENGTH", "HZ", "WITH", "UID", "COVERS"))
    for trace in traces:
        yield from (f"{trace['name']}: {problem}" for problem in trace["problems"])
