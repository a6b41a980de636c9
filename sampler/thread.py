"""One thread of a target: what was last seen of it, and its buffer of samples."""

import functools
import os
import time
from collections.abc import Callable, Sequence

from stackreel.sampler.cpython.copier import COLLECTING, CONTEXT_VERSION, EPOCH, EXC_INFO, Copier, Copy
from stackreel.sampler.cpython.heap_frames import HeapCopier, HeapWalker
from stackreel.sampler.cpython.interpreter import Interpreter, ThreadState
from stackreel.sampler.cpython.walker import MOVING, Placed, Walker
from stackreel.sampler.haunts import Haunt, Haunts
from stackreel.sampler.linux.process import Process
from stackreel.sampler.linux.syscalls import Wait
from stackreel.sampler.records import CUT, GC, Activity, Frame, State

SKIPPED = State(Activity.SKIPPED)
# While a thread stays in one of these, with the same stack, its run goes on even though it ran.
_LASTING = {Activity.PYTHON, Activity.NATIVE, Activity.RUNNABLE, Activity.STOPPED}
# These go on only while not a byte of the stack changes: else it is another wait, or another collection.
_FROZEN = {Activity.GIL, Activity.GC}
_PYTHON, _NATIVE = Activity.PYTHON, Activity.NATIVE
_NO_FRAMES: tuple[Frame, ...] = ()
_LONG_AWAKE = 100  # ticks

# The tick at which a run starts; its state; how many frames it shares with the run before; the frames
# after those; `kept`, as in ThreadRuns.
Change = tuple[int, State, int, Sequence[Frame], int]
# From a thread state, its stack, and whether that is the newest sample, to the name of the running task.
LabelTask = Callable[[int, list[Placed], bool], str]


class Thread:
    __slots__ = (
        "_abridged",
        "_context_version",
        "_depth",
        "_extra",
        "_task",
        "billed",
        "boosts",
        "changes",
        "copier",
        "denied",
        "haunts",
        "hidden",
        "home",
        "ident",
        "label_task",
        "leaf",
        "name",
        "own_id",
        "pending",
        "place",
        "queue",
        "quiet",
        "runtime",
        "schedstat",
        "schedstat_fd",
        "serial",
        "state",
        "state_tick",
        "syscall",
        "syscall_fd",
        "tid",
        "wait",
        "wait_tick",
        "walker",
    )  # fmt: skip

    def __init__(self, process: Process, tid: int, place: int) -> None:
        self.tid = tid
        self.own_id = process.own_id(tid)
        self.place = place  # in the round robin
        self.name = process.thread_name(tid)
        self.hidden = False
        self.schedstat_fd = process.keep_open(tid, "schedstat")
        self.syscall_fd = -1
        self.schedstat = b""  # changes whenever the thread gets or leaves a CPU
        self.queue: dict[Thread, None] = {}  # the one in RunTimes that has it
        self.runtime = self.billed = 0  # nanoseconds: in all, and as far as recorded
        self.syscall = b""  # empty if the state was told from the stack
        self.state_tick = 0  # when the state was last found out
        self.wait: Wait | None = None  # None while the kernel calls it running
        self.wait_tick = -_LONG_AWAKE  # when a new wait was last seen
        self.denied = (-1, 0)  # the GIL's count of switches and `runtime`, when it last waited for the GIL

        self.copier: Copier | None = None  # None while it has no Python thread state
        self.walker: Walker | None = None
        self.haunts: Haunts | None = None
        self.serial = self.ident = 0
        self.home: tuple[Interpreter, ThreadState] | None = None  # while it is a guest in another interpreter
        self.quiet: list[Frame] = []  # a stack whose waits are known to be for a condition
        self.label_task: LabelTask | None = None
        self._task = (0, "")  # a context version, and the task that ran in it

        self.pending: list[tuple[int, State, Copy, int]] = []  # not decoded yet: tick, state, copy, mode
        self.changes: list[Change] = []
        self.boosts: list[tuple[int, int]] = []  # tick, extra microseconds
        self.state: State | None = None  # of the open run, apart from what holds only for its start
        self._context_version = self._depth = 0
        self.leaf: Frame | None = None
        self._extra = _NO_FRAMES
        self._abridged = True

    @property
    def has_entered_a_context(self) -> bool:
        return self._context_version > 1

    def seldom_waits(self, tick: int) -> bool:
        """Whether "running" without the GIL can be taken for C code, and not for the end of a sleep."""
        return not 0 <= tick - self.wait_tick < _LONG_AWAKE

    def attach(self, interpreter: Interpreter, state: ThreadState, below: Sequence[Frame] = ()) -> None:
        self.settle()
        if interpreter.layout.heap_frames:
            self.copier, self.walker = HeapCopier(interpreter, state.address), HeapWalker(interpreter, below)
        else:
            self.copier, self.walker = Copier(interpreter, state.address), Walker(interpreter, below)
            self.haunts = Haunts(self.copier)
        self._abridged = True
        self.serial, self.ident = state.serial, state.ident

    def detach(self) -> None:
        self.settle()
        self.copier = self.walker = self.haunts = self.home = None

    def settle(self) -> None:
        """Decodes the copies that were put aside."""
        for tick, state, copy, mode in self.pending:
            self.record(tick, state, copy, mode)
        self.pending.clear()

    def record(self, tick: int, state: State, copy: Copy, mode: int) -> None:
        """Starts a run, unless the open one goes on. Nothing from before this tick may be pending."""
        walker, copier, status = self.walker, self.copier, copy[2]
        if walker is None or copier is None:
            return
        interpreter = copier.interpreter
        common, kept = walker.walk(
            copy, status[EPOCH] if interpreter.codes.counted else time.monotonic_ns(), mode
        )
        if (haunts := self.haunts) and haunts.trunk:
            haunts.in_step = walker.begins_with(haunts.trunk, haunts.trunk_length)
        frames, extra = walker.frames, _NO_FRAMES
        depth = len(frames)
        leaf = frames[-1] if depth else None
        if status[COLLECTING] and state[0] is _PYTHON:
            state, extra = _variant(state, Activity.GC, False), (GC,)
        elif (state[0] is _PYTHON or state[0] is _NATIVE) and walker.placed:
            site, _, at, stop, _, _, _ = walker.placed[-1]
            if site.callable_at and site.frame is leaf:
                extra = interpreter.callees.at(site, copy[0], at, stop, mode != MOVING and not self.pending)
        if status[EXC_INFO] != copier.no_generator and self.label_task:
            if status[CONTEXT_VERSION] != self._task[0]:
                newest = not self.pending or copy is self.pending[-1][2]
                self._task = (status[CONTEXT_VERSION], self.label_task(copier.state, walker.placed, newest))
            if self._task[1]:
                state = _in_task(state, self._task[1])
        start = state
        if status[CONTEXT_VERSION] != self._context_version:
            self._context_version = status[CONTEXT_VERSION]
            start = _variant(state, state[0], True)
        elif (
            kept == depth == self._depth
            and state == self.state
            and leaf == self.leaf
            and extra == self._extra
            and (state[0] in _LASTING or (state[0] in _FROZEN and not walker.moved))
        ):
            return
        self.state, self._depth, self.leaf, self._extra = state, depth, leaf, extra
        if depth > (limit := interpreter.max_frames):
            head = limit // 2
            shown = (*frames[:head], CUT, *frames[depth - (limit - head) :], *extra)
            self.changes.append((tick, start, 0, shown, limit + 1 if kept == depth else min(kept, head)))
            self._abridged = True
            if haunts:
                haunts.drop()
            return
        if self._abridged:
            common, self._abridged = 0, False
        self.changes.append(
            (tick, start, common, [*frames[common:], *extra] if extra else frames[common:], kept)
        )

    def record_haunt(
        self, tick: int, state: State, haunts: Haunts, haunt: Haunt, data: bytes, context_version: int
    ) -> None:
        """Starts a run for a new wait at a known stack."""
        assert self.walker
        common, frames = haunts.trunk_depth, haunt.tail
        kept = self.walker.jump(data, haunts.trunk_length, common, haunt.placed, haunt.frames)
        self.state, self._depth, self.leaf = state, haunt.depth, frames[-1]
        if context_version != self._context_version:
            self._context_version, state = context_version, _variant(state, state[0], True)
        self.changes.append((tick, state, common, frames, kept))

    def learn_haunt(self, copy: Copy) -> None:
        """The copy was just recorded as a wait."""
        if self.haunts and self.walker and not self._abridged:
            self.haunts.learn(self.walker, copy)

    def restate(self, tick: int, state: State) -> None:
        """Corrects the state of this tick's sample, which has been decoded."""
        if self.changes and self.changes[-1][0] == tick:
            _, old, common, added, kept = self.changes[-1]
            added = added[: len(added) - len(self._extra)]
            self.changes[-1] = (tick, _variant(state, state.activity, old.turned), common, added, kept)
        elif not self._abridged:
            self.changes.append((tick, state, self._depth, (), self._depth))
        self.state, self._extra = state, _NO_FRAMES

    def skip(self, tick: int) -> None:
        """From this tick on nothing is known of the thread, and others stand for it."""
        self.settle()
        if self.state is not SKIPPED:
            self.changes.append((tick, SKIPPED, 0, _NO_FRAMES, 0))
            self.state = SKIPPED

    def record_without_stack(self, tick: int, state: State, mark: Frame | None = None) -> None:
        self.settle()
        if state != self.state or mark != self.leaf or self._depth >= 0:
            self.changes.append((tick, state, 0, (mark,) if mark else (), 0))
            self.state, self._depth, self.leaf, self._abridged = state, -1, mark, True
            if self.haunts:
                self.haunts.drop()

    def close(self) -> None:
        self.detach()
        for fd in (self.schedstat_fd, self.syscall_fd):
            if fd >= 0:
                os.close(fd)
        self.schedstat_fd = self.syscall_fd = -1


@functools.lru_cache(1024)
def _in_task(state: State, task: str) -> State:
    return state._replace(task=task)


@functools.lru_cache(1024)
def _variant(state: State, activity: Activity, turned: bool) -> State:
    return state._replace(activity=activity, turned=turned)
