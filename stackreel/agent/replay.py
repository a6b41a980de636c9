"""A thread's call events, and how they are paired into calls. The daemon's queries share this file.

Events are doubles in a row, since appending one float is the cheapest thing that a callback can do.

    -((m + 1) * span + time - origin)    method m begins or resumes
    time                                 the innermost call returns or yields
    name(m), time                        the same, but only if that call is one of m
    0, name(m), ..., time                a checkpoint: these are on the stack, outermost first

A batch begins with its `origin`, which is before all its events, and its `span`, which reaches past them.
"""

from __future__ import annotations

from .wire import NESTED, UNFINISHED, UNSTARTED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

    # method, flags, start, end, seconds spent in the calls that it made
    Call = tuple[float, int, float, float, float]

CHECKPOINT = 0.0
NAME_UNIT = -(2.0**-17)  # so that names lie between -1 and 0, and entries below
MAX_DEPTH = 200_000
_ROUNDING = 1e-4  # seconds; an entry's time has fewer bits than an exit's, and may seem out of order
_NOT_ENTRIES = bytes(range(0xC0))  # the top bytes of doubles above -2


def name(method: float) -> float:
    return (method + 1) * NAME_UNIT


def count_entries(packed: bytes) -> int:
    return len(packed[7::8].translate(None, _NOT_ENTRIES))


class Replay:
    """The open calls of one thread.

    Methods in `muted` may have lost their exits, and are passed over. Times before `since` or after `until`
    count as those.
    """

    def __init__(self, muted: Container[float] = (), since: float = 0.0, until: float = float("inf")) -> None:
        # Method, flags, start, and the caller's `inner` when the call began.
        self.stack: list[tuple[float, int, float, float]] = []
        self.time = since  # of the last event
        self._since, self._until = since, until
        self._inner = 0.0
        self._active: set[float] = set()
        self._muted = muted

    def feed(self, batch: Iterable[float], latest: float) -> list[Call]:
        """Returns the calls that ended, innermost first. Raises ValueError for impossible events."""
        events = iter(batch)
        origin, span = next(events, 0.0), next(events, 0.0)
        if not span >= 2:
            raise ValueError("a batch has no span")
        calls: list[Call] = []
        stack, active, time, inner = self.stack, self._active, self.time, self._inner
        limit = max(time, min(latest, self._until))
        named: float | None = None
        frames: list[float] | None = None
        for value in events:
            if value <= -1.0:
                method, now = divmod(-value - span, span)
                now += origin
                time = now if time <= now <= limit else self._stray(now, time, latest)
                stack.append((method, NESTED if method in active else 0, time, inner))
                active.add(method)
                inner = 0.0
            elif value <= 0.0:
                if not value:
                    frames = []
                elif frames is None:
                    named = value / NAME_UNIT - 1
                else:
                    frames.append(value / NAME_UNIT - 1)
            elif frames is not None:
                self.time, self._inner = time, inner
                time = value if time <= value <= limit else self._stray(value, time, latest)
                calls += self._checkpoint(frames, time)
                inner, frames = self._inner, None
            else:
                time = value if time <= value <= limit else self._stray(value, time, latest)
                if named is not None:
                    method, named = named, None
                    while stack and stack[-1][0] != method and stack[-1][0] in self._muted:
                        inner += stack.pop()[3]
                    if stack and stack[-1][0] != method:
                        continue
                if stack:
                    method, flags, start, outer = stack.pop()
                    calls.append((method, flags, start, time, inner))
                    inner = outer + (time - start)
                    if flags < NESTED:
                        active.discard(method)
        self.time, self._inner = time, inner
        if len(stack) > MAX_DEPTH:
            raise ValueError("the stack is too deep")
        return calls

    def close(self, time: float, depth: int = 0) -> list[Call]:
        """Ends the calls above `depth`, which are known to have lasted until `time` at least."""
        calls: list[Call] = []
        while len(self.stack) > depth:
            method, flags, start, outer = self.stack.pop()
            calls.append((method, flags | UNFINISHED, start, time, self._inner))
            self._inner = outer + (time - start)
            if flags < NESTED:
                self._active.discard(method)
        return calls

    def _stray(self, time: float, previous: float, latest: float) -> float:
        if not time <= latest or (time < previous - _ROUNDING and previous > self._since):
            raise ValueError("a time is out of order")
        return max(previous, min(time, self._until))

    def _checkpoint(self, frames: list[float], time: float) -> list[Call]:
        if self._muted:
            frames = [method for method in frames if method not in self._muted]
            self.stack[:] = [call for call in self.stack if call[0] not in self._muted]
        same = 0
        for call, method in zip(self.stack, frames, strict=False):
            if call[0] != method:
                break
            same += 1
        calls = self.close(self.time, same)
        for method in frames[same:]:
            self.stack.append((method, UNSTARTED | NESTED * (method in self._active), time, self._inner))
            self._active.add(method)
            self._inner = 0.0
        return calls
