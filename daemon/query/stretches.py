"""Stretches of one thread's time, such as a stall or a pause: how long they were, and which line to blame."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from stackreel.daemon.query.places import describe, own_frame
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.states import ON_CPU, is_at_work
from stackreel.daemon.query.timeline import Run
from stackreel.daemon.store.chunks import Memo, Process
from stackreel.daemon.store.stacks import NO_PYTHON
from stackreel.sampler.records import CONTINUED, CUT, Activity, Frame, State

Threshold = Annotated[int, msgspec.Meta(ge=1)]  # microseconds
Limit = Annotated[int, msgspec.Meta(ge=1)]
LONG = 100_000


@dataclass(slots=True)
class Stretch:
    first: Run
    last: Run
    before: int | None  # time without samples just before it; None if its beginning was not seen
    after: int | None = None
    weights: dict[tuple[int, State], int] = field(default_factory=dict)

    def add(self, run: Run) -> None:
        self.last = run
        key = run.stack, run.state
        self.weights[key] = self.weights.get(key, 0) + run.end - run.start

    @property
    def start(self) -> int:
        return self.first.start - (self.before or 0) // 2

    @property
    def length(self) -> int:
        return self.last.end + (self.after or 0) // 2 - self.start

    @property
    def error(self) -> int:
        """Each end lies between two samples. Most estimates are within this, and all within twice this."""
        return max(self.first.interval, self.last.interval) + ((self.before or 0) + (self.after or 0)) // 2

    def reaches(self, threshold: int) -> bool:
        """One sample proves no length at all."""
        several = self.first.ticks > 1 or self.last is not self.first
        return several and self.last.end - self.first.start + self.error >= threshold


def hole_before(run: Run, previous_end: int | None) -> int | None:
    if not run.follows or run.kept == CONTINUED:
        return None
    return 0 if previous_end is None else max(0, run.start - previous_end)


def find_stretches(
    runs: Iterable[Run], belongs: Callable[[Run], bool], parts: Callable[[Run, Run], bool]
) -> Iterator[Stretch]:
    """Runs in a row that belong, up to one that `parts` from the run before it."""
    threads: dict[tuple[Process, int], tuple[int | None, Stretch | None]] = {}
    for run in runs:
        end, stretch = threads.pop(key := run.thread[:2], (None, None))
        if run.state.activity is not Activity.SKIPPED:
            member = belongs(run)
            if stretch and (not member or parts(stretch.last, run)):
                stretch.after = hole_before(run, end)
                yield stretch
                stretch = None
            if member:
                stretch = stretch or Stretch(run, run, hole_before(run, end))
                stretch.add(run)
            end = run.end
        elif end is None:
            end = run.start
        if not run.final:
            threads[key] = end, stretch
        elif stretch:
            yield stretch


def cause_of(activity: Activity) -> str:
    return "cpu" if activity in ON_CPU and activity is not Activity.GC else activity.value


def _broad_cause(state: State) -> str:
    """On a busy host, work is often seen waiting for a CPU. That is the cause only if it is all there is."""
    return "cpu" if state.gil and state.activity is Activity.RUNNABLE else cause_of(state.activity)


def own_frames(recording: Recording) -> Memo[int, Frame]:
    """By the number of a stack."""
    return Memo(lambda stack: own_frame(recording.stacks.frames(stack) or [CUT]))


def blame(recording: Recording, weights: dict[tuple[int, State], int]) -> dict[str, Any]:
    """The own function that took most of the time, its line that took most, and what it did there."""
    frames = {stack: recording.stacks.frames(stack) for stack, _ in weights}
    places = {stack: own_frame(each or [NO_PYTHON]) for stack, each in frames.items()}
    criteria: list[Callable[[int, State], object]] = [
        lambda stack, state: places[stack][:2],
        lambda stack, state: places[stack],
        lambda stack, state: _broad_cause(state),
        lambda stack, state: state.activity is not Activity.RUNNABLE,
        lambda stack, state: (stack, state),
    ]
    left = list(weights)
    for criterion in criteria:
        sums: Counter[object] = Counter()
        for key in left:
            sums[criterion(*key)] += weights[key]
        best = True if True in sums else max(sums, key=sums.__getitem__)
        left = [key for key in left if criterion(*key) == best]
    stack, state = left[0]
    in_request = bool(state.task) or is_at_work(frames[stack])
    alike = sum(weight for (_, each), weight in weights.items() if _broad_cause(each) == _broad_cause(state))
    doing = {
        "cause": cause_of(state.activity),
        "cause_share": alike / sum(weights.values()),
        "call": state.call,
        "task": state.task,
        "in_request": in_request,
    }
    return doing | describe(frames[stack])


def report(recording: Recording, stretch: Stretch) -> dict[str, Any]:
    thread = stretch.first.thread
    return {
        "start": stretch.start,
        "length": stretch.length,
        "error": stretch.error,
        "at_least": stretch.before is None or stretch.after is None,  # an end is outside what was seen
        "service": thread.process.service,
        "pid": thread.process.pid,
        "tid": thread.tid,
        "thread": thread.label,
    } | blame(recording, stretch.weights)


@dataclass(slots=True)
class _Line:
    count: int = 0
    total: int = 0
    longest: list[tuple[bool, int, int, dict[str, Any]]] = field(default_factory=list)  # a heap


def covers(start: int | None, length: int, at: int | None) -> bool:
    """With a margin, since times are printed, and so typed, to a tenth of a second."""
    return at is not None and start is not None and -100_000 <= at - start <= length


class Longest:
    """Counts any number of reports by their line, and keeps the longest of each line.

    So a line that is slow all the time does not crowd out one that was slow once. What was going on at
    the selection's `at` is always kept.
    """

    def __init__(self, recording: Recording, limit: int) -> None:
        self._at = recording.selection.at
        self._limit = limit
        self._order = itertools.count()
        self._lines: defaultdict[tuple[Any, ...], _Line] = defaultdict(_Line)

    def add(self, found: dict[str, Any]) -> None:
        line = self._lines[tuple(found[name] for name in ("service", "function", "file", "line", "cause"))]
        line.count += 1
        line.total += found["length"]
        asked_for = covers(found["start"], found["length"], self._at)
        push = heapq.heappush if len(line.longest) < max(2, self._limit) else heapq.heappushpop
        push(line.longest, (asked_for, found["length"], next(self._order), found))

    def answer(self) -> dict[str, Any]:
        """`longest` is in order of time, and `lines` by the time that they took in all."""
        lines = sorted(self._lines.values(), key=lambda line: -line.total)
        ranked = sorted(
            (not asked_for, rank, -length, order, found)
            for line in lines
            for rank, (asked_for, length, order, found) in enumerate(sorted(line.longest, reverse=True))
        )
        return {
            "count": sum(line.count for line in lines),
            "total": sum(line.total for line in lines),
            "longest": sorted((each[-1] for each in ranked[: self._limit]), key=lambda found: found["start"]),
            "lines": [
                {
                    "count": line.count,
                    "total": line.total,
                    "longest": max(each[1:] for each in line.longest)[-1],
                }
                for line in lines[: self._limit]
            ],
        }
