"""Kills the daemon at random moments, and checks what the store keeps.

Chunks last a second. Every other kill is aimed at a compression: it comes as the new file appears.
"""

import argparse
import itertools
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from daemons import running_daemon, sampled_spans
from support import Targets


def wait_for_compression(directory: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not any(directory.glob("*/*.reel.partial")):
        time.sleep(0.0002)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    moments = random.Random(arguments.seed)
    losses, half_closed, kept = [], 0, set()

    with tempfile.TemporaryDirectory() as folder, Targets() as targets:
        pid = targets.start("family.py").pid
        with running_daemon(folder, storage='chunk_duration = "1s"', start=False) as daemon:
            for number in range(arguments.kills):
                daemon.start()
                started = time.monotonic()
                time.sleep(moments.uniform(0, 4))
                if number % 2:
                    wait_for_compression(daemon.directory, 3)
                killed = time.monotonic()
                daemon.stop(signal.SIGKILL)
                stems = [path.name.partition("-")[0] for path in daemon.directory.glob("*/*.reel*")]
                half_closed += any(path.stem in stems for path in daemon.directory.glob("*/*.open"))
                spans = sampled_spans(daemon.directory, pid)
                assert kept <= set(spans), "a restart lost records"
                kept = set(spans)
                losses.append(killed - max([started, *(end for _, end in spans)]))

            targets.close()
            daemon.start()
            answer = daemon.query("folded", mode="wall", since=0)
            daemon.stop()
            spans = sampled_spans(daemon.directory, pid)
            leftovers = [
                path for path in daemon.directory.glob("*/*.*") if path.suffix in (".open", ".partial")
            ]

    overlaps = sum(later[0] < earlier[1] - 1e-3 for earlier, later in itertools.pairwise(spans))
    answered = sum(int(line.rpartition(" ")[2]) for line in answer["text"].splitlines()) / 1e6
    stored = sum(end - start for start, end in spans)
    print(f"{arguments.kills} kills, {half_closed} of them in the middle of a compression")
    print(
        f"longest loss {max(losses):.2f} s; {overlaps} overlapping batches; {len(leftovers)} files left over"
    )
    print(f"{stored:.2f} s stored, missed ticks included; {answered:.2f} s in the answer to a query")
    sys.exit(max(losses) > 2 or overlaps > 0 or bool(leftovers) or answered > stored + 0.01)


if __name__ == "__main__":
    main()
