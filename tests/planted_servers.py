"""Real servers that run benchmarks/workloads/planted.py, and matching their logs with what was found."""

import json
import os
import subprocess
import sys

from support import WORKLOADS, wait_until

sys.path.append(str(WORKLOADS))
import planted

COMMANDS = {
    "asyncio": "-m uvicorn planted:asgi --lifespan off --loop asyncio --uds {socket}",
    "uvloop": "-m uvicorn planted:asgi --lifespan off --loop uvloop --uds {socket} --workers 2",
    "gunicorn": "-m gunicorn planted:wsgi --threads 3 --max-requests 8 --bind unix:{socket}",
}


class Server:
    def __init__(self, name, daemon, targets, command=None):
        self.daemon = daemon
        self.socket = f"{daemon.runtime}/{name}"
        self.log = daemon.folder / f"{name}.truth"
        words = command or [sys.executable, *COMMANDS[name].split()]
        self.process = targets.spawn(
            *(str(word).format(socket=self.socket) for word in words),
            cwd=WORKLOADS,
            env=os.environ
            | {"TRUTH": str(self.log), "HOME": daemon.runtime, "XDG_RUNTIME_DIR": daemon.runtime},
            stdout=subprocess.DEVNULL if name != "batch" else subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def ask(self, fault, milliseconds):
        return wait_until(lambda: planted.request(self.socket, fault, milliseconds), 60)

    @property
    def pids(self):
        """Its processes that are alive now."""
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                if os.getpgid(int(pid)) == self.process.pid:
                    found.append(int(pid))
            except ProcessLookupError:
                pass
        return found

    def wait_until_recorded(self):
        def recorded():
            rows = self.daemon.processes()
            return all(pid in rows and rows[pid]["rate"] for pid in self.pids)

        wait_until(recorded, 60)

    def truths(self, function=None):
        entries = map(json.loads, self.log.read_text().splitlines())
        return [entry for entry in entries if function in (None, entry["function"])]


def match(truth, found):
    """What was found in that process for the middle of the planted delay, or None."""
    middle = truth["start"] + truth["length"] // 2
    return next(
        (
            each
            for each in found
            if each["pid"] == truth["pid"] and 0 <= middle - each["start"] <= each["length"]
        ),
        None,
    )
