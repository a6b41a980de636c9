"""Finds the daemon, does what it asks, and ends each session at its deadline."""

from __future__ import annotations

from time import monotonic

from . import wire
from .calls import CallTracer
from .link import Link, socket_paths
from .session import Session
from .tool import RefusedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _thread import LockType
    from collections.abc import Callable

    from .locks import LockWatcher

TICK_SECONDS = 0.25  # between flushes while a trace runs
FIRST_TICK = 0.004  # they double from this: `long` learns early, and a brief process loses little
EXIT_PATIENCE = 0.5  # seconds without the daemon reading, after which an exiting program goes on


class Control:
    """Runs in the agent's thread, or in another while that one is stopped."""

    def __init__(self, socket: str, watch_locks: bool) -> None:
        self.link: Link | None = None
        self._socket = socket
        self._sessions: dict[int, tuple[Session, CallTracer | LockWatcher]] = {}
        self._watcher: LockWatcher | None = None
        self._next_tick, self._tick = 0.0, TICK_SECONDS
        if watch_locks:
            try:
                self._lock_watcher().permanent = True
            except RefusedError:
                self._watcher = None  # a trace of locks will say why
        # Now rather than in the thread: a program that detaches closes and reopens descriptors next.
        self._guarded(self._connect)

    def step(self, stop: LockType) -> None:
        """Sleeps until there is something to do, and does it. The release of `stop` ends the sleep."""
        if self.link and self.link.connected:
            self._guarded(self._serve)
        elif stop.acquire(timeout=wire.RETRY_SECONDS):
            stop.release()
        else:
            self._guarded(self._connect)

    def finish(self) -> None:
        """The program is exiting."""
        self._guarded(self._say_goodbye)
        self.abandon()

    def abandon(self) -> None:
        """Leaves no trace of the agent, and sends nothing."""
        self._disconnect()
        if self._watcher:
            self._watcher.close()
            self._watcher = None

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception:
            # Whatever it is, from a daemon that died to an audit hook that forbids sockets, the program
            # must not hear of it. The daemon sees the connection close, and says so.
            self._disconnect()

    def _connect(self) -> None:
        self.link = self.link or Link()
        self.link.connect(socket_paths(self._socket))

    def _disconnect(self) -> None:
        for session, _ in list(self._sessions.values()):
            self._leave(session)
        if self.link:
            self.link.close()
            self.link = None

    def _serve(self) -> None:
        assert self.link
        due = [session.deadline for session, _ in self._sessions.values()]
        self.link.wait(min(self._next_tick, *due) - monotonic() if due else None)
        with self.link.lock:
            while message := self.link.receive():
                self._obey(self.link, message)
            now = monotonic()
            for session, _ in list(self._sessions.values()):
                if now >= session.deadline:
                    self._end(session)
                elif now >= self._next_tick:
                    self._flush(session)
            if now >= self._next_tick:
                self._next_tick, self._tick = now + self._tick, min(2 * self._tick, TICK_SECONDS)
            self.link.pump()

    def _obey(self, link: Link, message: wire.Message) -> None:
        if message.kind == wire.START:
            self._start(Session(link, message))
        elif message.session in self._sessions:
            session, _ = self._sessions[message.session]
            if message.kind == wire.STOP:
                self._end(session)
            else:
                self._flush(session, ticket=message.first, dump=message.kind == wire.DUMP)

    def _start(self, session: Session) -> None:
        tracer: CallTracer | LockWatcher
        try:
            if session.mode == wire.LOCKING:
                tracer = self._lock_watcher()
                tracer.join(session)
                session.started = monotonic()
            else:
                tracer = CallTracer(session)
                if self._watcher:
                    self._watcher.mend()
        except RefusedError as error:
            session.tell(wire.ENDED, text=str(error), values=[monotonic()])
            return
        self._sessions[session.id] = session, tracer
        self._next_tick, self._tick = 0.0, FIRST_TICK
        session.tell(wire.STARTED, values=[session.started])

    def _lock_watcher(self) -> LockWatcher:
        if self._watcher is None:
            try:
                from .locks import LockWatcher  # with ctypes and dis, which a dormant agent can do without
            except (ImportError, OSError) as error:
                raise RefusedError(f"tracing locks needs a module that cannot be imported: {error}") from None
            self._watcher = LockWatcher()
        return self._watcher

    def _flush(self, session: Session, ticket: int = 0, dump: bool = False) -> None:
        now = monotonic()
        complete = self._sessions[session.id][1].flush(session, now, urgent=bool(ticket), dump=dump)
        if ticket or (complete and session.link.has_room()):
            session.tell(wire.PROGRESS, session.dropped, ticket, values=[now] if complete else [])

    def _end(self, session: Session) -> None:
        now = monotonic()
        self._sessions[session.id][1].finish(session, now)
        self._leave(session)
        session.tell(wire.ENDED, session.dropped, values=[now])

    def _leave(self, session: Session) -> None:
        self._sessions.pop(session.id)[1].leave(session)
        if self._watcher and not (self._watcher.sessions or self._watcher.permanent):
            self._watcher = None

    def _say_goodbye(self) -> None:
        if self.link and self.link.connected:
            with self.link.lock:
                for session, _ in list(self._sessions.values()):
                    self._end(session)
                self.link.finish(EXIT_PATIENCE)
