"""CPU, rate and memory under default settings, on the host shape, over time.

With --churn one more target keeps making threads, processes and code objects, as for a soak.
With --copies the host is there many times. Two cores cannot run that, so the copies are all `idle`.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from harness import (
    WORKLOADS,
    Targets,
    find_python,
    print_row,
    running_daemon,
    share_of_a_core,
    start_shape,
    unlimited,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--churn", action="store_true")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--version", default="3.13", help="of the targets")
    parser.add_argument("--settle", type=float, default=15, help="seconds")
    parser.add_argument("--seconds", type=float, default=20, help="of each row")
    parser.add_argument("--chunk", default="10m", help="a shorter one shows sooner what rotation leaves")
    parser.add_argument("--rate", type=int, help="without a budget, since memory follows the rate")
    parser.add_argument("--rows", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Targets() as targets:
        pids = start_shape(targets, Path(folder), "host", options.version)
        for _ in range(len(pids) * (options.copies - 1)):
            pids += start_shape(targets, Path(folder), "idle", options.version)
        if options.churn:
            targets.spawn(find_python(options.version), WORKLOADS / "churn.py")
        settings = unlimited(options.rate) if options.rate else ""
        with running_daemon(folder, settings, storage=f'chunk_duration = "{options.chunk}"') as daemon:
            daemon.wait_for(pids[-1])
            time.sleep(options.settle)
            print_row(
                "seconds", "processes", "% of a core", "lowest Hz", "for waits", "PSS, MB", "open files"
            )
            print_row(*["---"] * 7)
            for row in range(1, options.rows + 1):
                share = share_of_a_core([daemon.process.pid], options.seconds)
                status, processes = daemon.call("status"), daemon.processes()
                files = sum(len(os.listdir(f"/proc/{status[key]}/fd")) for key in ("pid", "sampler_pid"))
                lowest = min(processes[pid]["rate"] for pid in pids)
                waits = min(processes[pid]["waiting_rate"] for pid in pids)
                cells = (
                    f"{100 * share:.2f}",
                    f"{lowest:.0f}",
                    f"{waits:.1f}",
                    f"{status['memory'] / 1e6:.1f}",
                    files,
                )
                print_row(f"{row * options.seconds:.0f}", len(processes), *cells)


if __name__ == "__main__":
    main()
