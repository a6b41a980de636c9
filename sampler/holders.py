"""Proving which thread holds a lock. What cannot be proved is left unknown."""

import os
import time
from collections.abc import Generator, Iterable
from typing import NamedTuple

from stackreel.sampler.cpython import locks
from stackreel.sampler.cpython.bytecode import SHIM
from stackreel.sampler.cpython.live import LiveFrame, LiveFrames
from stackreel.sampler.linux.maps import read_images
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.linux.process import Process
from stackreel.sampler.linux.syscalls import RUNNING
from stackreel.sampler.records import Frame
from stackreel.sampler.roster import Roster
from stackreel.sampler.thread import SKIPPED, Thread

_THREADS_PER_STEP = 64
_MAPS_AGE = 5_000_000_000

Semaphore = tuple[str, int]  # the device and inode of its file


class Holder(NamedTuple):
    scene: "Scene"
    thread: Thread | None  # None if the lock's owner has ended
    took: tuple[Frame, ...] = ()


class Scene:
    """A close look at the threads of one process."""

    def __init__(self, process: Process, roster: Roster) -> None:
        self.process, self.roster = process, roster
        self.live = LiveFrames(roster.objects, roster.codes, self._epoch)
        self._held: dict[Thread, tuple[bytes, list[locks.Held]]] = {}  # as of that schedstat
        self._semaphores: dict[int, Semaphore] = {}
        self._maps_read = 0

    def _epoch(self) -> int:
        if not self.roster.codes.counted:
            return time.monotonic_ns()
        interpreter = self.roster.interpreters[0]
        layout, memory = interpreter.layout, interpreter.memory
        if layout.interp_code_generation >= 0:
            return memory.word(interpreter.address + layout.interp_code_generation)
        return memory.word(interpreter.address + layout.interp_next_func_version) & 0xFFFFFFFF

    def is_still(self, thread: Thread) -> bool:
        """Whether the thread has been off the CPU since its last sample, which then shows it as it is."""
        if not thread.wait or thread.state is SKIPPED or not thread.copier or thread in self.roster.fresh:
            return False
        if self.read(thread, thread.schedstat_fd, "schedstat") == thread.schedstat:
            return True
        self.roster.fresh.append(thread)  # ticks stop reading counters once the process's CPU is explained
        return False

    def is_asleep(self, thread: Thread) -> bool:
        """The same, and it has not even been woken."""
        line = self.read(thread, thread.syscall_fd, "syscall")
        return line != RUNNING and thread.syscall in (line, b"") and self.is_still(thread)

    def read(self, thread: Thread, fd: int, name: str) -> bytes:
        try:
            return os.pread(fd, 192, 0) if fd >= 0 else self.process.read(thread.tid, name)
        except (FileNotFoundError, ProcessLookupError):
            return b"gone"

    def sampled_frames(self, thread: Thread) -> list[LiveFrame]:
        """Innermost first. They stand for as long as the thread is still."""
        placed = reversed(thread.walker.placed) if thread.walker else ()
        return [LiveFrame(self.live, each[0], each[1]) for each in placed if not each[0].role & SHIM]

    def thread_of(self, ident: int) -> Thread | None:
        return next((thread for thread in self.roster.by_state.values() if thread.ident == ident), None)

    def held_by(self, thread: Thread, afresh: bool) -> list[locks.Held]:
        """Unless `afresh`, the answer may be as old as the last tick."""
        seen, held = self._held.get(thread, (None, []))
        if seen == thread.schedstat and (not afresh or self.is_still(thread)):
            return held
        if not afresh and not self._was_in_a_with_block(thread):
            self._remember(thread, [])
            return []
        if thread.wait:
            try:
                held = locks.held_locks(self.live, self.sampled_frames(thread))
            except Unreadable:
                pass
            else:
                if self.is_still(thread):
                    self._remember(thread, held)
                    return held
        # A running thread's chain of frames can be torn, so only what two readings agree on counts.
        first = self._held_while_running(thread)
        return first and [each for each in self._held_while_running(thread) if each in first]

    def _was_in_a_with_block(self, thread: Thread) -> bool:
        thread.settle()
        try:
            return any(
                self.live.with_blocks(each[0]) for each in (thread.walker.placed if thread.walker else ())
            )
        except Unreadable:
            return False

    def _remember(self, thread: Thread, held: list[locks.Held]) -> None:
        if thread.wait and thread.state is not SKIPPED:
            if len(self._held) > 2 * len(self.roster.threads):
                self._held.clear()
            self._held[thread] = (thread.schedstat, held)

    def _held_while_running(self, thread: Thread) -> list[locks.Held]:
        for _ in range(2):
            try:
                return (
                    locks.held_locks(self.live, self.live.stack(thread.copier.state)) if thread.copier else []
                )
            except Unreadable:
                continue
        return []

    def candidates(self) -> Generator[tuple[Thread, locks.Held] | None, None, None]:
        """Each lock that a thread seems to hold, with None wherever a tick may come between."""
        self.live.refresh()
        for count, thread in enumerate(list(self.roster.by_state.values()), 1):
            known = self._held.get(thread, (None,))[0] == thread.schedstat
            if not thread.hidden:
                yield from ((thread, held) for held in self.held_by(thread, afresh=False))
            if not known or count % _THREADS_PER_STEP == 0:
                yield None

    def semaphore(self, lock: int) -> Semaphore | None:
        """What a multiprocessing lock is to every process that has it."""
        if not (address := locks.semaphore_of(self.roster.objects, lock)):
            return None
        if time.monotonic_ns() - self._maps_read > _MAPS_AGE // (1 if address in self._semaphores else 10):
            self._maps_read = time.monotonic_ns()
            images = read_images(self.process.pid)
            self._semaphores = {
                each.mappings[0].start: (each.device, each.inode) for each in images if "/sem." in each.path
            }
        return self._semaphores.get(address)

    def holder(self, kind: str, lock: int, family: Iterable["Scene"]) -> Generator[None, None, Holder | None]:
        """`family` are the other processes that could share a multiprocessing lock."""
        if kind in ("RLock", "import"):
            return self._owner(kind, lock)
        semaphore = self.semaphore(lock) if kind == locks.SHARED_LOCK else None
        found: dict[Thread, tuple[Scene, int]] = {}
        for scene in (self, *(family if semaphore else ())):
            try:
                for candidate in scene.candidates():
                    if candidate is None:
                        yield
                    elif (scene is self and candidate[1].lock == lock) or (
                        semaphore and scene.semaphore(candidate[1].lock) == semaphore
                    ):
                        found[candidate[0]] = scene, candidate[1].lock
            except (Unreadable, OSError):
                if scene is self:
                    raise
        # The lock may have changed hands during the search, so each candidate is asked again.
        holders = [holder for thread, (scene, its) in found.items() if (holder := scene.confirm(thread, its))]
        return holders[0] if len(holders) == 1 else None

    def confirm(self, thread: Thread, lock: int) -> Holder | None:
        held = next((held for held in self.held_by(thread, afresh=True) if held.lock == lock), None)
        return held and Holder(self, thread, held.took)

    def _owner(self, kind: str, lock: int) -> Holder | None:
        objects = self.roster.objects
        if not (ident := locks.owner_of(objects, kind, lock)):
            return None
        if thread := self.thread_of(ident):
            holder = self.confirm(thread, lock) or Holder(self, thread)
        elif all(state.ident != ident for each in self.roster.interpreters for state in each.thread_states()):
            holder = Holder(self, None)
        else:
            return None
        return holder if locks.owner_of(objects, kind, lock) == ident else None
