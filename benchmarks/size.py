"""Bytes on disk for the same time of the same process: closed chunks beside Tachyon's --binary."""

import argparse
import tempfile
from pathlib import Path

from harness import SHAPES, Targets, only, print_row, running_daemon, start_peer, start_shape, unlimited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()

    print_row("shape", "Stackreel", "Tachyon", "ratio")
    print_row(*["---"] * 4)
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as name, Targets() as targets:
            folder = Path(name)
            (pid,) = start_shape(targets, folder, shape, "3.15")
            # A chunk must not end on the way, as it would at a full ten minutes of the clock.
            with running_daemon(
                folder, unlimited(100) + only([pid]), storage='chunk_duration = "1h"'
            ) as daemon:
                daemon.wait_for(pid)
                start_peer(
                    targets, "tachyon", pid, 100, options.seconds, folder / "tachyon.bin"
                ).communicate()
            ours = sum(path.stat().st_size for path in daemon.directory.glob("*/*.reel"))
            theirs = (folder / "tachyon.bin").stat().st_size
            assert ours and not list(daemon.directory.glob("*/*.open"))
            print_row(shape, f"{ours:,}", f"{theirs:,}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main()
