"""What each thread did, run after run, in wall time. Memory holds one run for each live thread."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.chunks import Chunk, Memo, Process, Thread
from stackreel.sampler.records import CONTINUED, RUN_FIELDS, Activity, State, ThreadRuns

# Batches further apart than this, or than two slots, have a hole between them.
_SEAM = 50_000


class Run(NamedTuple):
    """Samples in a row with one stack and state. `start` and `end` are edges of slots, in wall time."""

    thread: Thread
    start: int
    end: int
    stack: int  # a number in `recording.stacks`
    state: State  # idleness is told; the activity can be SKIPPED
    kept: int  # see ThreadRuns; CONTINUED if the run's beginning is outside the selection, or lost
    ticks: int
    weight: int  # microseconds that it stands for in a profile
    interval: int
    follows: bool  # the thread's previous run ends where this one starts, but for missed ticks
    final: bool = False  # no run follows it: the thread ended, or the selection did, or there is a gap


def read_runs(
    recording: Recording, wanted: Callable[[Batch, ThreadRuns], bool] | None = None
) -> Iterator[Run]:
    """In order of time for each thread, and only roughly across threads: a run comes once it has ended.

    Making runs is the costly part. `wanted` passes over a thread's second before that.
    """
    # For each process: where its last batch ended, and each thread's last run, or None if it was not wanted.
    unfinished: dict[Process, tuple[int, dict[int, Run | None]]] = {}
    for chunk, batches in recording.scan(summaries=False):
        resolved = Memo(functools.partial(_resolve, recording, chunk))
        absent = set(unfinished)
        for batch in batches:
            absent.discard(batch.process)
            end, before = unfinished.get(batch.process, (0, {}))
            adjoins = abs(batch.start - end) <= max(_SEAM, 2 * batch.samples.interval)
            after: dict[int, Run | None] = {}
            slot_start = batch.slot_starts()
            for thread in batch.samples.threads:
                if not thread.runs:
                    continue
                if wanted and not wanted(batch, thread):
                    after.setdefault(thread.tid)
                    continue
                follows = adjoins and not thread.first_tick and thread.tid in before
                last = before.pop(thread.tid, None) or after.pop(thread.tid, None)
                runs = _make_runs(batch, thread, slot_start, resolved, follows)
                if last and follows and runs[0].kept == CONTINUED and last.stack == runs[0].stack:
                    runs[0] = _join(last, runs[0])
                elif last:
                    yield last if follows else last._replace(final=True)
                after[thread.tid] = runs.pop()
                yield from runs
            if batch.samples.ticks or not adjoins:
                yield from _final(before)
                before = after
            unfinished[batch.process] = batch.end, before
        for process in absent:
            yield from _final(unfinished.pop(process)[1])
    for _, left in unfinished.values():
        yield from _final(left)


def _final(runs: dict[int, Run | None]) -> list[Run]:
    return [run._replace(final=True) for run in runs.values() if run]


def _resolve(recording: Recording, chunk: Chunk, numbers: tuple[int, int]) -> tuple[int, State]:
    stack = chunk.stack[numbers[0]]
    return stack, recording.tell_idle(stack, chunk.state[numbers[1]])


def _make_runs(
    batch: Batch,
    stored: ThreadRuns,
    slot_start: Callable[[int], int],
    resolved: dict[tuple[int, int], tuple[int, State]],
    follows: bool,
) -> list[Run]:
    thread, interval, tick = batch.thread(stored.tid), batch.samples.interval, stored.first_tick
    runs = []
    make, skipped = tuple.__new__, Activity.SKIPPED
    for ticks, stack, state_number, kept in zip(*[iter(stored.runs)] * RUN_FIELDS, strict=True):
        stack, state = resolved[stack, state_number]
        start = slot_start(tick)
        tick += ticks
        end = start + interval if ticks == 1 else slot_start(tick - 1) + interval
        weight = 0 if state.activity is skipped else ticks * interval
        runs.append(
            make(Run, (thread, start, end, stack, state, kept, ticks, weight, interval, follows, False))
        )
        follows = True
    for index, boost in zip(stored.boosts[::2], stored.boosts[1::2], strict=True):
        runs[index] = runs[index]._replace(weight=runs[index].weight + boost)
    return runs


def _join(first: Run, second: Run) -> Run:
    thread, _, end, stack, _, _, ticks, weight, interval, *_ = second
    ticks, weight, interval = first.ticks + ticks, first.weight + weight, max(first.interval, interval)
    return Run(
        thread, first.start, end, stack, first.state, first.kept, ticks, weight, interval, first.follows
    )
