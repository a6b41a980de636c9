"""`stackreel trace start|stop|list`"""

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
@click.option("--rate", type=RATE, help="Ticks a second.  [default: 1000]")
@click.option("--exact", is_flag=True, help="Hold the running thread for each sample.")
@json_option
@socket_option
def start(
    service: str, pids: tuple[int, ...], seconds: float, as_json: bool, socket: str | None, **options: Any
) -> None:
    """Start a trace. It stops by itself."""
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
    yield from (f"problem: {problem}" for problem in trace["problems"])
    yield f"next: stackreel top --trace {shlex.quote(trace['name'])}"


def _stopped_lines(trace: TraceInfo) -> Iterator[str]:
    yield f"{trace['name']}: stopped after {duration(trace['end'] - trace['start'])}"
    yield f"next: stackreel top --trace {shlex.quote(trace['name'])}"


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
            f"{trace['rate']:g}" + " exact" * trace["exact"],
            str(trace["uid"]),
            ": ".join(filter(None, (trace["service"], count(len(trace["pids"]), "process")))),
        )
        for trace in traces
    ]
    yield from table(rows, "<<>>>><", ("NAME", "STATE", "START", "LENGTH", "HZ", "UID", "COVERS"))
    for trace in traces:
        yield from (f"{trace['name']}: {problem}" for problem in trace["problems"])
