"""The `lanes` query: what each thread was doing, step by step."""

from collections import Counter
from typing import Annotated, Any

import msgspec

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.places import is_own, short_path
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.daemon.store.chunks import Process, Thread
from stackreel.sampler.records import Activity, Frame

MAX_SPAN = 3600 * SECOND  # every record of the range is read
MAX_LANES = 200
_FRAMES_SHOWN = 6


class _Lane:
    """A cell is [first step, steps, activity, stack, share of the time that was not idle]."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        self.busy = 0
        self.cells: list[list[Any]] = []
        self._step = -1
        self._times: dict[tuple[Activity, int], int] = {}

    def add(self, run: Run, since: int, step: int) -> None:
        self.thread = run.thread
        key = run.state.activity, run.stack
        start, end = max(0, run.start - since), run.end - since
        self.busy += 0 if key[0] is Activity.IDLE else end - start
        while start < end:
            if start // step != self._step:
                self.flush()
                self._step = start // step
            if not start % step and (whole := (end - start) // step):
                self._append(whole, *key, 1)
                start += whole * step
            else:
                stop = min(end, (self._step + 1) * step)
                self._times[key] = self._times.get(key, 0) + stop - start
                start = stop

    def flush(self) -> None:
        """A step shows the commonest activity other than idleness, so that short work stays visible."""
        times, self._times = self._times, {}
        if not times:
            return
        work: Counter[Activity] = Counter()
        for (activity, _), time in times.items():
            if activity is not Activity.IDLE:
                work[activity] += time
        shown = work.most_common(1)[0][0] if work else Activity.IDLE
        key = max((key for key in times if key[0] is shown), key=times.__getitem__)
        self._append(1, *key, round(work.total() / sum(times.values()), 2) if work else 1)

    def _append(self, steps: int, *content: Any) -> None:
        last = self.cells[-1] if self.cells else None
        if last and last[0] + last[1] == self._step and tuple(last[2:]) == content:
            last[1] += steps
        else:
            self.cells.append([self._step, steps, *content])


def lanes(recording: Recording, points: Annotated[int, msgspec.Meta(ge=1, le=4000)] = 1000) -> dict[str, Any]:
    since, until = recording.selection.since, recording.selection.until
    if since is None or until is None:
        present = recording.coverage().processes.values()
        since = min((each.first for each in present), default=0)
        until = max((each.last for each in present), default=1)
    if until - since > MAX_SPAN:
        raise StackreelError("thread lanes show at most an hour; select a shorter range")
    step = max(1000, -((since - until) // points))
    found: dict[tuple[Process, int], _Lane] = {}
    for run in read_runs(recording):
        if run.state.activity is not Activity.SKIPPED:
            key = run.thread.key
            (found.get(key) or found.setdefault(key, _Lane(run.thread))).add(run, since, step)

    busiest = sorted(found.values(), key=lambda lane: -lane.busy)[:MAX_LANES]
    numbers: dict[int, int] = {}
    shown = []
    for lane in sorted(busiest, key=lambda lane: (lane.thread.process.service, lane.thread.key)):
        lane.flush()
        for cell in lane.cells:
            cell[2:4] = cell[2].value, numbers.setdefault(cell[3], len(numbers))
        pid, service = lane.thread.process[:2]
        thread = {"service": service, "pid": pid, "tid": lane.thread.tid, "name": lane.thread.label}
        shown.append(thread | {"cells": lane.cells})
    stacks = [_outline(recording.stacks.frames(stack)) for stack in numbers]
    return {
        "since": since,
        "until": until,
        "step": step,
        "threads": len(found),
        "lanes": shown,
        "stacks": stacks,
    }


def _outline(frames: list[Frame]) -> list[str]:
    """Innermost first: the leaf, then the own code that led to it, or for want of that the library's."""
    callers = list(filter(is_own, frames[:-1])) or frames[:-1]
    shown = [*callers, *frames[-1:]][: -_FRAMES_SHOWN - 1 : -1]
    return [f"{name}  {short_path(file)}:{line}" if file else name for name, file, line, _ in shown]
