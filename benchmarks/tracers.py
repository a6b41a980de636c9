"""The run time that exact traces add to a program, beside VizTracer and cProfile.

Every run is a trace of its own from a real daemon, so it includes meeting each function for the first time,
and its events go to disk. The peers only fill memory. Each run is compared with untraced runs of the same
process just before and after it, and the figure is the median over the rounds.
"""

import argparse
import json
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import PEERS, STACKREEL, WORKLOADS, Targets, print_row, running_daemon

# The modules that each program is filtered to, one at a time.
MODULES = {
    "busy": ["ast", "difflib", "pprint"],
    "django": ["django.template"],
    "asyncio": ["asyncio.queues"],
    "mail": ["email.generator"],
    "threads": ["tomllib"],
}
SCRIPT = WORKLOADS / "timed.py"


class Worker:
    def __init__(self, targets, peers, program, prefix=()):
        # The same addresses and hashes in every process, or they differ by more than is to be measured.
        same = ["setarch", "-R"] if shutil.which("setarch") else []
        environment = os.environ | {"PYTHONPATH": str(peers / "site-3.13"), "PYTHONHASHSEED": "0"}
        self.command = [peers / "venv/bin/python"]
        self.environment = environment
        self.process = targets.spawn(*same, *prefix, *self.command, SCRIPT, program, env=environment)
        if self.process.stdout.readline() != "ready\n":
            sys.exit(f"{program} did not start; run benchmarks/install-peers.sh")

    def run(self, times, **peer):
        """Seconds, and the calls that VizTracer recorded in a single run."""
        print(json.dumps({"times": times, **peer}), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def path_of(self, module):
        code = f"import importlib.util as u; print(u.find_spec({module!r}).origin)"
        found = subprocess.check_output([*self.command, "-c", code], env=self.environment, text=True)
        return found.strip().removesuffix("__init__.py")

    def agent_seconds(self):
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        (task,) = [task for task in tasks if (task / "comm").read_text() == "stackreel-agent\n"]
        return int((task / "schedstat").read_text().split()[0]) / 1e9


def traced(daemon, worker, times, **options):
    """Returns the seconds and the trace's name."""
    with daemon.client() as client:
        name = client.start_trace(600, pids=[worker.process.pid], **options)["name"]
        seconds, _ = worker.run(times)
        problems = client.stop_trace(name)["problems"]
    if problems:
        print(f"note, {options}: {problems}", file=sys.stderr)
    return seconds, name


def compare(daemon, ours, plain, program, times, rounds):
    def agent(times=times, **options):
        return ours, lambda: traced(daemon, ours, times, **options)[0] / times

    def peer(name="viztracer", times=times, **options):
        return plain, lambda: plain.run(times, peer=name, **options)[0] / times

    cells = {
        "cProfile": peer("cprofile"),
        "VizTracer": peer(),
        "all": agent(calls="all"),
        "ring": agent(calls="ring"),
        # Longer runs, since a few percent cannot be told from noise in a short one.
        "VizTracer, long": peer(times=3 * times, min_duration=10_000, ignore_c_function=True),
        "long": agent(3 * times, calls="long"),
        "locks": agent(locks=True),
        "nothing": peer("", 3 * times),  # shows the method's own error
    }
    recorded = {}
    for module in MODULES[program]:
        # VizTracer skips everything below a function that is left out, so it must include the caller.
        files = [str(SCRIPT), plain.path_of(module)]
        cells[f"VizTracer, {module}"] = peer(include_files=files)
        cells[module] = agent(calls="all", modules=[module, "__main__"])
        _, name = traced(daemon, ours, 1, calls="all", modules=[module, "__main__"])
        found = daemon.query("top", trace=name)["exact"]["calls"]
        recorded[module] = found, plain.run(1, peer="viztracer", include_files=files)[1]

    added = defaultdict(list)
    brief = max(1, times // 5)
    for _ in range(rounds):
        for name, (worker, run) in cells.items():
            before, seconds, after = worker.run(brief)[0], run(), worker.run(brief)[0]
            added[name].append(seconds / ((before + after) / 2 / brief) - 1)
    added = {name: statistics.median(values) for name, values in added.items()}

    def row(name, rival, goal, note=""):
        ratio = added[name] / added[rival]
        cells = f"{added[name]:+.0%}", rival, f"{added[rival]:+.0%}", f"{ratio:.2f}", goal
        print_row(program, name + note, *cells)

    for name in ("all", "ring"):
        row(name, "cProfile", "below 1")
        row(name, "VizTracer", "1 is the goal")
    row("long", "VizTracer, long", "at most 0.25")
    for module, (found, theirs) in recorded.items():
        row(module, f"VizTracer, {module}", "at most 0.5", f" ({found:,} calls; VizTracer has {theirs:,})")
    for name in ("locks", "nothing"):
        print_row(program, name, f"{added[name]:+.0%}", "", "", "", "")


def paired(workers, times, rounds):
    """Each worker's run time over the plain one's, with the half-width of its 95% interval.

    Short runs take turns on one core, in random order, so that both of a pair meet the same noise.
    """
    cores, seconds = os.sched_getaffinity(0), defaultdict(list)
    for worker in workers.values():
        os.sched_setaffinity(worker.process.pid, {max(cores)})
    for _ in range(rounds):
        for name in random.sample(list(workers), len(workers)):
            seconds[name].append(workers[name].run(times)[0])
    for worker in workers.values():
        os.sched_setaffinity(worker.process.pid, cores)
    found, reach = {}, round(math.sqrt(rounds))  # ranks from the median to the ends of its interval
    for name, values in seconds.items():
        ratios = sorted(value / plain for value, plain in zip(values, seconds["plain"], strict=True))
        middle = rounds // 2
        found[name] = ratios[middle], (ratios[middle + reach] - ratios[middle - reach]) / 2
    return found


def compare_idle(program, before, after, agent_share):
    """Equal processes differ for as long as they live, so one that was traced is judged against itself."""

    def change(name):
        added = after[name][0] / before[name][0] - 1
        return f"{added:+.1%} ± {math.hypot(before[name][1], after[name][1]):.1%}"

    dormant, twin = (f"{before[name][0] - 1:+.1%} ± {before[name][1]:.1%}" for name in ("traced", "twin"))
    label = f"dormant (its thread: {agent_share:.4%} of a core)"
    print_row(program, label, dormant, "a second plain process", twin, "", "under 1%")
    for name, rival in ("twin", "that process, meanwhile"), ("peers", "the peers' process"):
        print_row(program, "after a stop", change("traced"), rival, change(name), "", "under 1%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "programs", nargs="*", metavar="PROGRAM", help=f"of {', '.join(MODULES)}; default: all"
    )
    parser.add_argument("--peers", type=Path, default=PEERS, help="as benchmarks/install-peers.sh fills it")
    parser.add_argument("--seconds", type=float, default=1, help="of untraced work in each run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=300, help="of short runs, for an agent that is idle")
    parser.add_argument("--cpu", action="store_true", help="count the program's CPU time, as on a busy host")
    arguments = parser.parse_args()
    os.environ["CLOCK"] = "process_time" if arguments.cpu else "perf_counter"
    if unknown := set(arguments.programs) - set(MODULES):
        parser.error(f"there is no program {unknown.pop()}")
    if not (peers := arguments.peers.resolve()).joinpath("venv/bin/viztracer").exists():
        sys.exit(f"{peers} has no VizTracer; run benchmarks/install-peers.sh")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemon is stopped too
    print_row("program", "trace", "adds", "beside", "which adds", "ratio", "asked for")
    print_row(*["---"] * 7)
    for program in arguments.programs or MODULES:
        with (
            tempfile.TemporaryDirectory() as folder,
            running_daemon(folder, storage='max_size = "16GiB"') as daemon,
            Targets() as targets,
        ):
            with_agent = [STACKREEL, "run", "--socket", daemon.socket, "--"]
            prefixes = {"plain": [], "twin": [], "traced": with_agent, "peers": []}
            workers = {name: Worker(targets, peers, program, prefix) for name, prefix in prefixes.items()}
            ours, theirs = workers["traced"], workers["peers"]
            daemon.wait_for(theirs.process.pid)
            each = min(worker.run(10)[0] for worker in workers.values()) / 10
            times, brief = (max(1, round(seconds / each)) for seconds in (arguments.seconds, 0.01))
            used, start = ours.agent_seconds(), time.monotonic()
            before = paired(workers, brief, arguments.pairs)
            agent_share = (ours.agent_seconds() - used) / (time.monotonic() - start)
            compare(daemon, ours, theirs, program, times, arguments.rounds)
            compare_idle(program, before, paired(workers, brief, arguments.pairs), agent_share)


if __name__ == "__main__":
    main()
