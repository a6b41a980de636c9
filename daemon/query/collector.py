"""The `gc` query: the garbage collector's share, its longest pauses, and the lines that set it off."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.places import describe, own_frame
from stackreel.daemon.query.profile import read_rows
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.series import Mark
from stackreel.daemon.query.stretches import Limit, Longest, Stretch, Threshold, blame, find_stretches, report
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.sampler.records import CONTINUED, GC, Activity, Frame, ThreadRuns

LONG_PAUSE = 50_000


def find_pauses(recording: Recording, threshold: int) -> Iterator[Stretch]:
    stacks = recording.stacks
    gc_frame = stacks.frame_number(GC)
    collecting: set[Any] = set()  # threads whose previous second had a collection, which this one may end

    def wanted(batch: Batch, stored: ThreadRuns) -> bool:
        key = batch.process, stored.tid
        if batch.has_activity(stored, Activity.GC):
            collecting.add(key)
            return True
        was_collecting = key in collecting
        collecting.discard(key)
        return was_collecting

    def line_of(stack: int) -> int:
        return stacks.parents[stack] if stacks.leaves[stack] == gc_frame else stack

    def belongs(run: Run) -> bool:
        # A collection that has lost its CPU shows as a wait for one, at the line that set it off.
        return run.state.activity in (Activity.GC, Activity.RUNNABLE)

    def parts(previous: Run, run: Run) -> bool:
        another = previous.state.activity is run.state.activity is Activity.GC and run.kept != CONTINUED
        return another or line_of(run.stack) != line_of(previous.stack)

    for pause in find_stretches(read_runs(recording, wanted), belongs, parts):
        pause.weights = {key: time for key, time in pause.weights.items() if key[1].activity is Activity.GC}
        if pause.weights and pause.reaches(threshold):
            yield pause


def gc(recording: Recording, threshold: Threshold = LONG_PAUSE, limit: Limit = 10) -> dict[str, Any]:
    """`cpu` is all CPU time, `gc` the collector's part of it, and `triggers` splits that by line."""
    cpu = 0
    by_stack: Counter[int] = Counter()
    for row in read_rows(recording):
        cpu += row.cpu
        if row.state.activity is Activity.GC and row.cpu:
            by_stack[row.stack] += row.cpu
    lines: dict[Frame, dict[str, Any]] = {}
    for stack, weight in by_stack.most_common():
        frames = recording.stacks.frames(stack)
        if (frame := own_frame(frames)) not in lines:
            lines[frame] = {"time": 0} | describe(frames)
        lines[frame]["time"] += weight
    longest = Longest(recording, limit)
    for pause in find_pauses(recording, threshold) if by_stack else ():
        longest.add(report(recording, pause))
    return {
        "cpu": cpu,
        "gc": by_stack.total(),
        "threshold": threshold,
        "triggers": sorted(lines.values(), key=lambda line: -line["time"])[:limit],
    } | longest.answer()


def marks(recording: Recording) -> Iterator[Mark]:
    for pause in find_pauses(recording, LONG_PAUSE):
        text = blame(recording, pause.weights)["function"]
        yield Mark(pause.first.thread.process, "gc", pause.start, pause.start + pause.length, text)
