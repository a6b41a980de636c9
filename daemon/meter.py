"""What the daemon costs, and what each process did lately."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from stackreel.daemon.recorder import Recorder, Watched

_WINDOW = 10  # seconds; figures cover the last one or two
_START_UP = 1.5  # seconds whose cost says nothing about the daemon's


class _Mark(NamedTuple):
    time: int  # of the latest drain, in microseconds
    cpu_at: float
    own_cpu: float
    processes: dict[int, tuple[int, int, int]]  # ticks, missed ticks and CPU by key


class Meter:
    def __init__(self, recorder: Recorder) -> None:
        self._serving = 0  # requests under way
        self._served = True  # since the last charge; starting up is free too
        self._starting = True
        self._recorder = recorder
        self._older = self._newer = self._mark()
        self._cpu, self._charged = time.process_time(), 0.0
        recorder.daemon_cpu = self._charge

    def tick(self, now: float) -> None:
        if self._starting and now - self._newer.cpu_at >= _START_UP:
            self._older = self._newer = self._newer._replace(cpu_at=now, own_cpu=self._own_cpu())
            self._starting = False
        elif now - self._newer.cpu_at >= _WINDOW:
            self._older, self._newer = self._newer, self._mark()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._serving += 1
        try:
            yield
        finally:
            self._serving -= 1
            self._served = True

    def own_cores(self) -> float | None:
        """None until there has been a second without the cost of starting."""
        if self._starting or (elapsed := time.monotonic() - self._older.cpu_at) < 1:
            return None
        return round(max(0.0, self._own_cpu() - self._older.own_cpu) / elapsed, 5)

    def rate_and_cores(self, watched: Watched) -> tuple[float | None, float | None]:
        """None until the process has been sampled."""
        elapsed = self._recorder.drained_at.monotonic - max(self._older.time, watched.since.monotonic)
        if not (watched.report and watched.ticks) or elapsed <= 0:
            return None, None
        ticks, missed, cpu = self._older.processes.get(watched.key, (0, 0, 0))
        ticks, missed = watched.ticks - ticks, watched.missed - missed
        rate = watched.report.rate * ticks / (ticks + missed) if ticks else 0.0
        return round(rate, 1), round((watched.cpu - cpu) / elapsed, 4)

    def _own_cpu(self) -> float:
        sampler = self._recorder.sampler
        return time.process_time() + (sampler.cpu_seconds() if sampler else 0)

    def _mark(self) -> _Mark:
        totals = {key: (each.ticks, each.missed, each.cpu) for key, each in self._recorder.processes.items()}
        return _Mark(self._recorder.drained_at.monotonic, time.monotonic(), self._own_cpu(), totals)

    def _charge(self) -> float:
        """The daemon's CPU seconds that count against the budget of continuous recording.

        No client may lower everybody's rate, so a span with a request in it is free.
        """
        cpu = time.process_time()
        if not (self._served or self._serving):
            self._charged += cpu - self._cpu
        self._cpu, self._served = cpu, False
        return self._charged
