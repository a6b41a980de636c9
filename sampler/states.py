"""Asking the kernel what a thread waits for."""

import os

from stackreel.sampler.linux.process import ENDED, Process
from stackreel.sampler.linux.syscalls import RUNNING, Wait, parse_wait
from stackreel.sampler.records import Activity, State
from stackreel.sampler.roster import Roster
from stackreel.sampler.thread import Thread

GIL_WAIT = Wait(State(Activity.GIL, "futex"))
STOPPED = Wait(State(Activity.STOPPED))
_MAX_CACHED = 1024


class States:
    def __init__(self, process: Process, roster: Roster) -> None:
        self._process = process
        self._roster = roster
        self._waits: dict[bytes, Wait] = {}
        self.stopped = False

    def line(self, thread: Thread) -> bytes:
        """Empty if the thread has ended."""
        try:
            if thread.syscall_fd >= 0:
                return os.pread(thread.syscall_fd, 192, 0)
            return self._process.read(thread.tid, "syscall")
        except ENDED:
            return b""

    def wait(self, thread: Thread, line: bytes) -> Wait | None:
        """None if the thread runs, or has ended."""
        if known := self._waits.get(line):
            return known
        if line == RUNNING or not line:
            if self.stopped and line:
                self._set_stopped(False)
            return None
        wait = parse_wait(line)
        if self.stopped or (not wait.state.call and self._process.is_stopped(thread.tid)):
            return STOPPED
        for interpreter in self._roster.interpreters:
            if 0 <= wait.futex - interpreter.gil < interpreter.layout.gil_size:
                wait = GIL_WAIT
        if len(self._waits) >= _MAX_CACHED:
            self._waits.clear()
        if wait.state.call:
            self._waits[line] = wait
        return wait

    def has_changed(self, thread: Thread, tick: int) -> bool:
        """Reads the state of a thread that has not run. It may have been woken, which shows in no counter."""
        line, thread.state_tick = self.line(thread), tick
        if line == thread.syscall:
            return False
        if (
            not thread.syscall
            and thread.wait
            and (wait := self.wait(thread, line))
            and wait.state == thread.wait.state
        ):
            thread.syscall = line
            return False
        thread.wait = None
        return True

    def check_stopped(self) -> None:
        """A thread that is stopped inside a system call still shows that call."""
        if (stopped := self._process.is_stopped(self._process.memory.pid)) != self.stopped:
            self._set_stopped(stopped)

    def _set_stopped(self, stopped: bool) -> None:
        self.stopped = stopped
        self._waits.clear()
        self._roster.fresh += self._roster.by_state.values()
