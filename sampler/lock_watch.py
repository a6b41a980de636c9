"""Follows one process's waits for locks (3.11+). Ticks only note them; those that last are inspected.

A wait on a condition is classified the first few times that its call site is seen, and then ignored.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from stackreel.sampler.agenda import NEVER, Agenda
from stackreel.sampler.contention import Contended, Waiting
from stackreel.sampler.cpython import locks
from stackreel.sampler.cpython.lock_names import find_name
from stackreel.sampler.deadlocks import Deadlocks
from stackreel.sampler.holders import Scene
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.slices import Record
from stackreel.sampler.tables import Tables
from stackreel.sampler.thread import Thread
from stackreel.sampler.wait_records import HELD_KINDS, SITE_DEPTH
from stackreel.sampler.wait_sites import Key, WaitSites

_MILLISECOND = 1_000_000
# How long a wait may have lasted before it is inspected: usually, and while inspections are short of CPU.
_LASTING, _LASTING_IF_STRAINED = 35 * _MILLISECOND, 70 * _MILLISECOND
_SHORTEST_PAUSE, _LONGEST_PAUSE = 30 * _MILLISECOND, 1000 * _MILLISECOND  # between two looks at a holder
_CONTENDED_FOR = 10_000 * _MILLISECOND
_SUSPECT_AFTER = 500 * _MILLISECOND
# A waiter that is woken, loses the race for the lock and sleeps again uses less CPU than this.
_MAX_RETRY_TIME = 300_000
_MAX_NAMES = 512
_MAX_CHECKED = 8  # of a lock's waiters; the longest waiting are the next to get it
_RECENTLY_DEPARTED = 16  # the waits of any others end at the drain


class LockWatch:
    def __init__(
        self,
        scene: Scene,
        agenda: Agenda,
        ask: Callable[[int], None],
        slot: Callable[[], tuple[int, int]],
        family: Callable[[], Iterable[Scene]],
    ) -> None:
        """`ask` has `inspect` called at a given time. `slot` gives this tick's start and error."""
        self.waits: dict[Thread, Waiting] = {}
        self._slot, self._family = slot, family
        self._scene, self._ask, self._agenda = scene, ask, agenda
        self._sites = WaitSites()
        self.deadlocks = Deadlocks(scene, self._sites)
        self._locks: dict[int, Contended] = {}
        self._numbers = itertools.count(1)
        self._names: dict[tuple[int, Key], str] = {}
        self._search_at = NEVER
        self._contended_until = 0

    @property
    def is_contended(self) -> bool:
        """There was contention lately, so waiting threads are worth a look at every tick."""
        return time.monotonic_ns() < self._contended_until

    def notice(self, thread: Thread) -> None:
        """The thread was just sampled asleep on a futex, with another stack than `thread.quiet`."""
        if not thread.walker or not thread.wait or not (frames := thread.walker.frames):
            return
        key, timed = tuple(frames[-SITE_DEPTH:]), thread.wait.state.timed
        if wait := self.waits.get(thread):
            if wait.line == thread.syscall and wait.frames == frames and self._only_retried(wait):
                wait.stirred = NEVER
                return
            self._end(wait)
        site = self._sites.at(key)
        if site.is_known and site.kind not in HELD_KINDS:
            if site.kind != "join" or timed:
                thread.quiet = frames.copy()
            else:
                self._suspect(time.monotonic_ns() + _SUSPECT_AFTER)
            return
        start, interval = self._slot()
        due = site.retry_at
        if site.kind in HELD_KINDS:
            pause = (_LASTING_IF_STRAINED if self._agenda.is_strained else _LASTING) - interval
            due = time.monotonic_ns() + pause if pause > 0 else start
        self.waits[thread] = Waiting(
            thread,
            start,
            interval,
            frames.copy(),
            key,
            site,
            thread.syscall,
            timed,
            thread.runtime,
            time.monotonic_ns(),
            due,
        )
        self._ask(due)

    def _only_retried(self, wait: Waiting) -> bool:
        used, wait.runtime = wait.thread.runtime - wait.runtime, wait.thread.runtime
        return used < _MAX_RETRY_TIME and (
            not wait.thread.changes or wait.thread.changes[-1][4] >= len(wait.frames)
        )

    def review(self, changed: Iterable[Thread]) -> None:
        """Ends the waits of those threads that have moved on."""
        for thread, _ in self._scene.roster.departed[-_RECENTLY_DEPARTED:]:
            if wait := self.waits.get(thread):
                self._end(wait)
        for thread in changed:
            if (wait := self.waits.get(thread)) and wait.line != thread.syscall and not self._is_woken(wait):
                self._end(wait)

    def _is_woken(self, wait: Waiting) -> bool:
        """It has yet to get a CPU, and may then find the lock taken again."""
        thread = wait.thread
        return (
            not thread.wait and thread.runtime == wait.runtime and bool(thread.state and not thread.state.gil)
        )

    def _end(self, wait: Waiting, end: int = 0) -> None:
        del self.waits[wait.thread]
        start, interval = self._slot()
        wait.end, wait.error = (
            max(min(end or start, wait.stirred), wait.start + 1000),
            max(wait.error, interval),
        )
        if lock := wait.lock:
            if lock.stands():
                lock.holds[-1].end = max(lock.holds[-1].end, wait.end)
            lock.due = 0
            if any(not other.end for other in lock.waits):
                self._ask(0)

    def _suspect(self, due: int) -> None:
        self._search_at = min(self._search_at, due)
        self._ask(due)

    def inspect(self) -> Iterator[None]:
        now = time.monotonic_ns()
        self.review(())
        self._scene.live.refresh()
        for wait in [wait for wait in self.waits.values() if wait.due <= now]:
            if not wait.end:
                yield from self._identify(wait)
                yield
        for lock in list(self._locks.values()):
            if lock.due <= now:
                yield from self._follow_holder(lock)
        if self._search_at <= now:
            self._search_at = NEVER
            yield from self.deadlocks.search(self.waits)
        dues = [wait.due for wait in self.waits.values()] + [lock.due for lock in self._locks.values()]
        self._ask(min([self._search_at, *dues]))

    def _identify(self, wait: Waiting) -> Iterator[None]:
        scene, thread, site = self._scene, wait.thread, wait.site
        if site.is_known and site.kind not in HELD_KINDS:
            del self.waits[thread]  # another thread has told what this site is for
            return
        try:
            frames = scene.sampled_frames(thread)
            wanted = locks.wanted(scene.roster.objects, frames, thread.wait.futex if thread.wait else 0)
            seen = thread.schedstat
            if not scene.is_still(thread) or thread.syscall != wait.line:
                raise Unreadable("the thread has run")
            # Had the holder to wait until the lock is named, it could be gone.
            lock = self._join(wait, wanted) if wanted.kind in HELD_KINDS else None
            if lock and lock.due <= time.monotonic_ns():
                yield from self._follow_holder(lock)
            if (name := self._names.get((wanted.subject, wait.key))) is None:
                name = yield from find_name(scene.live, frames, wanted)
                if not name and (thread.schedstat != seen or not scene.is_still(thread)):
                    raise Unreadable("the thread has run")
                if len(self._names) >= _MAX_NAMES:
                    self._names.clear()
                self._names[wanted.subject, wait.key] = name
        except Unreadable:
            if not wait.lock:
                now = time.monotonic_ns()
                if not site.kind:
                    site.put_off(now)
                wait.due = max(site.retry_at, now + min((now - wait.start) // 4, _LONGEST_PAUSE))
            return
        self._sites.learn(wait.key, wanted.kind, name)
        if lock:
            lock.name = lock.name or name
        elif self.waits.get(thread) is wait:
            del self.waits[thread]
            if wanted.kind == "join" and not wait.timed:
                self._suspect(time.monotonic_ns() + _SUSPECT_AFTER)

    def _join(self, wait: Waiting, wanted: locks.Wanted) -> Contended:
        lock = self._locks.get(wanted.target)
        if lock is None or lock.kind != wanted.kind:
            lock = self._locks[wanted.target] = Contended(next(self._numbers), wanted.kind, wanted.target, "")
        elif all(other.end for other in lock.waits):
            lock.held_since = time.monotonic_ns()
        self._contended_until = time.monotonic_ns() + _CONTENDED_FOR
        lock.waits.append(wait)
        lock.due = min(lock.due, lock.followed + _SHORTEST_PAUSE // 4)
        wait.lock, wait.due = lock, NEVER
        return lock

    def _follow_holder(self, lock: Contended) -> Iterator[None]:
        waits = [wait for wait in lock.waits if not wait.end]
        if not waits:
            lock.due = NEVER
            return
        holder, began = lock.holder, time.monotonic_ns()
        if lock.stands() and holder and holder.thread and holder.scene.is_still(holder.thread):
            lock.holds[-1].end = time.monotonic_ns()
        else:
            try:
                again = (
                    holder
                    and holder.thread
                    and lock.kind == "Lock"
                    and holder.scene.confirm(holder.thread, lock.address)
                )
                holder = again or (yield from self._scene.holder(lock.kind, lock.address, self._family()))
            except Unreadable:
                holder = None
            # The proof counts only for waits that were going on. Ticks may notice an end later than this.
            for wait in waits[:_MAX_CHECKED]:
                if not self._scene.is_asleep(wait.thread):
                    wait.stirred = min(wait.stirred, began - 1000)
                elif wait.thread.syscall == wait.line:
                    wait.stirred = NEVER
            if any(not wait.end and wait.stirred == NEVER for wait in waits):
                lock.note(holder, time.monotonic_ns())
        now = lock.followed = time.monotonic_ns()
        held = now - (lock.held_since or now)
        lock.due = now + min(max(held // (8 if lock.holder else 2), _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if held >= _SUSPECT_AFTER and lock.stands() and holder and holder.thread:
            suspect = self.deadlocks.kind_of_wait(holder.thread) in (*HELD_KINDS, "join", "Future")
            if suspect and not all(wait.timed for wait in waits):
                self._search_at = min(self._search_at, now + min(held // 4, 10 * _LONGEST_PAUSE))

    def encode(self, key: int, tables: Tables, fresh: bool, now: int, into: list[Record]) -> None:
        self._sites.encode(key, tables, fresh, into)
        for wait in [wait for wait in self.waits.values() if not wait.thread.schedstat]:
            self._end(wait, now)
        for address, lock in list(self._locks.items()):
            into.append(lock.encode(key, self._scene.process.pid, tables, now))
            if not lock.waits:
                del self._locks[address]
        if self.deadlocks:
            self.deadlocks.encode(key, tables, now, into)
