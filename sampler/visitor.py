"""Sampling the threads that have changed: classify them, choose within the limits, and copy their stacks."""

import time
from mmap import mmap
from operator import attrgetter

from stackreel.sampler.cpython.copier import EPOCH, HOLDER, LOCKED, SWITCHES, Copier, Copy
from stackreel.sampler.cpython.walker import HELD, MOVING, WAITING
from stackreel.sampler.haunts import Haunts
from stackreel.sampler.linux.hold import CannotHold, held
from stackreel.sampler.linux.memory import LANDING, Unreadable, read_packed
from stackreel.sampler.linux.process import Process
from stackreel.sampler.linux.syscalls import RUNNING
from stackreel.sampler.lock_watch import LockWatch
from stackreel.sampler.protocol import Plan
from stackreel.sampler.records import CUT, Activity, State
from stackreel.sampler.roster import Roster
from stackreel.sampler.round_robin import Cursor
from stackreel.sampler.states import GIL_WAIT, STOPPED, States
from stackreel.sampler.thread import Thread

PYTHON = State(Activity.PYTHON, gil=True)
_PYTHON_WITHOUT_GIL = State(Activity.PYTHON)
NATIVE = State(Activity.NATIVE)
_RUNNABLE = State(Activity.RUNNABLE)
_RUNNABLE_WITH_GIL = State(Activity.RUNNABLE, gil=True)

# A running thread's copies are decoded in batches. With cold caches that costs a third as much.
_MAX_BATCH, _MAX_BATCH_TIME = 24, 200_000_000
_DECODING_TIME = 120_000  # nanoseconds of a slot for each copy in a batch, so that the next tick is on time
_STARVED_AFTER = 12_000_000  # nanoseconds; the scheduler counts a running thread's time more often
_RETRYING = 1_000_000  # nanoseconds of CPU; a thread that waits for the GIL wakes every 5 ms to ask again
_MAX_REGULARS = 256  # in one read
_CROWD = 256  # waiting threads in one tick, past which a first look uses up no limit


class Visitor:
    def __init__(self, process: Process, roster: Roster, states: States) -> None:
        self._process, self._roster, self._states = process, roster, states
        self.active: list[Thread] = []  # running when last seen, or waiting for their turn
        self.stand_ins: list[tuple[Thread, int]] = []  # waiting threads boosted in this tick, and by how much
        self.holder = 0  # the GIL's last holder, as the latest copy has it
        self.steady: Copy | None = None  # the latest copy, if its thread keeps a CPU busy
        self.suspensions: list[tuple[int, int, int]] = []  # when, which thread, for how long
        self.problem = ""
        self.locks: LockWatch | None = None
        self._running_cursor, self._waiting_cursor = (Cursor[Thread](attrgetter("place")) for _ in range(2))
        self._epoch = -1
        self._progress: dict[
            Thread, tuple[int, int, bytes]
        ] = {}  # of those running: time, runtime, schedstat

    def follow(self, plan: Plan, interval: int) -> None:
        self._plan, self._interval, self._exact, self.problem = plan, interval, plan.exact, ""
        on_time = interval // _DECODING_TIME + 4
        self.batch = min(_MAX_BATCH, _MAX_BATCH_TIME // interval - 1, on_time)
        self.long_batch = min(self.batch * 5 // 2, on_time)

    def sample(self, tick: int, changed: list[Thread]) -> None:
        """Adds those that have to be looked at again in the next tick to `active`.

        The GIL's holder may be sampled too, and then joins `changed`.
        """
        regulars, others = [], []
        for thread in changed:
            if (haunts := thread.haunts) and haunts.in_step and haunts.vector and not thread.pending:
                regulars.append((thread, haunts))
            else:
                others.append(thread)
        if regulars and self._roster.gated and not self._states.stopped:
            while len(regulars) > _MAX_REGULARS:
                self._sample_regulars(tick, regulars[-_MAX_REGULARS:], others, catching=False)
                del regulars[-_MAX_REGULARS:]
            if caught := self._sample_regulars(tick, regulars, others, catching=True):
                changed += [] if caught in changed else [caught]
                others = [thread for thread in others if thread is not caught]
            changed = others
        if changed:
            self._sample_in_turn(tick, changed)
        if len(self._progress) > len(self.active):
            self._progress = {t: seen for t, seen in self._progress.items() if t.wait is None and t.schedstat}

    def catch(self, tick: int, thread: Thread) -> bool:
        """Copies the stack of a thread that had the GIL a moment ago. True if it was running then.

        Classifying it first would take so long that bursts of work under 100 µs were seldom seen.
        """
        if self._exact or thread.hidden or not (copier := thread.copier):
            return False
        try:
            copy = copier.take()
        except Unreadable:
            return False
        if not (copy[2][LOCKED] and copy[2][HOLDER] == copier.state):
            return False
        if self._states.line(thread) != RUNNING and self._roster.holder_now() is thread:
            return False  # it waits, and keeps the GIL
        self._roster.read((thread,))
        thread.wait, thread.syscall, thread.state_tick = None, RUNNING, tick
        self.active.append(thread)
        self._visit_running(tick, thread, copier, copy, PYTHON)
        return True

    def _sample_regulars(
        self, tick: int, regulars: list[tuple[Thread, Haunts]], others: list[Thread], catching: bool
    ) -> Thread | None:
        """Samples the threads that wait where they have waited before, and adds the rest to `others`.

        That costs no more than classifying them would, so it uses up no limit. Returns the GIL's holder,
        if that was caught running.
        """
        roster, states = self._roster, self._states
        interpreter = roster.interpreters[0]
        vector, end = b"", 0
        for _, haunts in regulars:
            vector += haunts.vector
            end += haunts.size
        if (
            read_packed(self._process.memory.pid, vector + interpreter.shared_vector)
            != end + interpreter.shared_status.size
        ):
            for thread, haunts in regulars:
                haunts.drop()
                others.append(thread)
            return None
        _, self.holder, locked, _, epoch = interpreter.shared_status.unpack_from(LANDING, end)
        holder = roster.by_state.get(self.holder) if locked else None
        copied: bytes | mmap = LANDING
        caught = None
        if holder and catching and holder.state_tick != tick:
            copied = LANDING[:end]
            caught = holder if self.catch(tick, holder) else None
        epoch = epoch if roster.codes.counted else time.monotonic_ns()
        at, status_of, found = 0, interpreter.thread_status.unpack_from, []
        for thread, haunts in regulars:
            data = copied[at : (at := at + haunts.size)]
            exc_info, context_version, chunk, top = status_of(data, haunts.status_at)
            for haunt in haunts.by_top.get(top, ()):
                if (
                    haunt.headers(data) == haunt.seen
                    and data.startswith(haunts.trunk)
                    and exc_info == haunts.no_generator
                    and chunk == haunts.chunk
                    and thread is not holder
                ):
                    found.append((thread, haunts, haunt, data, context_version))
                    break
            else:
                others.append(thread)

        for thread, haunts, haunt, data, context_version in found:
            line, wait = b"", haunt.usual_wait
            if locked or wait is None or thread.wait is None:
                wait = states.wait(thread, line := states.line(thread))
            if (
                wait is None
                or wait is GIL_WAIT
                or wait is STOPPED
                or (haunts.good_through < epoch and not haunts.renew(epoch))
            ):
                others.append(thread)
                continue
            thread.syscall, thread.wait = line, wait
            thread.state_tick = thread.wait_tick = tick
            thread.record_haunt(tick, wait[0], haunts, haunt, data, context_version)
            if not haunt.usual_wait and (
                self._notice_futex(thread) if wait[1] else haunt.sleeps and wait[0][0] is Activity.SLEEP
            ):
                haunt.usual_wait = wait
        return caught

    def _notice_futex(self, thread: Thread) -> bool:
        """Has a wait for a lock followed. True if the thread is known to wait for a condition instead."""
        if thread.walker and thread.walker.frames == thread.quiet:
            return True
        if self.locks:
            self.locks.notice(thread)
        return False

    def _sample_in_turn(self, tick: int, changed: list[Thread]) -> None:
        running, waiting, states, plan = [], [], self._states, self._plan
        for thread in changed:
            if thread.hidden or not (thread.copier or thread.state) or not thread.schedstat:
                continue
            line = thread.syscall = states.line(thread)
            thread.wait, thread.state_tick = states.wait(thread, line), tick
            if thread.wait:
                thread.wait_tick = tick
                waiting.append(thread)
            elif line:
                running.append(thread)
            else:
                self._roster.remove(thread)
        self.active += running
        if 0 < plan.max_running_threads < len(running):
            running = self._choose(tick, running, self._running_cursor, plan.max_running_threads)
        newcomers: list[Thread] = []
        if len(waiting) > _CROWD:  # taking turns, they would all be classified again for each few visits
            newcomers = [t for t in waiting if t.walker and not t.walker.frames][: 2 * _CROWD]
            waiting = [*{*waiting}.difference(newcomers)] if newcomers else waiting
        if 0 < plan.max_waiting_threads < len(waiting):
            waiting = self._choose(tick, waiting, self._waiting_cursor, plan.max_waiting_threads)
            self.stand_ins = [(thread, thread.boosts[-1][1]) for thread in waiting]
        waiting += newcomers
        if len(self._roster.interpreters) > 1:
            self._roster.follow_guests(running + waiting)
        for thread in running + waiting:
            self._visit(tick, thread)

    def _choose(self, tick: int, threads: list[Thread], cursor: Cursor[Thread], limit: int) -> list[Thread]:
        """Those visited share the time of those skipped, so a limit costs resolution and skews no share."""
        chosen, skipped = cursor.choose(threads, limit)
        boost = (tick, round(self._interval / 1000 * len(skipped) / limit))
        for thread in chosen:
            thread.boosts.append(boost)
        for thread in skipped:
            thread.skip(tick)
            if thread.wait:
                self.active.append(thread)
        return chosen

    def _visit(self, tick: int, thread: Thread) -> None:
        wait, copier, roster = thread.wait, thread.copier, self._roster
        state = wait[0] if wait else NATIVE
        if copier is None:
            thread.record_without_stack(tick, state)
            return
        try:
            copy = copier.take()
        except Unreadable:
            if not self._process.is_reachable():
                raise
            thread.record_without_stack(tick, state, CUT)
            if copier.interpreter.has_state(copier.state, thread.serial):
                roster.fresh.append(thread)
            else:
                roster.detach(thread)
            return
        status = copy[2]
        self.holder = status[HOLDER]
        # Up to 3.11 a thread that moves to another interpreter keeps the GIL under its old state.
        if self.holder != copier.state and not (thread.home and self.holder == thread.home[1].address):
            if self.holder not in roster.by_state:
                roster.notice_holder(self.holder)
            if wait is GIL_WAIT and status[LOCKED]:
                thread.denied = status[SWITCHES], thread.runtime
            elif (
                wait is None
                and thread.denied[0] == status[SWITCHES]
                and thread.runtime - thread.denied[1] < _RETRYING
            ):
                wait = thread.wait = GIL_WAIT
                state = wait.state
        elif status[LOCKED]:
            if wait is None or self._states.line(thread) == RUNNING:
                self._visit_running(tick, thread, copier, copy, PYTHON)
                return
            state = state._replace(gil=True) if wait is not GIL_WAIT else state
        if (
            wait is None
            and copier.interpreter.layout.free_threaded
            and copier.interpreter.is_attached(copier.state)
        ):
            self._visit_running(tick, thread, copier, copy, _PYTHON_WITHOUT_GIL)
        else:
            self._visit_still(tick, thread, copier, copy, state)

    def _visit_still(self, tick: int, thread: Thread, copier: Copier, copy: Copy, state: State) -> None:
        if thread.pending:
            thread.settle()
        thread.record(tick, state, copy, WAITING)
        if not (thread.walker and thread.walker.placed):
            return
        wait, site = thread.wait, thread.walker.placed[-1][0]
        if wait is None:
            if site.waits and not self._process.is_on_cpu(thread.tid):
                thread.restate(tick, _RUNNABLE)  # just woken: its CPU time is not the sleep's
                thread.wait_tick = tick
            else:
                self._roster.thorough, now = True, time.monotonic_ns()
                busy = self._judge_progress(thread, now)[1] and self.holder == copier.state
                if (
                    busy
                    and thread.seldom_waits(tick)
                    and not self._exact
                    and self._is_calm(copier, copy, now)
                ):
                    self.steady = copy
        elif wait is not GIL_WAIT:
            site.waits = True
            if not state.gil:
                thread.learn_haunt(copy)
            if wait.futex:
                self._notice_futex(thread)

    def _visit_running(self, tick: int, thread: Thread, copier: Copier, copy: Copy, state: State) -> None:
        if thread.wait:  # it woke after it was classified
            thread.wait = None
            self.active.append(thread)
        now, mode = time.monotonic_ns(), MOVING
        starved, busy = self._judge_progress(thread, now)
        if starved:
            state = _RUNNABLE_WITH_GIL if state.gil else _RUNNABLE
        if self._exact and (exact := self._hold(thread, copier, now)):
            copy, mode = exact, HELD
        thread.pending.append((tick, state, copy, mode))

        calm = self._is_calm(copier, copy, now)
        if not calm or tick - thread.pending[0][0] >= self.batch - 1:
            thread.settle()
        if calm and busy and state is PYTHON and mode == MOVING:
            self.steady = copy

    def _judge_progress(self, thread: Thread, now: int) -> tuple[bool, bool]:
        """Whether a runnable thread has had no CPU for long, and whether it has had most of one."""
        since, runtime, schedstat = self._progress.get(thread) or (now, thread.runtime, b"")
        if schedstat == thread.schedstat:
            return now - since > _STARVED_AFTER, False
        self._progress[thread] = (now, thread.runtime, thread.schedstat)
        return False, thread.runtime - runtime > 0.7 * (now - since) > 0

    def _is_calm(self, copier: Copier, copy: Copy, now: int) -> bool:
        """Whether a copy can wait for its batch, since its code and its task's name will still be there."""
        calm = copier.interpreter.codes.is_calm(now) and now > self._roster.eager_until
        if copier.interpreter.counts_code:
            calm, self._epoch = calm and copy[2][EPOCH] == self._epoch, copy[2][EPOCH]
        return calm

    def _hold(self, thread: Thread, copier: Copier, now: int) -> Copy | None:
        try:
            copy, duration = held(thread.tid, copier.take)
        except CannotHold as error:
            self._exact = False
            self.problem = (
                f"cannot hold its threads ({error}), so samples are not exact; detach any debugger, and"
                " under systemd allow ptrace with the drop-in in docs/install.md"
            )
        except (ProcessLookupError, Unreadable):
            pass
        else:
            self.suspensions.append((now, thread.tid, duration))
            return copy
        return None
