"""One tick of one process: find the threads that changed, classify them, choose, and copy their stacks."""

import os
import time
from collections.abc import Callable
from operator import attrgetter

from stackreel.sampler.cpython.copier import (
    EPOCH,
    HOLDER,
    LOCKED,
    SWITCHES,
    Copier,
    Copy,
)
from stackreel.sampler.cpython.walker import HELD, MOVING, WAITING
from stackreel.sampler.linux.hold import CannotHold, held
from stackreel.sampler.linux.memory import LANDING, Unreadable, read_packed
from stackreel.sampler.linux.process import Process
from stackreel.sampler.linux.syscalls import RUNNING, Wait, parse_wait
from stackreel.sampler.lock_watch import LockWatch
from stackreel.sampler.protocol import Plan
from stackreel.sampler.records import CUT, Activity, State
from stackreel.sampler.rest import Bell, Rest
from stackreel.sampler.roster import Roster
from stackreel.sampler.round_robin import Cursor
from stackreel.sampler.thread import SKIPPED, Thread

_PYTHON = State(Activity.PYTHON, gil=True)
_PYTHON_WITHOUT_GIL = State(Activity.PYTHON)
_NATIVE = State(Activity.NATIVE)
_RUNNABLE = State(Activity.RUNNABLE)
_RUNNABLE_WITH_GIL = State(Activity.RUNNABLE, gil=True)
_GIL_WAIT = Wait(State(Activity.GIL, "futex"))
_STOPPED = Wait(State(Activity.STOPPED))

_STATE_AGE = 0.2  # seconds; no thread's state gets older
_BATCH = 24  # copies decoded in one go; at low rates caches are cold, and a batch costs a third as much
_STARVED_AFTER = 12_000_000  # nanoseconds; the scheduler counts a running thread's time more often
_MAX_CACHED_WAITS = 2048
_MAX_AT_ONCE = 1 << 30
_MAX_VECTOR = 16 * 256  # bytes of iovecs


class Ticker:
    """`tick` is the full one, or a short cut that returns to it when in doubt.

    Those raise Unreadable or OSError when the process has gone.
    """

    def __init__(self, process: Process, roster: Roster, bell: Bell) -> None:
        self.rest = Rest(bell)
        self.rests_until = 0  # before this tick, only an alarm can bring news
        self._last_change = 0
        self._holder = 0  # of the GIL, in this tick's last copy
        self._process = process
        self._roster = roster
        self.tick: Callable[[int], None] = self._full_tick
        self.suspensions: list[tuple[int, int, int]] = []  # when, which thread, for how long
        self.problem = ""
        self.stopped = False
        self.locks: LockWatch | None = None
        self._active: list[Thread] = []  # running when last seen, or waiting for their turn
        self._running_cursor, self._waiting_cursor, self._refresh_cursor = (
            Cursor[Thread](attrgetter("place")) for _ in range(3)
        )
        self._waits: dict[bytes, Wait] = {}
        self._next_refresh = 0
        self._epoch = -1
        self._progress: dict[
            Thread, tuple[int, int, bytes]
        ] = {}  # of running threads: when, runtime, schedstat

    def follow(self, plan: Plan, interval: int) -> None:
        self._plan, self._interval = plan, interval
        self._refresh_ticks = max(1, int(_STATE_AGE * plan.rate) - 1)
        self._waiting_limit = plan.max_waiting_threads or _MAX_AT_ONCE
        self._smallest_limit = min(plan.max_running_threads or _MAX_AT_ONCE, self._waiting_limit)
        self._next_refresh = self._last_change = 0
        self._exact = plan.exact
        self.problem = ""
        self.look_again()
        self._roster.limit_frames(plan.max_frames)

    def look_again(self) -> None:
        """Leaves any short cut, after the roster was changed from outside a tick."""
        self.tick, self.rests_until = self._full_tick, 0
        self.rest.end()

    def _full_tick(self, tick: int) -> None:
        roster = self._roster
        roster.tick = tick
        refresh = tick >= self._next_refresh
        if refresh and tick - self._last_change >= self._refresh_ticks and not self.rest.set_alarms:
            self.rest.begin(roster.threads)
        changed = roster.changed(self._active)
        if roster.stale or (changed and not roster.interpreters):  # or Python has yet to start
            roster.refresh()
            changed, roster.fresh = list(dict.fromkeys(changed + roster.fresh)), []
        if refresh:
            self._refresh_states(tick, changed)
        self._holder = 0
        if changed:
            others = self._sample_haunts(tick, changed)
            if others or self._active:
                self._sample(tick, others, [])
        if len(roster.threads) > 1 and roster.gated and (late := roster.last_holder(self._holder, changed)):
            self._sample(tick, late, self._active)
            changed += late
        if changed or roster.stale:
            if self.locks and self.locks.waits:
                self.locks.review(changed)
            self._last_change = tick
            if self.rest.set_alarms:
                self.rest.end()
        if self.rest.set_alarms:
            self.tick, self.rests_until = self._resting_tick, self._next_refresh
        elif len(roster.threads) == 1 and not self._active and not roster.stale:
            self._watch_lone(*roster.threads.values())

    def _resting_tick(self, tick: int) -> None:
        if not self.rest.is_undisturbed():
            self._last_change = tick
            self.look_again()
            self._roster.fresh += self._roster.read_all()
            self._full_tick(tick)
        elif tick >= self.rests_until:
            changed: list[Thread] = []
            self._refresh_states(tick, changed)
            self.rests_until = self._next_refresh
            if changed:
                self.look_again()
                self._roster.fresh += changed
                self._full_tick(tick)

    def _watch_lone(self, thread: Thread) -> None:
        """The only thread waits. Until the scheduler says that it ran, nothing can have changed."""
        fd, seen, until, pread = thread.schedstat_fd, thread.schedstat, self._next_refresh, os.pread

        def tick(number: int) -> None:
            if number >= until or pread(fd, 64, 0) != seen:
                self.tick = self._full_tick
                self._full_tick(number)

        if fd >= 0:
            self.tick = tick

    def _ride(self, thread: Thread, copier: Copier, status: tuple[int, ...], until: int) -> None:
        """The only thread keeps a CPU busy. While it keeps the GIL too, a copy is the whole tick."""
        take, append = copier.take, thread.pending.append
        switches, epoch = status[SWITCHES], status[EPOCH] if copier.interpreter.counts_code else None

        def tick(number: int) -> None:
            if number < until:
                copy = take()
                now = copy[2]
                if now[LOCKED] and now[SWITCHES] == switches and epoch in (None, now[EPOCH]):
                    append((number, _PYTHON, copy, MOVING))
                    return
            self.tick = self._full_tick
            self._full_tick(number)

        self.tick = tick

    def _refresh_states(self, tick: int, changed: list[Thread]) -> None:
        """A thread that was woken and has no CPU yet shows in no counter, so old states are read again."""
        threads = self._roster.by_state.values()
        period = (
            self._refresh_ticks
            if self.rest.set_alarms or len(threads) == 1
            else self._refresh_ticks // 4 or 1
        )
        self._next_refresh = (
            tick - tick % period + period
        )  # in step with other processes, while caches are warm
        oldest = self._next_refresh - self._refresh_ticks
        due = [thread for thread in threads if not oldest <= thread.state_tick <= tick and not thread.hidden]
        if len(due) > 2 * period * self._waiting_limit:
            due = self._refresh_cursor.choose(due, 2 * period * self._waiting_limit)[0]
        for thread in due:
            line, thread.state_tick = self._syscall(thread), tick
            if line == thread.syscall or thread in changed:
                continue
            if not thread.syscall and line and line != RUNNING and thread.state == parse_wait(line).state:
                thread.syscall = line
            else:
                thread.wait = None
                changed.append(thread)

    def _syscall(self, thread: Thread) -> bytes:
        try:
            if thread.syscall_fd >= 0:
                return os.pread(thread.syscall_fd, 192, 0)
            return self._process.read(thread.tid, "syscall")
        except (FileNotFoundError, ProcessLookupError):
            return b""

    def _sample_haunts(self, tick: int, changed: list[Thread]) -> list[Thread]:
        """Samples the threads that wait at a stack where they have waited before, and returns the others.

        That costs no more than classifying them would, so it uses up no limit.
        """
        roster, regulars, others, vector = self._roster, [], [], b""
        for thread in changed:
            if (
                (haunts := thread.haunts)
                and haunts.in_step
                and haunts.vector
                and not thread.pending
                and len(vector) < _MAX_VECTOR
            ):
                regulars.append((thread, haunts))
                vector += haunts.vector
            else:
                others.append(thread)
        if not regulars or not roster.gated or self.stopped:
            return changed
        interpreter = roster.interpreters[0]
        end = (
            read_packed(self._process.pid, vector + interpreter.shared_vector)
            - interpreter.shared_status.size
        )
        if end != sum([haunts.size for _, haunts in regulars]):
            for _, haunts in regulars:
                haunts.drop()
            return changed
        _, self._holder, locked, _, epoch = interpreter.shared_status.unpack_from(LANDING, end)
        holder = roster.by_state.get(self._holder) if locked else None
        epoch = epoch if roster.codes.counted else time.monotonic_ns()
        # From here on LANDING may be overwritten.
        landed, at, status_of, waits = LANDING[:end], 0, interpreter.thread_status.unpack_from, self._waits
        for thread, haunts in regulars:
            data = landed[at : (at := at + haunts.size)]
            for haunt in haunts.by_status.get(status_of(data, haunts.status_at), ()):
                if haunt.headers(data) == haunt.seen:
                    break
            else:
                others.append(thread)
                continue
            if (
                thread is holder
                or not data.startswith(haunts.trunk)
                or (haunts.good_through < epoch and not haunts.renew(epoch))
            ):
                others.append(thread)
                continue
            line, wait = b"", haunt.usual_wait
            if locked or wait is None or thread.wait is None:
                line = self._syscall(thread)
                wait = waits.get(line) or (self._classify(thread, line) if line and line != RUNNING else None)
                if wait is None or wait is _GIL_WAIT or wait is _STOPPED:
                    others.append(thread)
                    continue
            thread.syscall, thread.wait, thread.state_tick = line, wait, tick
            thread.record_haunt(tick, wait[0], haunts, haunt, data)
            if wait[1] and not haunt.usual_wait and self._notice_futex(thread):
                haunt.usual_wait = wait
        return others

    def _notice_futex(self, thread: Thread) -> bool:
        """Has a wait for a lock followed. True if the thread is known to wait for a condition instead."""
        if thread.walker and thread.walker.frames == thread.quiet:
            return True
        if self.locks:
            self.locks.notice(thread)
        return False

    def _sample(self, tick: int, changed: list[Thread], still_active: list[Thread]) -> None:
        running, waiting, waits = [], [], self._waits
        for thread in changed:
            if thread.hidden or not (thread.copier or thread.state) or not thread.schedstat:
                continue
            line = thread.syscall = self._syscall(thread)
            thread.state_tick = tick
            if line == RUNNING:
                thread.wait = None
                running.append(thread)
            elif line:
                thread.wait = waits.get(line) or self._classify(thread, line)
                waiting.append(thread)
            else:
                self._roster.remove(thread)
        if self.stopped and running:
            self.stopped = False
            self._waits.clear()
        self._active = still_active + running
        if len(changed) > self._smallest_limit:
            running = self._choose(tick, running, self._running_cursor, self._plan.max_running_threads)
            waiting = self._choose(tick, waiting, self._waiting_cursor, self._plan.max_waiting_threads)
        for thread in running + waiting:
            self._visit(tick, thread)
        if len(self._progress) > len(self._active):
            self._progress = {t: seen for t, seen in self._progress.items() if t.wait is None and t.schedstat}

    def _classify(self, thread: Thread, line: bytes) -> Wait:
        wait = parse_wait(line)
        if self.stopped or (not wait.state.call and self._process.is_stopped(thread.tid)):
            return _STOPPED
        for interpreter in self._roster.interpreters:
            if 0 <= wait.futex - interpreter.gil < interpreter.layout.gil_size:
                wait = _GIL_WAIT
        if len(self._waits) >= _MAX_CACHED_WAITS:
            self._waits.clear()
        if wait.state.call:
            self._waits[line] = wait
        return wait

    def check_stopped(self) -> None:
        """A thread that is stopped inside a system call still shows that call."""
        stopped = self._process.is_stopped(self._process.pid)
        if stopped != self.stopped:
            self.stopped = stopped
            self._waits.clear()
            self._roster.fresh += self._roster.by_state.values()

    def _choose(self, tick: int, threads: list[Thread], cursor: Cursor[Thread], limit: int) -> list[Thread]:
        """Those visited share the time of those skipped, so a limit costs resolution and skews no share."""
        if not 0 < limit < len(threads):
            return threads
        chosen, skipped = cursor.choose(threads, limit)
        boost = (tick, round(self._interval / 1000 * len(skipped) / limit))
        for thread in chosen:
            thread.boosts.append(boost)
        for thread in skipped:
            thread.record_without_stack(tick, SKIPPED)
            if thread.wait:
                self._active.append(thread)
        return chosen

    def _visit(self, tick: int, thread: Thread) -> None:
        wait, copier, roster = thread.wait, thread.copier, self._roster
        state = wait[0] if wait else _NATIVE
        if copier is None:
            thread.record_without_stack(tick, state)
            return
        try:
            copy = copier.take()
        except Unreadable:
            if not self._process.memory.is_alive():
                raise
            thread.record_without_stack(tick, state, CUT)
            if copier.interpreter.has_state(copier.state, thread.serial):
                roster.fresh.append(thread)
            else:
                roster.detach(thread)
            return
        status = copy[2]
        holder = self._holder = status[HOLDER]
        if holder != copier.state:
            if holder not in roster.by_state:
                roster.notice_holder(holder)
        elif status[LOCKED]:
            if wait is None or self._syscall(thread) == RUNNING:
                self._visit_running(tick, thread, copier, copy, _PYTHON)
                return
            state = state._replace(gil=True) if wait is not _GIL_WAIT else state
        if wait is None and copier.interpreter.layout.free_threaded:
            self._visit_running(tick, thread, copier, copy, _PYTHON_WITHOUT_GIL)
            return
        if thread.pending:
            thread.settle()
        thread.record(tick, state, copy, WAITING)
        if thread.walker and thread.walker.placed:
            site = thread.walker.placed[-1][0]
            if wait:
                if wait is not _GIL_WAIT:
                    site.waits = True
                    if not state.gil:
                        thread.learn_haunt(copy)
                if wait.futex:
                    self._notice_futex(thread)
            elif site.waits and not self._process.is_on_cpu(thread.tid):
                thread.restate(tick, _RUNNABLE)  # just woken: its CPU time is not the sleep's
            else:
                roster.thorough = True

    def _visit_running(self, tick: int, thread: Thread, copier: Copier, copy: Copy, state: State) -> None:
        if thread.wait:  # it woke after it was classified
            thread.wait = None
            self._active.append(thread)
        now, mode = time.monotonic_ns(), MOVING
        since, runtime, schedstat = self._progress.get(thread) or (now, thread.runtime, b"")
        if schedstat != thread.schedstat:
            self._progress[thread] = (now, thread.runtime, thread.schedstat)
        elif now - since > _STARVED_AFTER:
            state = _RUNNABLE_WITH_GIL if state.gil else _RUNNABLE
        if self._exact:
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
                mode = HELD
                self.suspensions.append((now, thread.tid, duration))
        pending, status = thread.pending, copy[2]
        pending.append((tick, state, copy, mode))
        calm = copier.interpreter.codes.is_calm(now) and now > self._roster.eager_until
        if copier.interpreter.counts_code:
            calm, self._epoch = calm and status[EPOCH] == self._epoch, status[EPOCH]
        batch = min(_BATCH, int(_STATE_AGE * 1e9) // self._interval - 1)
        if not calm or tick - pending[0][0] >= batch - 1:
            thread.settle()
        busy = thread.runtime - runtime > 0.7 * (now - since) > 0
        if calm and busy and state is _PYTHON and not self._exact and len(self._roster.threads) == 1:
            self._ride(thread, copier, status, tick + batch)
