"""The sampler's process: `python -m stackreel.sampler [PROGRESS_FD]`. See protocol.py."""

import gc
import mmap
import resource
import sys

from stackreel.sampler.linux.priority import prefer_short_slices
from stackreel.sampler.service import Sampler


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    progress = memoryview(mmap.mmap(int(sys.argv[1]) if sys.argv[1:] else -1, 8)).cast("q")
    prefer_short_slices()
    # Buffers are many small tuples that die young and form no cycles.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
    try:
        Sampler(sys.stdin.fileno(), sys.stdout.fileno(), progress).run()
    except BrokenPipeError:  # the daemon was killed
        sys.exit(1)


if __name__ == "__main__":
    main()
