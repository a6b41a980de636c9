"""`stackreel status` and `stackreel ps`"""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import click

from stackreel.cli import json_option, socket_option
from stackreel.cli.terminal import clock, count, duration, print_lines, table, wrapped_table
from stackreel.client import Client
from stackreel.config.units import Duration, Share, Size
from stackreel.daemon.answers import ProcessInfo, Status, Uncovered

T = TypeVar("T")

_GAPS_SHOWN = 5


def present(answer: T, as_json: bool, render: Callable[[T], Iterator[str]]) -> None:
    if as_json:
        import json

        click.echo(json.dumps(answer))
    else:
        print_lines(render(answer))


@click.command()
@json_option
@socket_option
def status(as_json: bool, socket: str | None) -> None:
    """Show the daemon's cost, rate, gaps and disk use, and what it cannot record."""
    with Client(socket) as client:
        present(client.status(), as_json, _status_lines)


@click.command()
@json_option
@socket_option
def ps(as_json: bool, socket: str | None) -> None:
    """List the services and processes that are being recorded."""
    with Client(socket) as client:
        present(client.ps(), as_json, _process_lines)


def _status_lines(status: Status) -> Iterator[str]:
    store = status["store"]
    up = duration(time.time() * 1e6 - status["started"])
    source = status["settings_file"] or "the defaults"
    yield f"daemon     pid {status['pid']}, up {up}, settings from {source}"
    whose = "" if status["admin"] else " of yours"
    traces = f", {count(status['traces'], 'trace')} running" if status["traces"] else ""
    services = count(status["services"], "service")
    yield f"recording  {count(status['processes'], 'process')}{whose} in {services}{traces}"
    if status["rate_reached"] is not None:
        missed = f", {count(status['missed'], 'tick')} missed" if status["missed"] else ""
        yield f"rate       {status['rate_reached']:g} Hz of {status['rate']:g}{missed}"
    if lowest := status["lowest_waiting_rate"]:
        yield f"           waits in busy thread pools at {lowest:g} Hz; a larger cpu_budget raises that"
    budget = f"budget {Share(status['cpu_budget'])}" if status["cpu_budget"] else "no budget"
    cpu = "CPU not measured yet" if status["cores"] is None else f"{status['cores']:.2%} of a core"
    yield f"cost       {cpu} ({budget}), {status['memory'] / 1e6:.0f} MB of memory"
    limits = f"{Size(store['max_size'])} and {Duration(store['max_age'])}"
    yield f"store      {store['size'] / 1e6:.1f} MB in {store['directory']}, up to {limits}"
    if store["problem"]:
        yield f"problem    {store['problem']}; recording resumes once that is put right"
    if status["settings_problem"]:
        yield f"problem    the latest settings are not in use: {status['settings_problem']}"
    if status["push_problem"]:
        yield f"problem    {status['push_problem']}; it is tried again"
    if status["sampler_pid"] is None:
        yield "problem    the sampler does not start; the daemon's log says why"
    elif status["sampler_restarts"]:
        yield f"sampler    restarted {count(status['sampler_restarts'], 'time')}"
    for gap in status["gaps"][-_GAPS_SHOWN:]:
        yield f"gap        {duration(gap['end'] - gap['start'])} at {clock(gap['start'])}: {gap['reason']}"
    yield from _uncovered_lines(status["uncovered"])


def _uncovered_lines(uncovered: list[Uncovered]) -> Iterator[str]:
    def cause(process: Uncovered) -> str:
        return re.sub(rf"\bpid {process['pid']}\b", "it", process["problem"])

    for problem, group in itertools.groupby(sorted(uncovered, key=cause), cause):
        yield ""
        yield f"not covered: {problem}"
        pids: dict[str, list[str]] = {}
        for process in group:
            pids.setdefault(process["program"], []).append(str(process["pid"]))
        for lines in wrapped_table([(f"  {name}", " ".join(each)) for name, each in pids.items()], "<"):
            yield from lines


def _process_lines(processes: list[ProcessInfo]) -> Iterator[str]:
    if not processes:
        yield "no Python process is being recorded; `stackreel status` says which cannot be, and why"
        return
    services = [list(group) for _, group in itertools.groupby(processes, lambda process: process["service"])]
    services.sort(key=lambda members: -sum(process["cores"] or 0 for process in members))
    rows = [
        (
            process["service"],
            str(process["pid"]),
            "-" if process["cores"] is None else f"{process['cores']:.1%}",
            str(process["threads"] or "-"),
            "-" if process["rate"] is None else f"{process['rate']:.0f}",
            process["python"],
            process["program"],
        )
        for process in itertools.chain(*services)
    ]
    yield from table(rows, "<>>>><<", ("SERVICE", "PID", "CPU", "THREADS", "HZ", "PYTHON", "PROGRAM"))
