"""Turns sys.monitoring's events into the call events of replay.py."""

from __future__ import annotations

import sys
from time import monotonic

from . import wire
from .buffers import CAPACITY, Buffer, Buffers, kernel_ids, thread_name
from .filters import Filter
from .keepers import AllCalls, LongCalls, RingCalls
from .replay import CHECKPOINT, ENTRY, EXIT, FRAME, count_entries
from .session import MethodTable
from .tool import DISABLE, Event, Tool
from .unpatched import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    from .session import Session

MAX_CHECKPOINT_FRAMES = 4096
_GENERATOR_FLAGS = 0x20 | 0x80 | 0x200


def _opcode_of_a_parked_frame() -> int:
    generator: Any = (item for item in "a")
    next(generator)
    return int(generator.gi_code.co_code[generator.gi_frame.f_lasti])


PARKED = _opcode_of_a_parked_frame()


class CallTracer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._table = MethodTable()
        self._filter = Filter(session.filters)
        self._muted: set[float] = set()
        # A name's hash is cached and an id would have to be allocated, so this is 20 ns faster than the
        # tool's notes. It holds one code object of each name, with its entry event.
        self._by_name: dict[str, tuple[CodeType, float]] = {}
        self._buffers = Buffers(self._keep, self._lose)
        self._buffers.link = session.link
        self._has_gil: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
        self._greenlet: Callable[[], object] | None = getattr(sys.modules.get("greenlet"), "getcurrent", None)
        self._keeper = (
            LongCalls(session, self._table, self._mute)
            if session.mode == wire.LONG
            else {wire.ALL: AllCalls, wire.RING: RingCalls}[session.mode](session, self._table)
        )
        self._tool = Tool(self._callbacks(selective=bool(session.filters) or session.mode == wire.LONG))
        self._tool.switch_on()
        session.started = monotonic()
        self._visited_idle_threads = False

    def flush(self, session: Session, now: float, urgent: bool, dump: bool) -> bool:
        if not self._visited_idle_threads:
            self._visited_idle_threads = True
            self._checkpoint_idle_threads()
        for buffer in self._buffers.sweep():
            self._keeper.retire(buffer)
        return self._keeper.report(now, urgent, dump)

    def finish(self, session: Session, now: float) -> None:
        self._tool.switch_off()
        self.flush(session, now, urgent=True, dump=True)

    def leave(self, session: Session) -> None:
        self._tool.release()
        self._buffers.close()
        self._by_name.clear()
        del self._keeper

    def _callbacks(self, selective: bool) -> dict[int, Callable[..., object] | None]:
        """These run for every call, so they are dense, and repeat themselves to save a call of their own."""
        by_name, clock, overflow = self._by_name, monotonic, self._buffers.overflow
        find, own_buffer, has_gil = self._find, self._own_buffer, self._has_gil
        # The buffer of the thread that had the last event. Asking whether it is ours takes half the
        # time of a thread-local. Without a GIL, threads would only fight over it.
        hot = Buffer(0, "")

        def claim(entering: bool) -> Buffer:
            nonlocal hot
            buffer = own_buffer(entering)
            if has_gil:
                hot = buffer
            return buffer

        def enter(code: CodeType, offset: int) -> object:
            try:
                known, mark = by_name[code.co_qualname]
            except KeyError:
                known = None
            if known is not code and not (mark := find(code)):
                return DISABLE
            buffer = hot
            if not buffer.mine():
                buffer = claim(True)
            now = clock()
            events = buffer.events
            events.append(mark)
            events.append(now)
            return None

        def leave_any(code: CodeType, offset: int, value: object) -> None:
            buffer = hot
            if not buffer.mine():
                buffer = claim(False)
            events = buffer.events
            events.append(clock())
            if len(events) > CAPACITY:
                overflow(buffer)

        def leave_wanted(code: CodeType, offset: int, value: object) -> object:
            try:
                known, mark = by_name[code.co_qualname]
            except KeyError:
                known = None
            if known is not code and not (mark := find(code)):
                return DISABLE
            buffer = hot
            if not buffer.mine():
                buffer = claim(False)
            now = clock()
            events = buffer.events
            events.append(mark + (ENTRY - EXIT))
            events.append(now)
            if len(events) > CAPACITY:
                overflow(buffer)
            return None

        # These two cannot be disabled. An unwind names its method, because a signal handler may have
        # raised inside one of the callbacks above, before or after the event was noted.
        def throw(code: CodeType, offset: int, error: object) -> None:
            if mark := find(code):
                claim(True).events.extend((mark, clock()))

        def unwind(code: CodeType, offset: int, error: object) -> None:
            if mark := find(code):
                buffer = claim(False)
                buffer.events.extend((mark + (ENTRY - EXIT), clock()))
                if len(buffer.events) > CAPACITY:
                    overflow(buffer)

        leave = leave_wanted if selective else leave_any
        return {
            Event.PY_START: enter,
            Event.PY_RESUME: enter,
            Event.PY_THROW: throw,
            Event.PY_RETURN: leave,
            Event.PY_YIELD: leave,
            Event.PY_UNWIND: unwind,
        }

    def _find(self, code: CodeType, frame: FrameType | None = None) -> float:
        """The entry event of the code that a callback was called for, or 0 if it is not traced."""
        mark: float | None = self._tool.notes.get(id(code))
        if mark is None:
            module = (frame or sys._getframe(2)).f_globals.get("__name__")
            module = module if type(module) is str else ""
            mark = 0.0
            if self._filter.wants(module, code.co_filename, code.co_qualname):
                mark = -ENTRY - self._table.number(
                    code.co_qualname, code.co_filename, code.co_firstlineno, module
                )
            self._tool.note(code, mark)
            if mark < -ENTRY and mark not in self._muted:
                self._by_name.setdefault(code.co_qualname, (code, mark))
        return 0.0 if mark in self._muted else mark

    def _mute(self, methods: set[float]) -> None:
        self._muted.update(-ENTRY - method for method in methods)
        for name, (_, mark) in self._by_name.copy().items():
            if mark in self._muted:
                del self._by_name[name]

    def _own_buffer(self, entering: bool) -> Buffer:
        """The calling thread's buffer, after the checkpoint that it may be due for."""
        try:
            buffer: Buffer = self._buffers.local.buffer
        except AttributeError:
            # With no event so far, whatever is on the stack has been there since the start.
            buffer, time = self._buffers.create(), self._session.started
        else:
            if buffer.mine():
                return buffer
            time = monotonic()
            buffer.name = thread_name(get_ident(), buffer.tid) or buffer.name
        frame = sys._getframe(3)
        events = [] if buffer.hidden else self._checkpoint(frame, entering, time)
        if self._greenlet is None:
            buffer.mine = buffer.token._is_owned
        else:
            # A switch of greenlets swaps the whole stack with no event, so each has a checkpoint.
            current, greenlet = self._greenlet, id(self._greenlet())
            if buffer.greenlet != greenlet:
                buffer.greenlet, events = greenlet, [CHECKPOINT, time, *events]
            buffer.mine = lambda: id(current()) == greenlet
        buffer.events.extend(events)
        return buffer

    def _checkpoint(self, top: FrameType, entering: bool, time: float) -> list[float]:
        marks: list[float] = []
        frame = top.f_back if entering else top
        while frame and len(marks) < MAX_CHECKPOINT_FRAMES:
            code = frame.f_code
            # `throw` links generators that delegate into the stack before it has resumed them.
            parked = code.co_flags & _GENERATOR_FLAGS and code.co_code[frame.f_lasti] == PARKED
            if (frame is top or not parked) and (mark := self._find(code, frame)):
                marks.append(mark + (ENTRY - FRAME))
            frame = frame.f_back
        return [CHECKPOINT, *reversed(marks), time]

    def _checkpoint_idle_threads(self) -> None:
        """For threads that have had no event yet. Without a GIL, only a thread itself may walk its frames."""
        if not self._has_gil:
            return
        tids = kernel_ids()
        frames = sys._current_frames()
        stacks = {
            ident: self._checkpoint(frames[ident], False, self._session.started)
            for ident in tids.keys() & frames.keys() - {get_ident()}
        }
        del frames
        active = {buffer.tid for buffer in self._buffers.all.copy()}
        for ident, events in stacks.items():
            if (tid := tids[ident]) and tid not in active and len(events) > 2:
                self._keeper.keep(Buffer(tid, thread_name(ident, tid)), events)

    def _keep(self, buffer: Buffer) -> None:
        events = buffer.events
        while count := min(len(events), wire.MAX_VALUES):
            # The thread may be in the middle of an event, and only a time ends one.
            while count and events[count - 1] <= 0:
                count -= 1
            if not count:
                break
            buffer.sequence += 1
            taken = events[:count]
            del events[:count]
            buffer.mine = bool
            try:
                self._keeper.keep(buffer, taken)
            except BaseException:  # from a signal handler, most likely
                self._session.dropped += count_entries(wire.pack_values(taken))
                raise
            if count < CAPACITY:
                break

    def _lose(self, buffer: Buffer) -> None:
        lost, buffer.events = buffer.events, []
        buffer.sequence += 1
        buffer.mine = bool
        self._session.dropped += count_entries(wire.pack_values(lost))
