"""Cutting the threads' buffers into slices of time, and encoding those as records."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from stackreel.sampler.callbacks import CallbackTimer
from stackreel.sampler.records import CONTINUED, Frame, State
from stackreel.sampler.tables import Tables
from stackreel.sampler.thread import SKIPPED, Change, Thread

_CHANGES_PER_STEP = 60

Record = tuple[object, ...]


# What was in one thread's buffer: its CPU in microseconds, the tick after its last, changes and boosts.
Taken = tuple[Thread, int, int, Sequence[Change], Sequence[tuple[int, int]]]


def take_buffer(thread: Thread, end: int) -> Taken:
    if thread.pending:
        thread.settle()
    if thread.runtime == thread.billed and not (thread.changes or thread.boosts):
        return thread, 0, end, (), ()
    taken = thread, thread.runtime // 1000 - thread.billed // 1000, end, thread.changes, thread.boosts
    thread.billed, thread.changes, thread.boosts = thread.runtime, [], []
    return taken


class _OpenRun:
    __slots__ = ("callbacks", "carried", "frames", "path", "state", "tables")

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.path = [0]
        self.carried: list[int] = []  # its numbers, once it has gone on through a whole slice
        self.callbacks: CallbackTimer | None = None
        self.state: State | None = None
        self.tables: Tables | None = None


class RunEncoder:
    """Remembers each thread's last run, which the next slice carries on and later stacks build on."""

    def __init__(self) -> None:
        self._open: dict[Thread, _OpenRun] = {}
        self.longest_callback = 0

    def forget(self, thread: Thread) -> None:
        self._open.pop(thread, None)

    def encode(
        self,
        tables: Tables,
        time: int,
        interval: int,
        first_tick: int,
        buffers: list[Taken],
        into: list[Record],
    ) -> Iterator[None]:
        """Adds the fields of a ThreadRuns for each buffer. Yields often enough for ticks to stay on time."""
        work, extend, state_number = 0, tables.extend, tables.state
        for thread, cpu, end, changes, boosts in buffers:
            run = self._open.get(thread) or self._open.setdefault(thread, _OpenRun())
            if run.carried and run.tables is tables and not (changes or boosts) and end > first_tick:
                into.append((thread.tid, cpu, 0, [end - first_tick, *run.carried], ()))
                continue
            frames, path = run.frames, run.path
            if run.tables is not tables:
                run.tables = tables
                del path[1:]
                extend(path, frames)
            runs: list[int] = []
            first = start = changes[0][0] if changes else first_tick
            if run.state and (not changes or start > first_tick) and end > first_tick:
                first = start = first_tick
                carried = run.state._replace(turned=False) if run.state.turned else run.state
                runs += (0, 0 if carried is SKIPPED else path[-1], state_number(carried), CONTINUED)
            for tick, state, common, added, kept in changes:
                if runs:
                    runs[-4] = tick - start
                    if tick == start:
                        del runs[-4:]
                if state is SKIPPED:  # the next stack still builds on the last
                    runs += (0, 0, state_number(state), 0)
                else:
                    del path[common + 1 :]
                    frames[common:] = added
                    runs += (0, extend(path, added), state_number(state), kept)
                start, run.state = tick, state
                if state.turned:
                    run.callbacks = run.callbacks or CallbackTimer()
                    run.callbacks.turn(time + (tick - first_tick) * interval, state, frames)
                if (work := work + 1) % _CHANGES_PER_STEP == 0:
                    yield
            if runs:
                runs[-4] = end - start
                if end <= start:
                    del runs[-4:]
            run.carried = [] if changes or run.callbacks else runs[1:]
            if run.callbacks:
                longest = run.callbacks.take_longest(time + (end - first_tick) * interval)
                self.longest_callback = max(self.longest_callback, longest)
            if runs or cpu:
                into.append(
                    (thread.tid, cpu, first - first_tick, runs, boosts and _by_run(boosts, first, runs))
                )
            if (work := work + 1) % _CHANGES_PER_STEP == 0:
                yield


def _by_run(boosts: Sequence[tuple[int, int]], first: int, runs: list[int]) -> list[int]:
    ends = list(accumulate(runs[::4], initial=first))[1:]
    totals: dict[int, int] = {}
    for tick, extra in boosts:
        if (index := bisect_right(ends, tick)) < len(ends):
            totals[index] = totals.get(index, 0) + extra
    return [number for pair in totals.items() for number in pair]
