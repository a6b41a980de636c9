"""Work that is put off until a tick has passed, and kept within a share of the CPU."""

import time
from collections.abc import Callable, Iterator

from stackreel.sampler.protocol import Plan

NEVER = 1 << 62
_UNBUDGETED = 0.2  # of one core, for a plan that has no budget
_STEP = 200_000  # nanoseconds of work, after which a tick may come
_SAVED_FOR = 20_000_000_000  # nanoseconds over which an unused allowance adds up


Inspector = Callable[[], Iterator[None]]


class Agenda:
    """Inspectors take turns, so one process with much to inspect delays the others and starves none."""

    def __init__(self, part: float) -> None:
        """`part` is how much of a plan's CPU budget this work may use."""
        self.due = NEVER
        self._part = part
        self._wanted: dict[Inspector, int] = {}
        self._paid_until = 0  # the time at which the allowance will have covered the work done so far
        self._working = False

    @property
    def is_strained(self) -> bool:
        return self._paid_until > time.monotonic_ns() - _SAVED_FOR // 2

    def ask(self, inspector: Inspector, due: int) -> None:
        """Has it run after the first tick from then on."""
        if due < self._wanted.get(inspector, NEVER):
            self._wanted[inspector] = due
            if not self._working:
                self.due = min(self.due, max(due, self._paid_until))

    def forget(self, inspector: Inspector) -> None:
        self._wanted.pop(inspector, None)

    def charge(self, work: Iterator[None], plan: Plan) -> Iterator[None]:
        share = self._part * (plan.budget or _UNBUDGETED)
        going = True
        while going:
            start = time.thread_time_ns()
            until = time.monotonic_ns() + _STEP
            while (going := next(work, self) is not self) and time.monotonic_ns() < until:
                pass
            earliest = time.monotonic_ns() - _SAVED_FOR
            self._paid_until = max(self._paid_until, earliest) + int((time.thread_time_ns() - start) / share)
            if going:
                yield

    def start(self, now: int) -> Iterator[None]:
        self._working, self.due = True, NEVER
        return self._work(now)

    def _work(self, now: int) -> Iterator[None]:
        try:
            for inspector in [each for each, due in self._wanted.items() if due <= now]:
                if self._paid_until > time.monotonic_ns():
                    break
                if self._wanted.pop(inspector, None) is not None:
                    yield from inspector()
        finally:
            self._working = False
            self.due = max(min(self._wanted.values(), default=NEVER), self._paid_until)
