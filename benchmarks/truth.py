"""How true stacks are when nothing is paused, beside Tachyon on the same target.

impossible  stacks that torn.py cannot have
lost        samples asked for and not delivered
error       total variation distance between the shares of leaf functions and those of a paused recording
            (Stackreel's --exact, Tachyon's --blocking); a cut stack counts as an error
spin        the share of `spin`, less that in the paused recording, in points
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from harness import Targets, print_row, record, start_peer, start_shape
from sampling import is_impossible, open_recording, python_stacks

RATE = 1000


def with_stackreel(
    targets: Targets, folder: Path, pid: int, seconds: int, paused: bool
) -> tuple[Counter, float]:
    path = record(folder, pid=pid, duration=f"{seconds}s", rate=RATE, exact=paused)
    stacks, presence = python_stacks(path), open_recording(path).coverage()
    (process,) = presence.processes.values()
    path.unlink()
    del stacks[()]
    return stacks, (process.last - process.first) * RATE / 1e6


def with_tachyon(
    targets: Targets, folder: Path, pid: int, seconds: int, paused: bool
) -> tuple[Counter, float]:
    form = "--collapsed --no-gc" + " --blocking" * paused
    start_peer(targets, "tachyon", pid, RATE, seconds, folder / "stacks", form).communicate()
    stacks = Counter()
    for line in (folder / "stacks").read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        stacks[tuple(frame.split(":")[1] for frame in stack.split(";")[1:])] += int(count)
    return stacks, seconds * RATE


def leaf_shares(stacks: Counter) -> Counter:
    shares = Counter()
    for names, count in stacks.items():
        shares["[cut]" if "[cut]" in names else names[-1]] += count / stacks.total()
    return shares


def impossible(stacks: Counter) -> str:
    return (
        f"{100 * sum(count for names, count in stacks.items() if is_impossible(names)) / stacks.total():.3f}%"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--versions", nargs="+", default=["3.11", "3.12", "3.13", "3.14", "3.15"])
    parser.add_argument("--shapes", nargs="+", default=["f", "g", "busy"])
    parser.add_argument(
        "--rounds", type=int, default=12, help="each with a new process, as true shares differ"
    )
    parser.add_argument("--seconds", type=int, default=1, help="of each recording")
    options = parser.parse_args()

    print_row(
        "target", "CPython", "profiler", "impossible", "lost", "cut", "error", "spin", "impossible, paused"
    )
    print_row(*["---"] * 9)
    for shape in options.shapes:
        for version in options.versions:
            profilers = {"Stackreel": with_stackreel} | (
                {"Tachyon": with_tachyon} if version == "3.15" else {}
            )
            stacks = {(name, paused): Counter() for name in profilers for paused in (False, True)}
            asked = Counter()
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as folder, Targets() as targets:
                    (pid,) = start_shape(targets, Path(folder), shape, version)
                    for name, paused in stacks:
                        found, count = profilers[name](targets, Path(folder), pid, options.seconds, paused)
                        stacks[name, paused] += found
                        asked[name, paused] += count
            for name in profilers:
                free, paused = stacks[name, False], stacks[name, True]
                shares, truth = leaf_shares(free), leaf_shares(paused)
                error = sum(max(0, share - (leaf != "[cut]") * truth[leaf]) for leaf, share in shares.items())
                torn = shape in ("f", "g")
                print_row(
                    shape,
                    version,
                    name,
                    impossible(free) if torn else "",
                    f"{100 * max(0, 1 - free.total() / asked[name, False]):.2f}%",
                    f"{100 * shares['[cut]']:.1f}%",
                    f"{error:.3f}",
                    f"{100 * (shares['spin'] - truth['spin']):+.1f}" if torn else "",
                    impossible(paused) if torn else "",
                )


if __name__ == "__main__":
    main()
