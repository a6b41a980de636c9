"""Finds the operations on `threading`'s locks among sys.monitoring's events, without wrapping any lock.

Every call site and instruction raises one event, and is disabled unless it may deal with a lock.
"""

from __future__ import annotations

import itertools
import sys

from . import valuestack, wire
from .buffers import Buffer, Buffers
from .bytecode import Sites, subject
from .ledger import Account, Ledger, Request
from .lock_kinds import (
    GO_BETWEENS,
    METHODS,
    RELEASES,
    SIGNAL_WAITS,
    TAKES,
    Lock,
    RLock,
    depth_of,
    is_signal,
    managing_lock,
    method_and_object,
)
from .session import MethodTable
from .tool import DISABLE, Event, Tool
from .unpatched import monitoring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any

    from .session import Session

OPEN_ROWS_EVERY = 1.0  # seconds


class LockWatcher:
    """One serves all sessions. With none, as under `stackreel run --locks`, it only tracks holders."""

    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.permanent = False
        self._table = MethodTable()
        self._buffers = Buffers(self._keep, self._lose)
        self._ledger = Ledger(self._buffers)
        # Events near the recursion limit, where a callback can call nothing. An error would skip a release.
        self._unseen = 0
        self._open_rows_sent: dict[Session, float] = {}
        self.tool = Tool(
            {
                Event.CALL: self._on_call,
                Event.INSTRUCTION: self._on_instruction,
                Event.RAISE: self._on_raise,
            }
        )
        self.tool.switch_on()
        self._shared = False
        self.mend()

    def join(self, session: Session) -> None:
        self.mend()
        self._count_unseen()
        self._buffers.sweep()
        self.sessions.append(session)
        self._buffers.link = session.link

    def flush(self, session: Session, now: float, urgent: bool, dump: bool) -> bool:
        self.mend()
        self._count_unseen()
        self._ledger.forget_dead_locks()
        rows: dict[Buffer, list[float]] = {}
        if urgent or now - self._open_rows_sent.get(session, 0.0) >= OPEN_ROWS_EVERY:
            self._open_rows_sent[session] = now
            for buffer, row in self._ledger.open_rows(now if urgent else now - 0.1, now):
                rows.setdefault(buffer, []).extend(row)
        for buffer, values in rows.items():
            session.send_rows(wire.LOCKS, self._table, buffer, values)
        self._buffers.sweep()
        return True

    def finish(self, session: Session, now: float) -> None:
        self.flush(session, now, urgent=True, dump=True)

    def leave(self, session: Session) -> None:
        self.sessions.remove(session)
        self._open_rows_sent.pop(session, None)
        if not self.sessions:
            self._buffers.link = None
            if not self.permanent:
                self.close()

    def close(self) -> None:
        self.tool.release()
        self._buffers.close()
        self._ledger.close()

    def mend(self) -> None:
        """Call it when another tool may have started.

        CPython drops a tool's instruction events from code in which two tools come to share any event.
        """
        events = [monitoring.get_events(tool) if monitoring.get_tool(tool) else 0 for tool in range(6)]
        shared = any(one & other for one, other in itertools.combinations(events, 2))
        if shared and not self._shared:
            self.tool.switch_off()
            self.tool.forget_disabled()
            for buffer in self._buffers.all.copy():
                buffer.requests = []  # their answers may have been missed
            self.tool.switch_on()
        self._shared = shared

    def _on_call(self, code: CodeType, offset: int, function: Any, first_argument: object) -> object:
        try:
            sites = self._sites(code)
            name, lock = method_and_object(function, first_argument)
            if name not in METHODS:
                return None if sites.is_lock_call.setdefault(offset, False) else DISABLE
            # A site that calls some `__exit__` today may call a lock's tomorrow.
            sites.is_lock_call[offset] = True
            if not issubclass(type(lock), (Lock, RLock)):
                return None
            frame = sys._getframe(1)
            if name not in TAKES:
                self._release(frame, lock, entirely=name == "_release_save")
            elif (request := self._ask(frame, offset, lock)) and name.startswith("acquire"):
                if offset not in sites.results:
                    sites.results[offset] = valuestack.slot_of_call(frame, function)
                request.result = sites.results[offset]
            return None
        except RecursionError:
            self._unseen += 1
            return None

    def _on_instruction(self, code: CodeType, offset: int) -> object:
        try:
            sites = self._sites(code)
            previous = sites.after.get(offset)
            # A call that was under way when the watch began has not shown yet what it calls.
            wanted = previous is not None and sites.is_lock_call.get(previous, True)
            if wanted and (request := self._take_request(code, previous)):
                buffer = self._buffer()
                refused = request.result and valuestack.address_in(sys._getframe(1), request.result) == id(
                    False
                )
                self._ledger.answer(buffer, request, not refused, depth_of(request.account.lock()) or 1)
            if offset in sites.enters:
                if lock := managing_lock(frame := sys._getframe(1), sites.enters[offset]):
                    self._ask(frame, offset, lock)
                return None
            if offset in sites.exits:
                if lock := managing_lock(frame := sys._getframe(1), sites.exits[offset], leaving=True):
                    self._release(frame, lock, entirely=False)
                return None
            return None if wanted else DISABLE
        except RecursionError:
            self._unseen += 1
            return None

    def _on_raise(self, code: CodeType, offset: int, error: BaseException) -> None:
        """A signal handler can raise while a thread waits for a lock, or inside the callbacks above."""
        try:
            if (request := self._take_request(code, None)) and request.busy:
                self._ledger.answer(self._buffer(), request, acquired=False, depth=0)
            inner = error.__traceback__ and error.__traceback__.tb_next
            if inner and inner.tb_frame.f_globals is globals():
                self._finish_release(sys._getframe(1), inner.tb_frame)
        except RecursionError:
            pass

    def _finish_release(self, frame: FrameType, callback: FrameType) -> None:
        """Python runs no signal handler on the way to a release. In our callback one ran, and raised."""
        arguments, lock = callback.f_locals, None
        if callback.f_code.co_name == "_on_call":
            name, lock = method_and_object(arguments["function"], arguments["first_argument"])
            lock = lock if name in RELEASES and issubclass(type(lock), (Lock, RLock)) else None
        elif slot := self._sites(frame.f_code).exits.get(arguments["offset"]):
            lock = managing_lock(frame, slot, leaving=True)
        if lock and depth_of(lock):
            if self._ledger.account(lock).holds:
                self._release(frame, lock, entirely=False)
            (RLock if issubclass(type(lock), RLock) else Lock).release(lock)

    def _take_request(self, code: CodeType, offset: int | None) -> Request | None:
        buffer: Buffer | None = getattr(self._buffers.local, "buffer", None)
        requests: list[Request] = buffer.requests if buffer else []
        if requests and requests[-1].code is code and offset in (requests[-1].offset, None):
            return requests.pop()
        return None

    def _ask(self, frame: FrameType, offset: int, lock: Any) -> Request | None:
        code, kind = frame.f_code, wire.WAIT
        locked = issubclass(type(lock), Lock) and Lock.locked(lock)
        if is_signal(code, lock):
            if not (locked and code.co_qualname in SIGNAL_WAITS):
                return None
            kind = wire.SIGNAL
        buffer = self._buffer()
        if buffer.hidden or frame.f_globals.get("__package__") == __package__:
            return None
        account = self._ledger.account(lock)
        request = Request(kind, account, code, offset, self._place(frame, account))
        if issubclass(type(lock), RLock) and not depth_of(lock):
            # Only its repr tells of a hold from before the watch began.
            locked = bool(account.holds) or (not account.released_at and "<locked" in RLock.__repr__(lock))
        if locked:
            request.busy, request.owner = True, account.holder()
        buffer.requests.append(request)
        return request

    def _release(self, frame: FrameType, lock: Any, entirely: bool) -> None:
        if not is_signal(frame.f_code, lock) and (depth := depth_of(lock)):
            buffer = self._buffer()
            if not buffer.hidden and frame.f_globals.get("__package__") != __package__:
                account = self._ledger.account(lock)
                self._ledger.release(
                    buffer, account, self._place(frame, account), 0 if entirely else depth - 1
                )

    def _buffer(self) -> Buffer:
        if buffer := getattr(self._buffers.local, "buffer", None):
            return buffer  # type: ignore[no-any-return]
        if not self.sessions and len(self._buffers.all) % 64 == 63:
            # Nothing else forgets the threads and locks that have ended.
            self._ledger.forget_dead_locks()
            self._buffers.sweep()
        return self._buffers.create()

    def _sites(self, code: CodeType) -> Sites:
        sites: Sites | None = self.tool.notes.get(id(code))
        if sites is None:
            self.tool.note(code, sites := Sites(code))
        return sites

    def _place(self, frame: FrameType, account: Account) -> int:
        """The number of the caller's line, with the name that the lock had where it was first seen."""
        caller: FrameType | None = frame
        while caller and caller.f_code.co_filename.startswith(GO_BETWEENS):
            caller = caller.f_back
        caller = caller or frame
        if not account.name and frame.f_code.co_filename.startswith("<frozen importlib"):
            account.name = "import"
        elif not account.name:
            # A library's own global is named best by the library, and its objects' locks by their user.
            direct = self._subject(frame, account)
            account.name = direct if direct in frame.f_globals else self._subject(caller, account)
        frame, code, offset = caller, caller.f_code, caller.f_lasti
        sites = self._sites(code)
        key = offset, account.name
        if key not in sites.places:
            line = frame.f_lineno or code.co_firstlineno
            sites.places[key] = self._table.number(code.co_qualname, code.co_filename, line, account.name)
        return sites.places[key]

    def _subject(self, frame: FrameType, account: Account) -> str:
        code, offset, subjects = frame.f_code, frame.f_lasti, self._sites(frame.f_code).subjects
        if offset not in subjects:
            subjects[offset] = subject(code, offset)
        if subjects[offset] in code.co_varnames:  # an argument's name says little
            lock = account.lock()
            for name, value in frame.f_globals.copy().items():
                if value is lock:
                    return str(name)
        return subjects[offset]

    def _keep(self, buffer: Buffer) -> None:
        count = len(buffer.events)
        values = buffer.events[:count]
        del buffer.events[:count]
        for session in self.sessions:
            try:
                session.send_rows(wire.LOCKS, self._table, buffer, values)
            except BaseException:  # from a signal handler, most likely
                session.dropped += count // wire.LOCK_FIELDS
                raise

    def _count_unseen(self) -> None:
        unseen, self._unseen = self._unseen, 0
        for session in self.sessions:
            session.dropped += unseen

    def _lose(self, buffer: Buffer) -> None:
        for session in self.sessions:
            session.dropped += len(buffer.events) // wire.LOCK_FIELDS
        buffer.events.clear()
