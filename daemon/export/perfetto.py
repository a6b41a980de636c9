"""The `perfetto` query: what each thread did over time, as trace events."""

from bisect import bisect_left
from itertools import groupby
from typing import Any

from stackreel.daemon.export.trace_events import Slice, Trace
from stackreel.daemon.query import table
from stackreel.daemon.query.contention import Hold, read_episodes
from stackreel.daemon.query.flame import wait_frame
from stackreel.daemon.query.places import own_frame
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.timeline import read_runs
from stackreel.daemon.store.chunks import Memo, Process, Thread
from stackreel.sampler.records import CONTINUED, Activity, Frame, Kind, Suspensions

# "module:function" below stackreel.daemon. Each takes a Recording and a Trace, and adds its slices.
LAYERS = [
    "export.perfetto:add_samples",
    "export.perfetto:add_contention",
    "export.perfetto:add_suspensions",
    "export.exact:add_calls",
    "export.exact:add_locks",
    "export.perfetto:add_gaps",
]


def perfetto(recording: Recording) -> dict[str, Any]:
    trace = Trace()
    for layer in LAYERS:
        table.load(layer)(recording, trace)
    return {"text": trace.write()}


def add_samples(recording: Recording, trace: Trace) -> None:
    """A function that stays on the stack from sample to sample is one slice. A wait lies below its stack."""
    frames_of = Memo(recording.stacks.frames)
    details_of = Memo[Frame, dict[str, Any] | None](
        lambda frame: {"file": frame.file, "line": frame.line} if frame.file else None
    )
    open_slices: dict[tuple[Process, int], list[tuple[Frame, Slice]]] = {}
    for run in read_runs(recording):
        opened = open_slices.setdefault(run.thread.key, [])
        if run.state.activity is Activity.SKIPPED:
            opened.clear()
            continue
        frames = frames_of[run.stack]
        limit = 0 if not run.follows else len(frames) if run.kept == CONTINUED else min(run.kept, len(frames))
        kept = 0
        for (before, piece), frame in zip(opened, frames[:limit], strict=False):
            if before[:2] != frame[:2]:
                break
            piece.end = run.end
            kept += 1
        opened[kept:] = [
            (frame, trace.add(run.thread, "", frame.name, run.start, run.end, details_of[frame], "sample"))
            for frame in frames[kept:]
        ]
        if wait := wait_frame(run.state):
            where = details_of[frames[-1]] if frames else None
            trace.add(run.thread, "", wait.name, run.start, run.end, where, "wait")


def add_contention(recording: Recording, trace: Trace) -> None:
    """Each wait for a lock, with an arrow from its last holder if that is known."""
    since, until = recording.selection.span

    def add(thread: Thread, name: str, start: int, end: int, stack: int) -> Slice:
        frame = own_frame(recording.stacks.frames(stack)) if stack else None
        details = frame and {"function": frame.name, "file": frame.file, "line": frame.line}
        return trace.add(thread, "contention", name, max(start, since), min(end, until), details)

    for episode in read_episodes(recording):
        lock = episode.name or f"a {episode.kind}"
        # A hold is recorded anew whenever the holder does something else.
        holds: list[tuple[Hold, int, Slice | None]] = []
        in_order = sorted(episode.holds, key=lambda hold: hold.start)
        for (holder, took), group in groupby(in_order, lambda hold: (hold.thread, hold.took)):
            first, *rest = group
            end = max(hold.end for hold in (first, *rest))
            shown = holder and recording.selection.overlaps(first.start, end)
            piece = add(holder, f"holds {lock}", first.start, end, took) if holder and shown else None
            holds.append((first, end, piece))
        for wait in episode.waits:
            waiting = add(wait.thread, f"waits for {lock}", wait.start, wait.end, wait.stack)
            begun = bisect_left(holds, wait.end, key=lambda each: each[0].start)
            # The waiter may be seen with the lock before its wait is seen to end.
            others = (each for each in reversed(holds[:begun]) if each[0].thread != wait.thread)
            _, end, piece = next(others, (None, 0, None))
            if piece and end >= wait.start:
                trace.arrow(piece, waiting, lock)


def add_suspensions(recording: Recording, trace: Trace) -> None:
    selection = recording.selection
    for record in recording.records(Kind.SUSPENSIONS, Suspensions):
        origin = record.fields.start + record.chunk.offset
        for after, tid, held in zip(*[iter(record.fields.holds)] * 3, strict=False):
            start, thread = origin + after, record.thread(tid)
            if selection.overlaps(start, start + held) and selection.has_thread(tid, thread.name):
                trace.add(thread, "suspensions", "[held for a sample]", start, start + held)


def add_gaps(recording: Recording, trace: Trace) -> None:
    coverage = recording.coverage()
    if coverage.processes:
        recorder = Thread(Process(0, "Stackreel", "", "", 0), 0, "recording", False)
        for gap in coverage.report(recording.selection)["gaps"]:
            trace.add(recorder, "gaps", f"[{gap['reason']}]", gap["start"], gap["end"])
