"""Targets that have the agent, and traces of them."""

import contextlib
import json
from pathlib import Path

from support import STACKREEL, TARGETS, find_python, require, wait_until

WITH_AGENT = ["3.12", "3.13", "3.14", "3.15", "3.13t", "3.14t"]
SCRIPT = TARGETS / "traced.py"


def line_of(text):
    (number,) = [number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line]
    return number


def agent_threads(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text() == "stackreel-agent\n"]


class Traced:
    """tests/targets/traced.py, in an interpreter that has no Stackreel installed."""

    def __init__(self, targets, daemon, version="3.13", run=("run",), prefix=(), **options):
        python = require(find_python(version), f"CPython {version}")
        launcher = [STACKREEL, *run, "--socket", daemon.socket, "--"] if run else []
        self.process = targets.spawn(*prefix, *launcher, python, SCRIPT, **options)
        assert self.process.stdout.readline() == "ready\n"
        self.pid = self.process.pid
        self.daemon = daemon

    def begin(self, *scene):
        print(*scene, file=self.process.stdin, flush=True)

    def play(self, *scene):
        self.begin(*scene)
        return json.loads(self.process.stdout.readline())

    def wait_until_recorded(self):
        wait_until(lambda: self.pid in self.daemon.processes(), 60)

    def start(self, duration=100, **options):
        self.wait_until_recorded()
        with self.daemon.client() as client:
            return client.start_trace(duration, pids=[self.pid], **{"rate": 100} | options)["name"]

    @contextlib.contextmanager
    def trace(self, **options):
        name = self.start(**options)
        yield name
        self.daemon.call("trace_stop", name=name)


def calls_in(answer):
    """The rows of `top` for the target's own functions, by name."""
    return {row["name"]: row for row in answer["exact"]["rows"] if row["file"] == str(SCRIPT)}


def top(daemon, trace, **selection):
    return daemon.query("top", {"limit": 0}, trace=trace, **selection)


def counts(daemon, trace, **selection):
    return {
        name: row["calls"] for name, row in calls_in(top(daemon, trace, **selection)).items() if row["calls"]
    }
