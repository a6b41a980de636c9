"""Own CPU of Stackreel's daemon and of the peers, on the same work, as medians of interleaved repeats.

Stackreel is measured on both CPythons that the peers need, and the ratio takes the dearer of the two.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import (
    PEER_VERSIONS,
    REAL,
    SHAPES,
    Targets,
    only,
    peer_rate,
    print_row,
    running_daemon,
    share_of_a_core,
    start_peer,
    start_shape,
    unlimited,
)

OURS = ["stackreel 3.13", "stackreel 3.15"]


def measure_stackreel(
    folder: Path, pids: list[int], rate: int, warm_up: int, seconds: int
) -> tuple[float, float]:
    with running_daemon(folder, unlimited(rate) + only(pids)) as daemon:
        for pid in pids:
            daemon.wait_for(pid)
        time.sleep(warm_up)
        since = time.time_ns() // 1000
        share = share_of_a_core([daemon.process.pid], seconds)
        coverage = daemon.query("top", since=since, until=time.time_ns() // 1000, mode="wall")["coverage"]
    return share, coverage["share"] * 1e6 / coverage["interval"]


def measure_peer(
    targets: Targets, folder: Path, peer: str, pids: list[int], rate: int, warm_up: int, seconds: int
) -> tuple[float, float | None]:
    warm_up += len(pids) // 4  # a dozen of them take longer to start
    running = [
        start_peer(targets, peer, pid, rate, warm_up + seconds + 1, folder / f"{pid}.out") for pid in pids
    ]
    time.sleep(warm_up + 0.5)
    share = share_of_a_core([process.pid for process in running], seconds)
    rates = []
    for process, pid in zip(running, pids, strict=True):
        if (reached := peer_rate(peer, process, len(os.listdir(f"/proc/{pid}/task")))) is None:
            return share, None
        rates.append(reached)
    return share, statistics.mean(rates)


def measure(contender: str, shape: str, rate: int, warm_up: int, seconds: int) -> tuple[float, float | None]:
    name, _, version = contender.partition(" ")
    with tempfile.TemporaryDirectory() as folder, Targets() as targets:
        pids = start_shape(targets, Path(folder), shape, version or PEER_VERSIONS[name])
        time.sleep(0.2)
        if version:
            return measure_stackreel(Path(folder), pids, rate, warm_up, seconds)
        for _ in range(3):  # now and then Austin fails at every sample, which is cheap and is not the work
            share, reached = measure_peer(targets, Path(folder), name, pids, rate, warm_up, seconds)
            if reached is None or reached > 0.05 * rate:
                break
        return share, reached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["host", *SHAPES], choices=["host", *SHAPES, *REAL])
    parser.add_argument("--rates", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--contenders", nargs="+", default=[*OURS, *PEER_VERSIONS])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=5, help="seconds, in which code is first met")
    parser.add_argument("--seconds", type=int, default=4)
    options = parser.parse_args()

    print("% of one core, and in brackets the rate reached where that is under 97% of the rate asked for\n")
    print_row("shape", "Hz", *options.contenders, "ratio")
    print_row(*["---"] * (len(options.contenders) + 3))
    for shape in options.shapes:
        for rate in options.rates:
            if shape == "host" and rate > 100:
                continue
            runs = defaultdict(list)
            for _ in range(options.repeats):
                for contender in options.contenders:
                    runs[contender].append(measure(contender, shape, rate, options.warm_up, options.seconds))
            shares, cells = {}, []
            for contender, results in runs.items():
                shares[contender] = statistics.median(share for share, _ in results)
                reached = statistics.median(reached or 0 for _, reached in results)
                note = "" if reached >= 0.97 * rate else f" ({reached:.0f} Hz)" if reached else " (behind)"
                cells.append(f"{100 * shares[contender]:.2f}{note}")
            ours = [share for name, share in shares.items() if name not in PEER_VERSIONS]
            theirs = [share for name, share in shares.items() if name in PEER_VERSIONS]
            print_row(shape, rate, *cells, f"{max(ours) / min(theirs):.2f}" if ours and theirs else "")


if __name__ == "__main__":
    main()
