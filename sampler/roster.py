"""A target's threads: which there are, which thread state each has, and what they are called."""

import contextlib
import itertools
import time
from collections.abc import Container, Iterable, Sequence

from stackreel.sampler.cpython.code import CodeCache
from stackreel.sampler.cpython.guests import states_in_use
from stackreel.sampler.cpython.interpreter import Interpreter, ThreadState, interpreter_addresses
from stackreel.sampler.cpython.names import ThreadNames
from stackreel.sampler.cpython.objects import Objects
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.cpython.walker import WAITING
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.linux.process import ENDED, Process
from stackreel.sampler.records import CUT, Frame
from stackreel.sampler.run_times import RunTimes
from stackreel.sampler.thread import LabelTask, Thread

HIDDEN_NAME = "stackreel-agent"
MAX_THREADS = 8192
_MAX_NEW_AT_ONCE = 64
_SPARE_STATES = 1024  # that are read although no thread can own them


class Roster:
    def __init__(self, process: Process, runtime: Runtime) -> None:
        self._process = process
        self._runtime = runtime
        self.objects = Objects(process.memory, runtime)
        self.codes = CodeCache(self.objects)
        self.interpreters: list[Interpreter] = []
        self.max_frames = 512
        self.gated = False  # one GIL guards every stack
        self.thorough = True  # threads run without it, so each that ran lately is read at every tick

        self.threads: dict[int, Thread] = {}
        self.by_state: dict[int, Thread] = {}
        self.fresh: list[Thread] = []  # to be looked at in the next tick, whether they ran or not
        self.departed: list[tuple[Thread, int]] = []  # with the tick at which each was missed
        self.renamed: set[Thread] = set()
        self.stale = True  # there may be threads that are not listed
        self.tick = 0
        self.label_task: LabelTask | None = None
        self.holds_on = False  # one thread has had the GIL since the look before last
        self.eager_until = 0  # until then, copies are decoded as soon as they are taken

        self._times = RunTimes(process, self.remove)
        self.read = self._times.read
        self._by_own_id: dict[int, Thread] = {}
        self._known_states: set[tuple[int, int]] = set()
        self._places = itertools.count()
        self._names: ThreadNames | None = None
        self._unnamed: list[int] = []
        self._enrolling = True
        self._last_stranger = 0
        self._switches = -1

    def changed(self, active: list[Thread]) -> list[Thread]:
        """The `active` threads, and the others that have been on a CPU since they were last read.

        One that has only just got a CPU may be missing; if it ran Python, `last_holder` finds it.
        """
        found: list[Thread] = []
        if len(self.threads) == 1:
            found = self.read(self.threads.values())
            if (found or self.fresh) and self._process.thread_count() > 1:  # it ran, and started others
                self.stale = True
        elif not self._times.search(active, found, self.thorough):
            self.stale = True
        if active or self.fresh:
            self.read(self.fresh)
            found, self.fresh = list(dict.fromkeys(self.fresh + active + found)), []
        return found

    def last_holder(self, state: int, seen: Container[Thread]) -> list[Thread]:
        """The GIL's last holder, if it has run and is not among the `seen`. Reads the GIL if need be."""
        state = state or self._process.memory.word(self.interpreters[0].gil_holder)
        if (thread := self.by_state.get(state)) is None:
            self.notice_holder(state)
        return self.read((thread,)) if thread and thread not in seen else []

    def notice_holder(self, state: int) -> None:
        """The GIL's last holder is not listed: it is new, or has ended."""
        if state != self._last_stranger:
            self._last_stranger, self.stale = state, True

    def refresh(self) -> None:
        """Lists new threads and thread states. Leaves `stale` set if one call cannot take them all."""
        self.stale = False
        if self._process.thread_count() != len(self.threads):
            self._list_threads()
        try:
            self._list_interpreters()
            room = 0 if self.stale else 2 * len(self.threads) + _SPARE_STATES
            for interpreter in self.interpreters:
                states = [*itertools.islice(interpreter.thread_states(self._known_states), room)]
                room -= len(states)
                if any(state.native_id and state.native_id not in self._by_own_id for state in states):
                    self._list_threads()
                for state in reversed(states):
                    self._attach(interpreter, state)
        except Unreadable:  # a list changed under us
            self._known_states.clear()
        self._enrolling &= self.stale

    def _list_threads(self) -> None:
        ids = self._process.thread_ids()
        for tid in self.threads.keys() - ids:
            self.remove(self.threads[tid])
        new = sorted(ids - self.threads.keys())[: MAX_THREADS - len(self.threads)]
        # Enrolling goes on between ticks. Later a crowd has only the ticks, which it makes rare.
        count = _MAX_NEW_AT_ONCE if self._enrolling else 8 * _MAX_NEW_AT_ONCE
        self.stale = len(new) > count
        for tid in new[:count]:
            with contextlib.suppress(*ENDED):
                thread = Thread(self._process, tid, next(self._places))
                self.threads[tid] = self._by_own_id[thread.own_id] = thread
                exited = tid == self._process.pid != self._process.memory.pid
                thread.hidden = thread.name == HIDDEN_NAME or exited
                self._times.add(thread)
                thread.billed = thread.runtime if self._enrolling else 0
                self.renamed.add(thread)

    def _list_interpreters(self) -> None:
        addresses = interpreter_addresses(self.objects, self._runtime)
        known = {interpreter.address: interpreter for interpreter in self.interpreters}
        if addresses == list(known):
            return
        found = [known.get(a) or Interpreter(self.objects, self._runtime, self.codes, a) for a in addresses]
        self.interpreters = [interpreter for interpreter in found if interpreter.gil]
        for thread in self.threads.values():
            if thread.copier and thread.copier.interpreter not in self.interpreters:
                self.detach(thread)
        self._known_states.clear()
        alone = len(self.interpreters) == 1
        self.gated = alone and not self._runtime.layout.free_threaded
        counted = alone and self.interpreters[0].counts_code
        if counted != self.codes.counted:
            for thread in self.threads.values():
                self.detach(thread)
            self.codes.clear()
            self.codes.counted = counted
        self.limit_frames(self.max_frames)
        self._names = ThreadNames(self.objects, addresses[0]) if addresses else None

    def limit_frames(self, max_frames: int) -> None:
        self.max_frames = max_frames
        for interpreter in self.interpreters:
            interpreter.max_frames = max_frames

    def _attach(self, interpreter: Interpreter, state: ThreadState) -> None:
        thread = self._by_own_id.get(state.native_id)
        if thread is None and state.native_id:
            leader = self.threads.get(self._process.pid)
            if leader and not leader.copier and len(self.threads) == 1:
                thread = leader  # early 3.11 keeps the parent's id after a fork
        if thread is None or thread.home:
            return
        if (copier := thread.copier) and copier.state != state.address:
            # Until a new thread runs, its state carries no id, or in 3.11 that of the thread that made it.
            if copier.interpreter.has_state(copier.state, thread.serial):
                return
            self.detach(thread)
        self._known_states.add((state.address, state.serial))
        if not thread.copier:
            if previous := self.by_state.get(state.address):
                self.detach(previous)
            if thread.syscall_fd < 0:
                with contextlib.suppress(*ENDED):
                    thread.syscall_fd = self._process.keep_open(thread.tid, "syscall")
            thread.attach(interpreter, state)
            thread.label_task = self.label_task
            self.by_state[state.address] = thread
            self.fresh.append(thread)
            self.renamed.add(thread)
            self._unnamed.append(thread.ident)

    def follow_guests(self, threads: Iterable[Thread]) -> None:
        """Moves each to the subinterpreter in which it runs code, or back to where it came from."""
        idents = sorted(thread.ident for thread in self.by_state.values())
        try:
            found = {
                state.ident: (each, state) for each, state in states_in_use(self.interpreters[1:], idents)
            }
        except Unreadable:
            return
        for thread in threads:
            if not (copier := thread.copier):
                continue
            guest = found.get(thread.ident) or (found.get(0) if thread.tid == self._process.pid else None)
            if guest and guest[1][:2] == (copier.state, thread.serial):
                continue
            if home := thread.home:
                thread.home = None
                self._move(thread, *home)
            if guest:
                assert thread.copier and thread.walker
                here = ThreadState(thread.copier.state, thread.serial, thread.own_id, thread.ident)
                home = (thread.copier.interpreter, here)
                try:
                    thread.settle()
                    epoch = time.monotonic_ns()
                    thread.walker.walk(thread.copier.take(), epoch, WAITING)
                    below = thread.walker.frames
                except Unreadable:
                    below = [CUT]
                self._move(thread, guest[0], guest[1]._replace(ident=thread.ident), below)
                thread.home = home

    def _move(
        self, thread: Thread, interpreter: Interpreter, state: ThreadState, below: Sequence[Frame] = ()
    ) -> None:
        self.detach(thread)
        if previous := self.by_state.get(state.address):
            self.detach(previous)
        thread.attach(interpreter, state, below)
        self.by_state[state.address] = thread

    def detach(self, thread: Thread) -> None:
        if thread.home:  # that state has to be found again, behind newer ones
            self._known_states.clear()
            self.stale = True
        if thread.copier:
            self.by_state.pop(thread.copier.state, None)
            self._known_states.discard((thread.copier.state, thread.serial))
            thread.detach()

    def remove(self, thread: Thread) -> None:
        if self.threads.get(thread.tid) is not thread:
            return
        del self.threads[thread.tid]
        self.detach(thread)
        thread.close()
        thread.wait, thread.schedstat = None, b""
        self.departed.append((thread, self.tick))
        self._times.remove(thread)
        if self._by_own_id.get(thread.own_id) is thread:
            del self._by_own_id[thread.own_id]
        self.stale = True

    @property
    def has_unnamed(self) -> bool:
        return bool(self._unnamed or (self._names and self._names.is_behind))

    def read_names(self) -> None:
        if self._names is None:
            return
        names = self._names.read(self._unnamed)
        self._unnamed = []
        for thread in self.by_state.values():
            name = names.get(thread.ident) or (
                "MainThread" if thread.tid == self._process.pid else thread.name
            )
            if name != thread.name:
                thread.name, thread.hidden = name, thread.hidden or name == HIDDEN_NAME
                self.renamed.add(thread)

    def runs_alone(self, thread: Thread) -> bool:
        return self._times.runs_alone(thread) and not (self.fresh or self.stale)

    def holder_now(self) -> Thread | None:
        """Also sets `holds_on`."""
        interpreter = self.interpreters[0]
        holder, locked, switches = interpreter.gil_owner.unpack(
            self._process.memory.read(interpreter.gil_holder, interpreter.gil_owner.size)
        )
        self.holds_on = bool(locked) and switches == self._switches
        self._switches = switches if locked else -1
        thread = self.by_state.get(holder) if locked else None
        return None if thread and thread.hidden else thread

    def catch_up(self) -> None:
        """Brings the CPU time of a lone thread up to date, which ticks may leave unread for a while."""
        if len(self.threads) == 1:
            self.fresh += self.read(self.threads.values())

    def sort_by_liveliness(self) -> None:
        """Called before the threads' CPU time is billed, about once a second."""
        self.thorough = not self.gated
        for thread in self._times.sort():
            if thread.copier:
                thread.copier.slim_down()

    def forget_unused_code(self) -> None:
        walkers = (thread.walker for thread in self.by_state.values() if thread.walker)
        self.codes.sweep(frame[0].code for walker in walkers for frame in walker.placed)

    def close(self) -> None:
        for thread in self.threads.values():
            thread.close()
            self.departed.append((thread, self.tick))
        self.threads.clear()
        self.by_state.clear()
        self.codes.clear()  # the rest is in cycles, and waits for the collector
