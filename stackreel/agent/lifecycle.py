"""The agent's thread, and keeping it out of the way of signals, forks and the program's exit."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys
from time import monotonic

from . import wire
from .control import Control
from .tool import Event, RefusedError, Tool
from .unpatched import allocate_lock, close, get_ident, monitoring, sleep, start_new_thread, thread_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _thread import LockType
    from types import CodeType

PATIENCE = 2.0  # seconds that a fork or the exit waits for the thread, which may be running a finalizer


def install() -> None:
    # A thread in a subinterpreter would keep it from being closed.
    if getattr(thread_module, "_is_main_interpreter", lambda: True)():
        package = sys.modules[__name__.rpartition(".")[0]]
        # `stackreel attach` cannot set variables in a running process, so it names the socket this way.
        socket = vars(package).get("SOCKET") or os.environ.get("STACKREEL_SOCKET", "")
        Agent(socket and os.path.abspath(socket), watch_locks=bool(os.environ.get("STACKREEL_LOCKS")))


class Agent:
    def __init__(self, socket: str, watch_locks: bool) -> None:
        self._settings = socket, watch_locks
        self._control = Control(*self._settings)
        self._tid = self._ident = 0
        self._stop = allocate_lock()  # held for as long as the thread is to run
        self._paused = self._exited = self._ends_with_workers = False
        self._start()
        os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._begin_anew)
        atexit.register(self._exit)

    def _start(self) -> None:
        """With `_thread`, so that `threading` neither lists the thread nor waits for it."""
        self._stop, started = allocate_lock(), allocate_lock()
        self._stop.acquire()
        started.acquire()
        # The thread inherits the mask, so every signal goes to one of the program's own threads.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            start_new_thread(self._run_agent_thread, (self._control, self._stop, started))
        except RuntimeError:
            return  # at the limit of threads, or exiting
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        started.acquire(timeout=PATIENCE)

    def _run_agent_thread(self, control: Control, stop: LockType, started: LockType) -> None:
        try:
            self._tid, self._ident = thread_module.get_native_id(), get_ident()
            _name_this_thread()
        finally:
            started.release()
        while stop.locked():
            control.step(stop)

    def _end_thread(self) -> bool:
        """True once the kernel no longer counts it."""
        if self._tid and self._ident == get_ident():
            return False
        if self._stop.locked():
            self._stop.release()
        if link := self._control.link:
            link.ring()
        deadline = monotonic() + PATIENCE
        while self._tid and monotonic() < deadline:
            try:
                os.sched_getscheduler(self._tid)
            except OSError:
                self._tid = 0
            else:
                sleep(20e-6)
        return not self._tid

    def _pause(self) -> None:
        """`os.fork` warns if the process has other threads, and the agent's must not be the reason."""
        if self._tid and thread_module._count() <= 1 and self._ident != get_ident():
            self._end_thread()
            self._paused = True

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._start_after_fork()

    def _begin_anew(self) -> None:
        self._tid, self._paused = 0, False
        self._control.abandon()
        if not self._exited:
            self._control = Control(*self._settings)
            self._start_after_fork()
            if (util := sys.modules.get("multiprocessing.util")) and not self._ends_with_workers:
                self._ends_with_workers = True
                util.register_after_fork(
                    self, lambda _: util.Finalize(None, self._end_worker, exitpriority=-999)
                )

    def _end_worker(self) -> None:
        """A forked worker of `multiprocessing` leaves by `os._exit`, once its last thread has ended."""
        threading = sys.modules["threading"]
        if all(thread.daemon or thread.ident == get_ident() for thread in threading.enumerate()):
            self._exit()

    def _start_after_fork(self) -> None:
        """Waits for the next instruction of the code that forked.

        Some versions count the threads only after the hooks have run. And a child of `subprocess` never
        gets there, so its `preexec_fn` has the single thread that it expects.
        """

        def go_on(code: CodeType, *details: object) -> None:
            if monitoring.get_local_events(tool.id, code):
                monitoring.set_local_events(tool.id, code, 0)
                tool.release()
                self._start()

        # Sharing instruction events would cost the other tool its own: see LockWatcher.mend.
        taken = any(monitoring.get_tool(n) and monitoring.get_events(n) & Event.INSTRUCTION for n in range(6))
        events = (Event.LINE, Event.PY_RETURN) if taken else (Event.INSTRUCTION,)
        try:
            forking = sys._getframe(2).f_code
            tool = Tool(dict.fromkeys(events, go_on))
        except (ValueError, RefusedError):
            self._start()  # a fork from C, or no tool id to spare
        else:
            monitoring.set_local_events(tool.id, forking, tool.events)

    def _exit(self) -> None:
        self._exited = True
        if self._end_thread():
            self._control.finish()


def _name_this_thread() -> None:
    """The sampler hides a thread of this name."""
    try:
        comm = os.open("/proc/thread-self/comm", os.O_WRONLY)
    except OSError:
        return
    os.write(comm, wire.THREAD_NAME.encode())
    close(comm)
