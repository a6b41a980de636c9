"""How long each command and each call of the client takes against a real daemon, as a median.

A command's time includes starting Python. The small store holds a few seconds of demo/shop.py and an
asyncio program. The large one holds what `queries.py scale FOLDER` built.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import ROOT, Targets, print_row, running_daemon

from stackreel.daemon.store.paths import list_chunks

QUERIES = ["why", "top", "dump", "stalls", "slow", "gc", "gil", "locks", "hang", "tasks"]
FORMATS = ["folded", "pprof", "speedscope", "perfetto", "reel"]
SUMMARIZED = ["top", "flame", "diff", "export --format folded", "export --format pprof"]
EVENT_LOOP = "import asyncio; asyncio.run(asyncio.sleep(1e6))"
RESTLESS = "import time\nwhile True: time.sleep(0.005)"
MINUTE = 60_000_000


def report(store, name, action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    print_row(store, f"`{name}`", f"{statistics.median(times) * 1000:,.1f}")


def query_commands(since, until):
    """By name, each command's arguments for that range."""
    span, output = ["--since", f"@{since}", "--until", f"@{until}"], ["-o", os.devnull]
    middle = (since + until) // 2
    return (
        {name: [name, *span] for name in QUERIES}
        | {"flame": ["flame", *span, *output]}
        | {"diff": ["diff", "--before", f"@{since}..@{middle}", "--after", f"@{middle}..@{until}"]}
        | {f"export --format {name}": ["export", "--format", name, *span, *output] for name in FORMATS}
    )


def time_commands(store, daemon, commands, repeats):
    for name, arguments in commands.items():
        report(store, name, lambda arguments=arguments: daemon.run(*arguments), repeats)


def time_client(store, daemon, since, until, repeats):
    with daemon.client() as client:
        for name in [*QUERIES, "flame", "series"]:
            selection = {"since": since, "until": until}
            report(store, f"query({name!r})", lambda n=name, s=selection: client.query(n, s), repeats)


def small(folder, seconds, repeats):
    with running_daemon(folder) as daemon, Targets() as targets:
        shop = targets.spawn(sys.executable, ROOT / "demo" / "shop.py", daemon.process.pid)
        loop = targets.spawn(sys.executable, "-c", EVENT_LOOP)
        daemon.wait_for(shop.pid), daemon.wait_for(loop.pid)
        since = time.time_ns() // 1000
        time.sleep(seconds)
        until = time.time_ns() // 1000
        commands = {name: name.split() for name in ("--help", "config show", "status", "ps", "trace list")}
        commands["trace start"] = ["trace", "start", "--pid", loop.pid, "--duration", "10ms"]
        commands["trace stop"] = ["trace", "stop", "trace-1"]
        commands["incidents"] = ["incidents"]
        commands["run -- python -c pass"] = ["run", "--", sys.executable, "-c", "pass"]
        commands["record --duration 1s"] = ["record", "--pid", loop.pid, "--duration", "1s", "-o", os.devnull]
        time_commands("small", daemon, commands | query_commands(since, until), repeats)
        with daemon.client() as client:
            calls = {
                "status()": client.status,
                "ps()": client.ps,
                "traces()": client.traces,
                "stop_trace(start_trace())": lambda: client.stop_trace(
                    client.start_trace(1, pids=[loop.pid])["name"]
                ),
            }
            for name, call in calls.items():
                report("small", name, call, repeats)
        time_client("small", daemon, since, until, repeats)
        report("small", "daemon stop", lambda: daemon.run("daemon", "stop"), 1)


def large(folder, built, repeats):
    """Every query over the default five minutes, and those that read summaries over the whole store."""
    chunks = list_chunks(str(built))
    first, until = chunks[0].start, chunks[-1].end - MINUTE
    storage = 'max_age = "5000w"\nmax_size = "100GiB"'
    with running_daemon(folder, storage=storage, start=False) as daemon, Targets() as targets:
        shutil.copytree(built, daemon.directory / str(os.geteuid()))
        report("large", "daemon, until it answers", daemon.start, 1)
        pid = targets.spawn(sys.executable, "-c", RESTLESS).pid
        daemon.wait_for(pid)
        began = time.monotonic()
        time_commands("large", daemon, {"status": ["status"]}, repeats)
        time_commands("large, 5 min", daemon, query_commands(until - 5 * MINUTE, until), repeats)
        whole = query_commands(first, until)
        label = f"large, {(until - first) / MINUTE / 60:.0f} h"
        time_commands(label, daemon, {name: whole[name] for name in SUMMARIZED}, repeats)
        missed, seconds = daemon.processes()[pid]["missed"], time.monotonic() - began
        print(f"\nin these {seconds:.0f} s the sampler missed {missed} ticks of a process that it recorded")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--large", type=Path, metavar="FOLDER", help="also time the store that is built there"
    )
    parser.add_argument("--small", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seconds", type=float, default=10, help="to record for the small store")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if given.large and not list_chunks(str(given.large / "day")):
        parser.error(f"there is no store yet; run benchmarks/queries.py scale {given.large}")
    print_row("Store", "Command or call", "ms")
    print_row("---", "---", "---:")
    if given.small:
        with tempfile.TemporaryDirectory() as folder:
            small(folder, given.seconds, given.repeats)
    if given.large:
        with tempfile.TemporaryDirectory() as folder:
            large(folder, given.large / "day", given.repeats)
