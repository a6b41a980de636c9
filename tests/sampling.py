"""Reading what the sampler recorded, and judging stacks of benchmarks/workloads/torn.py."""

import itertools
from collections import Counter

from stackreel.daemon.query.profile import read_rows
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.query.timeline import read_runs

_ROOT_CALLS = {("<module>", "main"), ("main", "f"), ("main", "g"), ("main", "spin")}


def open_recording(path, **selection):
    return Recording([str(path)], Selection(**selection))


def runs_of(path, **selection):
    """Each run, with its stack's frames."""
    recording = open_recording(path, **selection)
    return [(run, recording.stacks.frames(run.stack)) for run in read_runs(recording)]


def cpu_by_function(path, **selection):
    """Microseconds of CPU under each function, and in all under "total"."""
    recording, sums = open_recording(path, **selection), Counter()
    for row in read_rows(recording, detailed=True):
        for name in {"total", *(frame.name for frame in recording.stacks.frames(row.stack))}:
            sums[name] += row.cpu
    return sums


def python_stacks(path):
    """Samples by stack of function names, without marks such as [gc] other than [cut]."""
    stacks = Counter()
    for run, frames in runs_of(path):
        stacks[tuple(frame.name for frame in frames if frame.file or frame.name == "[cut]")] += run.ticks
    return stacks


def is_impossible(names):
    """In torn.py each function's name is its caller's and one more letter."""
    return any(
        "[cut]" not in pair and pair not in _ROOT_CALLS and pair[1][:-1] != pair[0]
        for pair in itertools.pairwise(names)
    )
