"""Turns sys.monitoring's events into the call events of replay.py."""

from __future__ import annotations

import sys
from functools import partial
from time import monotonic

from . import wire
from .buffers import CAPACITY, Buffer, Buffers, kernel_ids, thread_name
from .callbacks import copy_functions, retire_functions
from .filters import Filter
from .keepers import AllCalls, LongCalls, RingCalls
from .replay import CHECKPOINT, NAME_UNIT, count_entries
from .session import MethodTable
from .tool import Event, Tool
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
_EXITS = Event.PY_RETURN | Event.PY_YIELD


class CallTracer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._table = MethodTable()
        self._filter = Filter(session.filters)
        self._muted = {0.0}  # marks; 0 is that of code that is not traced
        self._scale = -NAME_UNIT / session.span
        self._unseen = 0  # calls, as far as the session has counted them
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
        self._hot_code = hot_code = copy_functions(
            origin=session.origin,
            scale=self._scale,
            by_name=self._by_name,
            find=self._find,
            silent=self._muted,
            own_buffer=self._own_buffer,
            relieve=self._relieve,
            has_gil=self._has_gil,
        )
        # A new thread may get the ident of one that ended. The dead reference then takes the place of
        # `mine`, and returns None. Python code would be an event in a thread half torn down.
        self._buffers.on_thread_end = partial(hot_code.__setitem__, "mine")
        leave = hot_code["leave_by_name" if session.mode == wire.LONG else "leave"]
        self._tool = Tool(
            dict.fromkeys((Event.PY_START, Event.PY_RESUME), hot_code["enter"])
            | dict.fromkeys((Event.PY_RETURN, Event.PY_YIELD), leave)
            | {Event.PY_THROW: hot_code["throw"], Event.PY_UNWIND: hot_code["unwind"]}
        )
        hot_code["marks"] = self._tool.notes
        # With a filter only the chosen code reports its exits, which then need no look-up.
        self._local_events = _EXITS if session.filters and session.mode != wire.LONG else 0
        self._tool.events &= ~self._local_events
        self._tool.switch_on()
        session.started = monotonic()
        self._idle_stacks = self._read_stacks() if self._has_gil else {}

    def flush(self, session: Session, now: float, urgent: bool, dump: bool) -> bool:
        unseen = self._hot_code["unseen"]
        session.dropped, self._unseen = session.dropped + unseen - self._unseen, unseen
        idle, self._idle_stacks = self._idle_stacks, {}
        for tid in idle and idle.keys() - {buffer.tid for buffer in self._buffers.all.copy()}:
            self._keeper.keep(idle[tid], idle[tid].events)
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
        retire_functions(self._hot_code)

    def _find(self, code: CodeType, frame: FrameType | None = None) -> float:
        """The mark of the code that a callback was called for, or 0 if it is not traced."""
        mark: float | None = self._tool.notes.get(id(code))
        if mark is None:
            module = (frame or sys._getframe(2)).f_globals.get("__name__")
            module = module if type(module) is str else ""
            mark = 0.0
            if not module.startswith(f"{__package__}.") and self._filter.wants(
                module, code.co_filename, code.co_qualname
            ):
                named = code.co_qualname, code.co_filename, code.co_firstlineno, module
                mark = self._mark(self._table.number(*named))
            self._tool.note(code, mark, self._local_events if mark else 0)
            if mark and mark != self._mark(0) and mark not in self._muted:
                self._by_name.setdefault(code.co_qualname, (code, mark))
        return 0.0 if mark in self._muted else mark

    def _mark(self, method: float) -> float:
        return self._session.origin - (method + 1) * self._session.span

    def _mute(self, methods: set[float]) -> None:
        self._muted.update(map(self._mark, methods))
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
            if buffer.mine() and buffer.stumbles == self._hot_code["stumbles"]:
                return buffer
            time = monotonic()
            buffer.name = thread_name(get_ident(), buffer.tid) or buffer.name
        frame = sys._getframe(3)
        events = [] if buffer.hidden else self._checkpoint(frame, entering, time)
        buffer.stumbles = self._hot_code["stumbles"]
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

    def _relieve(self) -> None:
        if buffer := getattr(self._buffers.local, "buffer", None):  # else the thread is being torn down
            self._buffers.overflow(buffer)

    def _checkpoint(self, top: FrameType, entering: bool, time: float) -> list[float]:
        marks: list[float] = []
        frame = top.f_back if entering else top
        while frame and len(marks) < MAX_CHECKPOINT_FRAMES:
            code = frame.f_code
            # `throw` links generators that delegate into the stack before it has resumed them.
            parked = code.co_flags & _GENERATOR_FLAGS and code.co_code[frame.f_lasti] == PARKED
            if (frame is top or not parked) and (mark := self._find(code, frame)):
                marks.append((mark - self._session.origin) * self._scale)
            frame = frame.f_back
        return [CHECKPOINT, *reversed(marks), time]

    def _read_stacks(self) -> dict[int, Buffer]:
        """Checkpoints for threads that may have no event for long. Only the GIL makes this walk safe."""
        tids, stacks = kernel_ids(), {}
        for ident, frame in sys._current_frames().items():
            events = self._checkpoint(frame, False, self._session.started) if ident != get_ident() else []
            if (tid := tids.get(ident)) and len(events) > 2:
                stacks[tid] = Buffer(tid, thread_name(ident, tid))
                stacks[tid].events = events
        return stacks

    def _keep(self, buffer: Buffer) -> None:
        events = buffer.events
        while taken := tuple(events):
            count = min(len(taken), wire.MAX_VALUES - 2)
            while count and -1 < taken[count - 1] <= 0:  # the middle of an event
                count -= 1
            if not count:
                break
            buffer.sequence += 1
            taken = taken[:count]
            del events[:count]
            buffer.mine = self._hot_code["mine"] = bool
            try:
                self._keeper.keep(buffer, taken)
            except BaseException:  # from a signal handler, most likely
                self._session.dropped += count_entries(wire.pack_values(taken))
                raise
            if count < CAPACITY:
                break

    def _lose(self, buffer: Buffer) -> None:
        lost = buffer.events[:]
        buffer.events.clear()
        buffer.sequence += 1
        buffer.mine = self._hot_code["mine"] = bool
        self._session.dropped += count_entries(wire.pack_values(lost))
