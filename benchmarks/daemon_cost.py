"""The cost of the daemon's process apart from the sampler's, under default settings."""

import argparse
import os
import sys
import tempfile
import time

from harness import WORKLOADS, Targets, cpu_seconds, running_daemon, wait_until

SLEEPERS = "import os, time\nfor _ in range({} - 1):\n    if not os.fork(): break\ntime.sleep(1e6)"
CROWD = """
import threading, time
for _ in range({}):
    threading.Thread(target=time.sleep, args=[1e6]).start()
"""
STORM = """
import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
due = time.monotonic()
while True:
    if not os.fork():
        time.sleep(0.1)
        os._exit(0)
    due += 1 / {}
    time.sleep(max(0, due - time.monotonic()))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, help="idle targets")
    parser.add_argument("--storm", type=int, default=0, help="Python processes a second that live for 0.1 s")
    parser.add_argument("--threads", type=int, default=0, help="sleeping threads in one more target")
    parser.add_argument("--settle", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=50)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Targets() as targets:
        if arguments.processes == 1:
            targets.spawn(sys.executable, WORKLOADS / "load.py", "idle")
        else:
            targets.spawn(sys.executable, "-c", SLEEPERS.format(arguments.processes))
        with running_daemon(folder) as daemon:
            wait_until(lambda: len(daemon.processes()) >= arguments.processes, 60)
            if arguments.storm:
                targets.spawn(sys.executable, "-c", STORM.format(arguments.storm))
            if arguments.threads:
                targets.spawn(sys.executable, "-c", CROWD.format(arguments.threads))
            status = daemon.call("status")
            pids = {"daemon": status["pid"], "sampler": status["sampler_pid"]}
            time.sleep(arguments.settle)
            before = {name: cpu_seconds(pid) for name, pid in pids.items()}
            time.sleep(arguments.seconds)
            for name, pid in pids.items():
                share = (cpu_seconds(pid) - before[name]) / arguments.seconds
                print(f"{name:8} {share:.3%} of a core, {len(os.listdir(f'/proc/{pid}/fd'))} open files")
            status = daemon.call("status")
            print(f"{status['memory'] / 1e6:.1f} MB PSS in all; {status['rate_reached']} Hz reached")


if __name__ == "__main__":
    main()
