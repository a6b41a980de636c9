"""What the daemon costs, and what each process did lately."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from stackreel.daemon.recorder import Recorder, Watched

_WINDOW = 10  # seconds; figures cover the last one or two


class _Mark(NamedTuple):
    time: int  # of the latest drain, in microseconds
    cpu_at: float
    own_cpu: float
    processes: dict[int, tuple[int, int]]  # ticks and CPU by key


class Meter:
    def __init__(self, recorder: Recorder) -> None:
        self._serving = 0  # requests under way
        self._served = False  # whether there was one since the last charge
        self._recorder = recorder
        self._older = self._newer = self._mark()
        self._cpu, self._charged_at = time.process_time(), time.monotonic()
        self._charged = self._debt = self._usual = 0.0
        recorder.daemon_cpu = self._charge

    def tick(self, now: float) -> None:
        if now - self._newer.cpu_at >= _WINDOW:
            self._older, self._newer = self._newer, self._mark()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._serving += 1
        try:
            yield
        finally:
            self._serving -= 1
            self._served = True

    def own_cores(self) -> float:
        elapsed = time.monotonic() - self._older.cpu_at
        return max(0.0, self._own_cpu() - self._older.own_cpu) / elapsed

    def rate_and_cores(self, watched: Watched) -> tuple[float | None, float | None]:
        """None until the process has been through a drain."""
        elapsed = self._recorder.drained_at.monotonic - max(self._older.time, watched.since.monotonic)
        if not watched.report or elapsed <= 0:
            return None, None
        ticks, cpu = self._older.processes.get(watched.key, (0, 0))
        return round((watched.ticks - ticks) / elapsed * 1e6, 1), round((watched.cpu - cpu) / elapsed, 4)

    def _own_cpu(self) -> float:
        sampler = self._recorder.sampler
        return time.process_time() + (sampler.cpu_seconds() if sampler else 0)

    def _mark(self) -> _Mark:
        totals = {key: (watched.ticks, watched.cpu) for key, watched in self._recorder.processes.items()}
        return _Mark(self._recorder.drained_at.monotonic, time.monotonic(), self._own_cpu(), totals)

    def _charge(self) -> float:
        """The daemon's CPU seconds that count against the budget of continuous recording.

        No client may lower everybody's rate, so a span with a request in it counts as the last quiet one
        did. A burst, such as compressing a chunk, is paid off with half of the budget at most.
        """
        cpu, now = time.process_time(), time.monotonic()
        elapsed = now - self._charged_at
        share = self._recorder.plan.budget / 2
        if self._served or self._serving:
            self._debt += self._usual * elapsed
        else:
            self._debt += cpu - self._cpu
            self._usual = min((cpu - self._cpu) / elapsed, share / 2)
        paid = min(self._debt, share * elapsed)
        self._debt = min(self._debt - paid, 60 * share)
        self._cpu, self._charged_at, self._served = cpu, now, False
        self._charged += paid
        return self._charged
