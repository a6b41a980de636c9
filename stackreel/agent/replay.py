"""A thread's call events, and how they are paired into calls. The daemon's queries share this file.

Events are doubles in a row, since appending a float is the cheapest thing that a callback can do. A
positive one is a time and ends an event. A negative one is a base plus a method's number, negated.

    ENTRY+m, time            method m begins or resumes
    time                     the innermost call returns or yields
    EXIT+m, time             the same, but only if that call is one of m
    0, FRAME+m, ..., time    a checkpoint: these are on the stack, outermost first
"""

from __future__ import annotations

from .wire import NESTED, UNFINISHED, UNSTARTED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

    # method, flags, start, end, seconds spent in the calls that it made
    Call = tuple[float, int, float, float, float]

# Each base gives its doubles a top byte of their own, so they can be counted without unpacking.
ENTRY = 2.0
EXIT = 2.0**17
FRAME = 2.0**33
CHECKPOINT = 0.0
_ENTRY_TOP_BYTE = 0xC0

MAX_DEPTH = 200_000


def count_entries(packed: bytes) -> int:
    return packed[7::8].count(_ENTRY_TOP_BYTE)


class Replay:
    """The open calls of one thread. Methods in `muted` may have lost their exits, and are passed over."""

    def __init__(self, muted: Container[float] = ()) -> None:
        # Method, flags, start, and the caller's `inner` when the call began.
        self.stack: list[tuple[float, int, float, float]] = []
        self.time = 0.0  # of the last event
        self._inner = 0.0
        self._active: set[float] = set()
        self._muted = muted

    def feed(self, events: Iterable[float]) -> list[Call]:
        """Returns the calls that ended, innermost first. Raises ValueError for impossible events."""
        calls: list[Call] = []
        stack, active, time, inner = self.stack, self._active, self.time, self._inner
        mark = 0.0
        frames: list[float] | None = None
        for value in events:
            if value < 0.0:
                mark = -value
                if frames is not None:
                    frames.append(mark - FRAME)
            elif not value:
                frames = []
            elif not value >= time:
                raise ValueError("time runs backwards")
            elif frames is not None:
                self.time, self._inner = time, inner
                calls += self._checkpoint(frames, value)
                time, inner, mark, frames = value, self._inner, 0.0, None
            elif mark and mark < EXIT:
                method = mark - ENTRY
                stack.append((method, NESTED if method in active else 0, value, inner))
                active.add(method)
                time, inner, mark = value, 0.0, 0.0
            else:
                time = value
                if mark:
                    method, mark = mark - EXIT, 0.0
                    while stack and stack[-1][0] != method and stack[-1][0] in self._muted:
                        inner += stack.pop()[3]
                    if stack and stack[-1][0] != method:
                        continue
                if stack:
                    method, flags, start, outer = stack.pop()
                    calls.append((method, flags, start, value, inner))
                    inner = outer + (value - start)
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
