"""What --exact does to a target: how long holds are, and whether signals, C calls and kills come through."""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from harness import Targets, find_python, only, running_daemon, start_shape, wait_until
from sampling import open_recording

from stackreel.sampler.records import Kind, Suspensions

EXACT = '[sampling]\nrate = 1000\ncpu_budget = "100%"\ntransition = "block"\n'
# Works for 0.2 ms, then calls epoll_wait with no retry, as C code might. Reports when asked.
WAITER = """
import ctypes, os, select, time
epoll_wait, poller, events = ctypes.CDLL(None).epoll_wait, select.epoll(), ctypes.create_string_buffer(12)
poller.register(0)
calls = interrupted = 0
while True:
    until = time.perf_counter() + 0.0002
    while time.perf_counter() < until:
        pass
    result = epoll_wait(poller.fileno(), events, 1, 1)
    calls, interrupted = calls + 1, interrupted + (result < 0)
    if result > 0 and os.read(0, 1):
        print(calls, interrupted, flush=True)
        calls = interrupted = 0
"""


def holds(folder: Path, targets: Targets, seconds: float) -> None:
    (pid,) = start_shape(targets, folder, "busy", "3.13")
    with running_daemon(folder, EXACT + only([pid])) as daemon:
        daemon.wait_for(pid)
        for label in ("alone", "while queries run"):
            since, until = time.monotonic() * 1e6, time.monotonic() + seconds
            while time.monotonic() < until:
                time.sleep(0.1) if label == "alone" else daemon.query("top")
            daemon.query("dump")
            lengths = []
            for record in open_recording(next(daemon.directory.glob("*/"))).records(
                Kind.SUSPENSIONS, Suspensions
            ):
                _, start, flat = record.fields
                lengths += [
                    held for at, held in zip(flat[::3], flat[2::3], strict=True) if start + at >= since
                ]
            cuts = statistics.quantiles(lengths, n=100)
            print(
                f"{len(lengths)} holds {label}: median {cuts[49]:.0f} µs, 99th percentile {cuts[98]:.0f} µs"
            )


def signals(folder: Path, targets: Targets, count: int) -> None:
    target = targets.start("spending.py", "signals")
    target.stdout.readline()
    with running_daemon(folder, EXACT + only([target.pid])) as daemon:
        daemon.wait_for(target.pid)
        for _ in range(count):
            os.kill(target.pid, signal.SIGRTMIN)
            time.sleep(0.0003)
        time.sleep(1)
    target.kill()
    print(f"signals: {target.stdout.read().split()[-1]} of {count} arrived")


def interruptions(folder: Path, targets: Targets, seconds: float) -> None:
    target = targets.spawn(find_python("3.13"), "-c", WAITER)

    def report() -> list[str]:
        print(file=target.stdin, flush=True)
        return target.stdout.readline().split()

    for label, settings in (("default settings", ""), ("--exact at 1 kHz", EXACT)):
        with running_daemon(folder, settings + only([target.pid])) as daemon:
            daemon.wait_for(target.pid)
            report()
            time.sleep(seconds)
            calls, interrupted = report()
        print(f"EINTR with {label}: {interrupted} of {calls} calls of epoll_wait")


def kills(folder: Path, targets: Targets, count: int) -> None:
    """At 10 kHz a thread is held about half of the time. Half of the kills take the sampler too."""
    (pid,) = start_shape(targets, folder, "busy", "3.13")
    stuck = 0
    for number in range(count):
        with running_daemon(folder, EXACT.replace("1000", "10000") + only([pid])) as daemon:
            daemon.wait_for(pid)
            sampler = daemon.call("status")["sampler_pid"]
            time.sleep(random.random() / 20)
            if number % 2:
                os.kill(sampler, signal.SIGKILL)
            daemon.stop(signal.SIGKILL)
        stat = Path(f"/proc/{sampler}/stat")
        wait_until(lambda stat=stat: not stat.exists() or ") Z" in stat.read_text())
        status = Path(f"/proc/{pid}/status").read_text()
        stuck += "(running)" not in status or "TracerPid:\t0" not in status
    print(f"kills: the target was left stopped or traced after {stuck} of {count}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--signals", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    parts = {
        holds: options.seconds,
        signals: options.signals,
        interruptions: options.seconds,
        kills: options.kills,
    }
    for part, amount in parts.items():
        if amount:
            with tempfile.TemporaryDirectory() as folder, Targets() as targets:
                part(Path(folder), targets, amount)


if __name__ == "__main__":
    main()
