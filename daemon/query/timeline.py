"""What each thread did, run after run, in wall time. Memory holds one run for each live thread."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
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
    last_of_thread: bool = False  # the process was seen to go on without the thread


def read_runs(
    recording: Recording, wanted: Callable[[Batch, ThreadRuns], bool] | None = None, shortest: int = 0
) -> Iterator[Run]:
    """In order of time for each thread, and only roughly across threads: a run comes once it has ended.

    Making runs is the costly part. `wanted` passes over a thread's second before that. With `shortest`,
    work that lies between two idle runs and takes clearly less may be left out, and so may idle runs.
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
                runs = _make_runs(batch, thread, slot_start, resolved, follows, shortest)
                if last and follows and runs[0].kept == CONTINUED and last.stack == runs[0].stack:
                    runs[0] = _join(last, runs[0])
                elif last:
                    yield last if follows else last._replace(final=True)
                after[thread.tid] = runs.pop()
                yield from runs
            if batch.samples.ticks or not adjoins:
                yield from _final(before, ended=adjoins)
                before = after
            unfinished[batch.process] = batch.end, before
        for process in absent:
            yield from _final(unfinished.pop(process)[1])
    for _, left in unfinished.values():
        yield from _final(left)


def _final(runs: dict[int, Run | None], ended: bool = False) -> list[Run]:
    return [run._replace(final=True, last_of_thread=ended) for run in runs.values() if run]


def _resolve(recording: Recording, chunk: Chunk, numbers: tuple[int, int]) -> tuple[int, State]:
    stack = chunk.stack[numbers[0]]
    return stack, recording.tell_idle(stack, chunk.state[numbers[1]])


def _make_runs(
    batch: Batch,
    stored: ThreadRuns,
    slot_start: Callable[[int], int],
    resolved: dict[tuple[int, int], tuple[int, State]],
    follows: bool,
    shortest: int,
) -> list[Run]:
    thread, interval, flat = batch.thread(stored.tid), batch.samples.interval, stored.runs
    places = list(map(resolved.__getitem__, zip(flat[1::RUN_FIELDS], flat[2::RUN_FIELDS], strict=False)))
    starts = list(accumulate(flat[::RUN_FIELDS], initial=stored.first_tick))
    boosts = dict(zip(stored.boosts[::2], stored.boosts[1::2], strict=False))
    runs = []
    make, skipped = tuple.__new__, Activity.SKIPPED
    skim = shortest > interval and len(places) > 3
    for index in _skim(places, starts, slot_start, shortest) if skim else range(len(places)):
        stack, state = places[index]
        ticks, kept = flat[index * RUN_FIELDS], flat[index * RUN_FIELDS + 3]
        start = slot_start(starts[index])
        end = start + interval if ticks == 1 else slot_start(starts[index + 1] - 1) + interval
        weight = 0 if state.activity is skipped else ticks * interval + boosts.get(index, 0)
        runs.append(
            make(
                Run, (thread, start, end, stack, state, kept, ticks, weight, interval, follows, False, False)
            )
        )
        follows = True
    return runs


def _skim(
    places: list[tuple[int, State]], starts: list[int], slot_start: Callable[[int], int], shortest: int
) -> Iterable[int]:
    """The runs at both ends, and each spell of work that may be long enough, with the idle runs around it."""
    is_idle = Activity.IDLE
    idle = [index for index, (_, state) in enumerate(places) if state[0] is is_idle]
    if not idle:
        return range(len(places))
    kept = {*range(idle[0] + 1), *range(idle[-1], len(places))}
    for before, after in pairwise(idle):
        if after > before + 1 and slot_start(starts[after]) - slot_start(starts[before + 1] - 1) >= shortest:
            kept.update(range(before, after + 1))
    return sorted(kept)


def _join(first: Run, second: Run) -> Run:
    thread, _, end, stack, _, _, ticks, weight, interval, *_ = second
    ticks, weight, interval = first.ticks + ticks, first.weight + weight, max(first.interval, interval)
    return Run(
        thread, first.start, end, stack, first.state, first.kept, ticks, weight, interval, first.follows
    )
