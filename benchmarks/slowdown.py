"""How fast a target runs while it is recorded with default settings.

Noise is several percent, so recording is switched on and off many times, by stopping the daemon's processes.
"""

import argparse
import mmap
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from harness import WORKLOADS, Targets, find_python, only, running_daemon

# The work of `busy`, with a count of its rounds in a shared file.
COUNTING = """
import difflib, mmap, sys
sys.path.insert(0, sys.argv[1])
import load
with open(sys.argv[2], "r+b") as file:
    rounds = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
def counted(*arguments, diff=difflib.unified_diff):
    rounds[0] += 1
    return diff(*arguments)
difflib.unified_diff = counted
load.busy()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=150)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each half of a pair")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Targets() as targets:
        counter = Path(folder) / "rounds"
        counter.write_bytes(bytes(8))
        with counter.open("r+b") as file:
            rounds = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        pid = targets.spawn(find_python("3.13"), "-c", COUNTING, WORKLOADS, counter).pid

        def next_round() -> tuple[int, float]:
            seen = rounds[0]
            while rounds[0] == seen:
                time.sleep(0.0001)
            return rounds[0], time.monotonic()

        with running_daemon(folder, only([pid])) as daemon:
            daemon.wait_for(pid)
            status, ratios = daemon.call("status"), []

            def speed(recording: bool) -> float:
                for own in (status["pid"], status["sampler_pid"]):
                    os.kill(own, signal.SIGCONT if recording else signal.SIGSTOP)
                first, start = next_round()
                time.sleep(options.seconds)
                last, end = next_round()
                return (last - first) / (end - start)

            for _ in range(options.pairs):
                speeds = {recording: speed(recording) for recording in random.sample([True, False], 2)}
                ratios.append(speeds[True] / speeds[False])
            speed(True)
    error = 1.96 * statistics.stdev(ratios) / len(ratios) ** 0.5
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    print(f"speed while recorded: {mean:.1%} ± {error:.1%} (95%), median {median:.1%}, {len(ratios)} pairs")


if __name__ == "__main__":
    main()
