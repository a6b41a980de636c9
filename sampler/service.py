"""The sampler's one thread: ticks when they are due, and commands and chores in between."""

import errno
import gc
import select
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import msgpack

from stackreel.sampler.accounts import Accounts
from stackreel.sampler.inbox import Inbox
from stackreel.sampler.inspections import Inspections
from stackreel.sampler.linux.process import ENDED
from stackreel.sampler.protocol import ADMINS, Command, Drain, Drained, Enroll, Plan, Report
from stackreel.sampler.rest import Bell
from stackreel.sampler.schedule import Group, Schedule, fail
from stackreel.sampler.slices import Record
from stackreel.sampler.tables import Tables
from stackreel.sampler.target import Target

# Without drains buffers would grow for ever, so ticks are missed instead, as when the daemon is stopped.
_PARK_AFTER = 10_000_000_000
_SHORT_WAIT = 40_000_000  # a command may wait this long
_FEW_ENDED = 16  # targets

Chore = Iterator[None]  # work in steps of a few hundred microseconds


class Sampler:
    def __init__(self, commands: int, answers: int, progress: memoryview) -> None:
        """`progress` is one integer that the daemon can see: the key of the target being worked on."""
        self._inbox, self._answers, self._progress = Inbox(commands), answers, progress
        self._bell = Bell()
        self._bell.poller.register(commands, select.EPOLLIN)
        self._orders: deque[list[Any]] = deque()
        self._chores: deque[Chore] = deque()
        self._schedule = Schedule(progress, self._bell)
        self._targets: dict[int, Target] = {}
        self._refused: list[Report] = []
        self._tables: dict[int, Tables] = {}
        self._park_at = self._uncollected = 0
        self._inspections = Inspections(self._guarded)
        self._accounts = Accounts()

    def run(self) -> None:
        """Returns when the daemon closes the pipe."""
        groups, chores, inbox = self._schedule.groups, self._chores, self._inbox
        clock, sleep, due_of = time.monotonic_ns, time.sleep, attrgetter("due")
        locks, tasks = self._inspections.locks, self._inspections.tasks
        while True:
            if inbox.has_news and not self._receive():
                return
            if chores:
                self._step()
            now = clock()
            if not groups or now > self._park_at:
                if not chores:
                    inbox.wait(None)
                continue
            group = groups[0] if len(groups) == 1 else min(groups, key=due_of)
            if now < group.due:
                if chores:
                    continue
                if group.due - now > _SHORT_WAIT or (self._bell.alarms and group.rests_until()):
                    self._doze(group, now)
                    if clock() < group.due:
                        continue
                else:
                    sleep((group.due - now) * 1e-9)  # a quarter cheaper than any wait that a pipe can end
                now = clock()
            group.tick(now)
            if now >= locks.due:
                chores.append(locks.start(now))
            if now >= tasks.due:
                chores.append(tasks.start(now))

    def _doze(self, group: Group, now: int) -> None:
        """Waits for the group's tick or a command. While every target rests, ticks pass without a wake-up."""
        until = group.rests_until() if len(self._schedule.groups) == 1 else 0
        if until <= group.ticks + 1 or any(
            not target.ticker.rest.is_undisturbed() for target in group.targets
        ):
            self._inbox.wait((group.due - now) * 1e-9)
            return
        self._bell.listen(max(group.slot_of(until) - now - 1_000_000, 0) * 1e-9)
        group.pass_proved(time.monotonic_ns(), until)

    def _step(self) -> None:
        chore = self._chores.popleft()
        if next(chore, self) is not self:
            self._chores.append(chore)
        self._progress[0] = 0

    def _receive(self) -> bool:
        idle = not self._orders
        self._orders += self._inbox.receive()
        if idle and self._orders:
            self._chores.append(self._obey())
        self._park_at = time.monotonic_ns() + _PARK_AFTER
        return not self._inbox.closed

    def _obey(self) -> Chore:
        while self._orders:
            command, *fields = self._orders[0]
            if command == Command.DRAIN:
                yield from self._drain(Drain(*fields))
            elif command == Command.ENROLL:
                yield from self._enroll(Enroll(*fields))
            elif (target := self._targets.get(fields[0])) and not target.ended:
                self._schedule.remove(target)
                if command == Command.REPLAN:
                    target.plan = Plan(*fields[1])
                    self._schedule.place(target, self._accounts.pace(target))
                else:
                    target.end()
            self._orders.popleft()

    def _guarded(self, target: Target, chore: Chore) -> Chore:
        try:
            self._progress[0] = target.key
            for _ in chore:
                yield
                self._progress[0] = target.key
        except Exception as error:
            fail(target, error)
            self._schedule.remove(target)

    def _enroll(self, order: Enroll) -> Chore:
        self._progress[0] = order.key
        try:
            target = self._targets[order.key] = Target(order, self._bell)
        except OSError as error:
            gone = isinstance(error, ENDED)
            remedy = "raise the daemon's limit" if error.errno == errno.EMFILE else "see docs/install.md"
            problem = "" if gone else f"could not be opened ({error.strerror}); {remedy}"
            self._refused.append(Report(order.key, ADMINS, 0.0, 0, 0, 0, 0, True, problem))
            return
        self._inspections.watch(target)
        yield from self._guarded(target, target.prepare())
        if not target.ended:
            self._schedule.place(target, self._accounts.pace(target))

    def _drain(self, order: Drain) -> Chore:
        started = time.process_time()
        for owner in order.fresh:
            self._tables.pop(owner, None)
        records: dict[int, list[Record]] = defaultdict(list)
        reports, self._refused = self._refused, []
        for target in list(self._targets.values()):
            if target.key in order.tasks:
                yield from self._inspections.list_tasks(target)
            yield from self._guarded(target, self._drain_target(target, records, reports))
            if len(target.roster.threads) > 8 or len(reports) % 8 == 0:
                yield
        stalls = [
            (key, longest) for key, t in self._targets.items() if (longest := t.take_longest_callback())
        ]
        for report in reports:
            if report.ended and (ended := self._targets.pop(report.key, None)):
                self._schedule.remove(ended)
                self._inspections.forget(report.key)
                self._uncollected += 1
        self._schedule.tidy()

        pack = msgpack.Packer().pack
        packed = [
            (owner, b"".join(map(pack, [*self._tables[owner].take_definitions(), *owned])))
            for owner, owned in records.items()
        ]
        full = [owner for owner, tables in self._tables.items() if tables.is_full]
        with open(self._answers, "wb", closefd=False) as answers:
            answers.write(pack(Drained(packed, reports, full, self._inspections.take_deadlocks(), stalls)))
        self._keep_budgets(time.process_time() - started, order.daemon_cpu)
        # Ended targets are cycles, and so old that the collector would take hours to get to them.
        if self._uncollected >= max(_FEW_ENDED, len(self._targets)):
            self._uncollected = 0
            gc.collect()

    def _drain_target(self, target: Target, records: dict[int, list[Record]], reports: list[Report]) -> Chore:
        target.close_slice()
        reports.append(target.report())
        owner = target.take_owner()
        tables = self._tables.get(owner) or self._tables.setdefault(owner, Tables())
        fresh = target.key not in tables.processes
        yield from target.encode(tables, records[owner])
        self._inspections.encode(target, tables, fresh, records[owner])

    def _keep_budgets(self, drain_cost: float, daemon_cpu: float) -> None:
        targets = [target for target in self._targets.values() if not target.ended]
        if self._accounts.charge(targets, drain_cost, daemon_cpu):
            for target in targets:
                if (pace := self._accounts.pace(target)).rate != target.pace.rate:
                    self._schedule.place(target, pace)
                target.pace, target.ticker.rounds.length = pace, pace.round_length
