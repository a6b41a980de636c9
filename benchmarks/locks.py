"""Holds `stackreel locks`, `hang` and `tasks`, under default settings, against what programs logged.

locks.py gunicorn|fork|spawn [--seconds N] [--python PATH]   share of waits over 100 ms found, wrong holders
locks.py healthy [--seconds N]                               deadlocks reported in heavy healthy contention
locks.py tasks [--seconds N]                                 the daemon's CPU beside 10,000 tasks
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import gunicorn
from daemons import running_daemon
from harness import family_cpu
from support import WORKLOADS, Targets

LONG = 0.1
# From releasing a lock to logging it, or from getting it to running again, a thread may wait for the GIL.
SLACK = 0.02


def start_program(targets, program, python, folder, max_requests=40):
    """Starts the program and its load, and returns its log."""
    log = Path(folder, "truth.jsonl")
    environment = os.environ | {"LOCK_LOG": str(log), "LOCK_PACE": program}
    if program != "gunicorn":
        targets.spawn(
            python, WORKLOADS / "locked.py", "spawn" if program == "spawn" else "fork", env=environment
        )
        return log
    # Any version can run gunicorn, which is pure Python.
    Path(folder, "gunicorn").symlink_to(Path(gunicorn.__file__).parent)
    listener = targets.enter_context(socket.create_server(("127.0.0.1", 0)))
    options = f"--bind fd://{listener.fileno()} --workers 2 --threads 4 --log-level error"
    options += f" --max-requests {max_requests}"
    environment |= {
        "PYTHONPATH": f"{folder}:{WORKLOADS}",
        "HOME": str(folder),
        "XDG_RUNTIME_DIR": str(folder),
    }
    command = [python, "-m", "gunicorn", *options.split(), "locked:application"]
    targets.spawn(*command, env=environment, pass_fds=[listener.fileno()])
    done, port = threading.Event(), listener.getsockname()[1]
    targets.callback(done.set)

    def client():
        while not done.wait(random.uniform(0, 0.3)):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
            with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
                connection.request("GET", "/")
                connection.getresponse()

    for _ in range(6):
        threading.Thread(target=client, daemon=True).start()
    return log


def score(log, answer, since, until):
    """Counts the outcome of each true long wait, and every holder that was named wrongly for any wait."""
    takes = [json.loads(line) for line in log.read_text().splitlines()]
    holds = defaultdict(list)
    for take in takes:
        holds[take["lock"], take["lock"] == "shared" or take["pid"]].append(take)
    reported = defaultdict(list)
    for episode in answer["episodes"]:
        for wait in episode["waits"]:
            reported[wait["tid"]].append(wait | {"lock": episode["lock"], "error": episode["error"] / 1e6})

    outcomes = Counter()
    for take in takes:
        asked, got = take["asked"], take["got"]
        if not since < asked < got < until:
            continue
        shares = Counter()
        for hold in holds[take["lock"], take["lock"] == "shared" or take["pid"]]:
            if hold is not take and hold["got"] < got + SLACK and hold["left"] > asked - SLACK:
                shares[hold["tid"], hold["line"]] += min(hold["left"], got) - max(hold["got"], asked)
        seen = [
            wait
            for wait in reported[take["tid"]]
            if asked < (wait["start"] + wait["end"]) / 2e6 < got and wait["lock"] == take["lock"]
        ]
        for wait in seen:
            if (holder := wait["holder"]) and not any(_is(holder, *hold) for hold in shares):
                outcomes["WRONG HOLDER"] += 1
        if got - asked > LONG:
            outcomes[_outcome(take, seen, shares)] += 1
    return outcomes


def _is(holder, tid, line):
    return holder["tid"] == tid and (not holder["took"] or holder["took"]["line"] == line)


def _outcome(take, seen, shares):
    if not seen:
        return "missed"
    wait = max(seen, key=lambda wait: wait["end"] - wait["start"])
    margin = 2 * wait["error"]
    if abs((wait["end"] - wait["start"]) / 1e6 - (take["got"] - take["asked"])) > margin:
        return "wrong length"
    if wait["line"] != take["line"]:
        return "wrong line"
    if not (holder := wait["holder"]):
        return "found" if take["lock"] == "BARE" else "holder unknown"
    main = [hold for hold, share in shares.items() if share >= max(shares.values()) - margin]
    return "found" if holder["took"] and any(_is(holder, *hold) for hold in main) else "lesser holder"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", choices=["gunicorn", "fork", "spawn", "healthy", "tasks"])
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--max-requests", type=int, default=40, help="40 replaces a worker about every 6 s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_daemon(folder) as daemon, Targets() as targets:
        if options.program == "tasks":
            targets.start("task_scenes.py", 10_000, "asyncio", python=options.python)
        else:
            log = start_program(targets, options.program, options.python, folder, options.max_requests)
        time.sleep(3)
        since, used = time.time(), family_cpu(daemon.process.pid)
        time.sleep(options.seconds)
        until, used = time.time(), family_cpu(daemon.process.pid) - used
        rates = [process["rate"] for process in daemon.processes().values() if process["rate"]]
        assert rates, f"nothing is being recorded: {daemon.log.read_text()}"
        print(f"daemon: {used / (until - since):.2%} of a core, at {min(rates):.0f} Hz or more at the end")
        time.sleep(1)  # until the last holders have logged
        span = {"since": int(since * 1e6) - 3_000_000}
        if options.program == "tasks":
            asked = time.monotonic()
            listings = daemon.query("tasks", **span)["listings"]
            print(f"{listings[0]['tasks']} tasks listed on demand in {time.monotonic() - asked:.2f} s")
        elif options.program == "healthy":
            waits = sum(lock["waits"] for lock in daemon.query("locks", **span)["locks"])
            deadlocks = daemon.query("hang", **span)["deadlocks"]
            print(f"{waits} waits recorded, {len(deadlocks)} deadlocks reported")
        else:
            outcomes = score(log, daemon.query("locks", {"limit": 100_000}, **span), since, until)
            wrong = outcomes.pop("WRONG HOLDER", 0)
            share = outcomes["found"] / outcomes.total()
            print(
                f"{share:.1%} of {outcomes.total()} long waits found, {wrong} wrong holders; {dict(outcomes)}"
            )


if __name__ == "__main__":
    main()
