"""One tick of one process, by the cheapest way that still proves what each thread did."""

import os
from bisect import bisect_left
from collections.abc import Callable
from operator import attrgetter

from stackreel.sampler.cpython.copier import EPOCH, LOCKED, SWITCHES, Copy
from stackreel.sampler.cpython.walker import MOVING, WAITING
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.linux.process import Process
from stackreel.sampler.linux.syscalls import RUNNING
from stackreel.sampler.protocol import Plan
from stackreel.sampler.rest import Bell, Rest
from stackreel.sampler.roster import Roster
from stackreel.sampler.round_robin import Cursor
from stackreel.sampler.rounds import Rounds
from stackreel.sampler.states import States
from stackreel.sampler.thread import Thread
from stackreel.sampler.visitor import NATIVE, PYTHON, Visitor

_STATE_AGE = 0.2  # seconds; at the planned rate no thread's state gets older
_POOL = 3.5  # threads that change from one look to the next, from which on rounds save more than they lose
_STIR_LOOKS = 16  # over which that is averaged; a round that a burst set off would make the burst seem longer


class Ticker:
    """`tick` is the full tick, or a short cut that returns to it when in doubt.

    It raises Unreadable or OSError when the process has gone.
    """

    def __init__(self, process: Process, roster: Roster, bell: Bell) -> None:
        self._roster = roster
        self.states = States(process, roster)
        self.visitor = Visitor(process, roster, self.states)
        self.rest = Rest(bell)
        self.rounds = Rounds(0)
        self.tick: Callable[[int], None] = self._full_tick
        self.rests_until = 0  # before this tick, only an alarm can bring news
        self.unseen_ticks = 1  # since waiting threads were last looked at
        self._stir = 0.0
        self._ridden = self._phase = b""  # the copy with which the last ride began, and its lasting start
        self._refresh_cursor = Cursor[Thread](attrgetter("place"))

    def follow(self, plan: Plan, interval: int, round_length: float) -> None:
        self._refresh_ticks = max(1, int(_STATE_AGE * plan.rate) - 1)
        self._refresh_limit = 2 * plan.max_waiting_threads or 1 << 30
        self._next_refresh = self._next_naming = self._last_change = 0
        self.rounds = Rounds(interval)
        self.rounds.length = round_length
        self.visitor.follow(plan, interval)
        self._roster.limit_frames(plan.max_frames)
        self.look_again()

    def look_again(self) -> None:
        """Leaves any short cut, after the roster was changed from outside a tick."""
        self.tick, self.rests_until = self._full_tick, 0
        self.rest.end()

    def end_round(self, tick: int) -> None:
        """A round cannot reach into the next slice."""
        if self.rounds.first >= 0:
            self._roster.fresh = self._close_round(tick, self._roster.changed([]))
            self.look_again()

    def _close_round(self, tick: int, changed: list[Thread]) -> list[Thread]:
        self.unseen_ticks = tick - self.rounds.first
        self.rounds.end(tick, changed)
        return changed

    def _full_tick(self, tick: int) -> None:
        roster, visitor = self._roster, self.visitor
        roster.tick = tick
        refresh = tick >= self._next_refresh
        quiet = refresh and self.rounds.first < 0 and tick - self._last_change >= self._refresh_ticks
        if quiet and not self.rest.set_alarms:
            self.rest.begin(roster.threads)
        changed = roster.changed(visitor.active)
        if roster.stale or (changed and not roster.interpreters):  # or Python has yet to start
            roster.refresh()
            changed, roster.fresh = list(dict.fromkeys(changed + roster.fresh)), []
        if self.rounds.first >= 0:
            self._close_round(tick, changed)
        if refresh:
            changed += self._refresh_states(tick, changed)
            if roster.has_unnamed and tick >= self._next_naming:  # a thread may not live until the drain
                self._next_naming = tick + self._refresh_ticks
                roster.read_names()
        visitor.active, visitor.stand_ins, visitor.holder, visitor.steady = [], [], 0, None
        if changed:
            visitor.sample(tick, changed)
        lone = len(roster.threads) == 1
        if not lone and roster.gated and (late := roster.last_holder(visitor.holder, changed)):
            visitor.sample(tick, late)
            changed += late
        if changed or roster.stale:
            if visitor.locks and visitor.locks.waits:
                visitor.locks.review(changed)
            self._last_change = tick
            if self.rest.set_alarms:
                self.rest.end()
        self.unseen_ticks = 1
        self._stir += (min(len(changed), 2 * _POOL) - self._stir) / _STIR_LOOKS

        if self.rest.set_alarms:
            self.tick, self.rests_until = self._resting_tick, self._next_refresh
        elif (
            visitor.steady and changed == visitor.active == changed[:1] and roster.gated and not roster.stale
        ):
            if lone:
                batch = (
                    visitor.long_batch if self._stays_in_phase(changed[0], visitor.steady) else visitor.batch
                )
                self._ride(changed[0], visitor.steady, tick + batch, lone)
            else:
                self._ride(changed[0], visitor.steady, min(tick + visitor.batch, self._next_refresh), lone)
        elif lone and not visitor.active and not roster.stale:
            self._watch_lone(*roster.threads.values())
        elif self._stir >= _POOL and self.rounds.length > 1 and roster.gated and not roster.stale:
            roster.holder_now()
            if roster.holds_on or (visitor.locks and visitor.locks.is_contended):
                return
            self.rounds.begin(tick, visitor.stand_ins)
            roster.fresh += [thread for thread in visitor.active if thread.wait]  # their turn can wait
            visitor.active = [thread for thread in visitor.active if not thread.wait]
            self.tick = self._running_only

    def _back_to_full(self, tick: int) -> None:
        self.tick = self._full_tick
        self._full_tick(tick)

    def _refresh_states(self, tick: int, changed: list[Thread]) -> list[Thread]:
        """Reads the states that would otherwise get too old, and returns the threads where that is news."""
        threads, ticks = self._roster.by_state.values(), self._refresh_ticks
        period = ticks if self.rest.set_alarms or len(threads) == 1 else ticks // 4 or 1
        self._next_refresh = tick - tick % period + period  # in step with other processes, for warm caches
        oldest, known = self._next_refresh - ticks, set(changed)
        due = [t for t in threads if not oldest <= t.state_tick <= tick and t not in known and not t.hidden]
        if len(due) > period * self._refresh_limit:
            due = self._refresh_cursor.choose(due, period * self._refresh_limit)[0]
        return [thread for thread in due if self.states.has_changed(thread, tick)]

    def _resting_tick(self, tick: int) -> None:
        self._roster.tick = tick  # a thread that is found to have ended was there until now
        if not self.rest.is_undisturbed():
            woken = self._roster.read(self._roster.threads.values())
        elif tick < self.rests_until:
            return
        elif not (woken := self._refresh_states(tick, [])):
            self.rests_until = self._next_refresh
            return
        self._last_change = tick
        self._roster.fresh += woken
        self.look_again()
        self._full_tick(tick)

    def _watch_lone(self, thread: Thread) -> None:
        """The only thread waits. Until the scheduler says that it ran, nothing can have changed."""
        fd, seen, until, pread = thread.schedstat_fd, thread.schedstat, self._next_refresh, os.pread

        def tick(number: int) -> None:
            if number >= until or pread(fd, 64, 0) != seen:
                self._back_to_full(number)

        if fd >= 0:
            self.tick = tick

    def _stays_in_phase(self, thread: Thread, copy: Copy) -> bool:
        """Whether the calls that stood through the ride before last still do. Sets `_phase` to their bytes.

        Code that is new when its process ends cannot be named, so a new phase is decoded soon.
        """
        before, data, earlier = self._phase, copy[0], self._ridden
        stops = [frame[3] for frame in thread.walker.placed] if thread.walker else []
        shared = bisect_left(stops, True, key=lambda stop: not earlier.startswith(data[:stop]))
        self._phase, self._ridden = data[: stops[shared - 1]] if shared else b"", data
        return bool(before) and data.startswith(before)

    def _ride(self, thread: Thread, copy: Copy, until: int, lone: bool) -> None:
        """One thread keeps a CPU busy. While no other runs, a tick is a copy, and without the GIL a state."""
        roster = self._roster
        assert thread.copier
        take, append, switches = thread.copier.take, thread.pending.append, copy[2][SWITCHES]
        phase = self._phase if lone else b""
        epoch = copy[2][EPOCH] if thread.copier.interpreter.counts_code else None

        def tick(number: int) -> None:
            roster.tick = number
            try:
                if number < until and (lone or roster.runs_alone(thread)):
                    copy = take()
                    status = copy[2]
                    if (
                        status[SWITCHES] == switches
                        and epoch in (None, status[EPOCH])
                        and (
                            status[LOCKED]
                            or (thread.seldom_waits(number) and self.states.line(thread) == RUNNING)
                        )
                    ):
                        append(
                            (number, PYTHON, copy, MOVING)
                            if status[LOCKED]
                            else (number, NATIVE, copy, WAITING)
                        )
                        if not copy[0].startswith(phase):
                            thread.settle()
                            self.tick = self._full_tick
                        return
            except Unreadable:  # the full tick can tell the end of a thread from that of the process
                pass
            self._back_to_full(number)

        self.tick = tick

    def _running_only(self, tick: int) -> None:
        """Within a round: the threads that were running, and the one that has the GIL."""
        roster, visitor = self._roster, self.visitor
        holder = roster.holder_now() if tick < self.rounds.next else None
        if tick >= self.rounds.next or roster.holds_on:  # others may be queueing behind a long C call
            self._back_to_full(tick)
            return
        candidates, visitor.active, running = visitor.active, [], []
        if holder:
            roster.tick, candidates = tick, [thread for thread in candidates if thread is not holder]
            self.rounds.leave(holder, tick)
            (roster.fresh if visitor.catch(tick, holder) else candidates).append(holder)
        for thread in candidates:
            self.rounds.leave(thread, tick)
            roster.fresh.append(thread)
            if self.states.line(thread) == RUNNING:
                running.append(thread)
            else:
                thread.skip(tick)
        if running:
            roster.tick = tick
            roster.read(running)
            visitor.sample(tick, running)
            for thread in running:
                if thread.wait:  # it has just stopped, and a wait seen now would stand for too much
                    thread.skip(tick)
