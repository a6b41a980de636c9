"""Fits the watching of locks and tasks into the sampler: when each runs, and what it may cost."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping

from stackreel.sampler.agenda import Agenda
from stackreel.sampler.holders import Scene
from stackreel.sampler.lock_watch import LockWatch
from stackreel.sampler.slices import Record
from stackreel.sampler.tables import Tables
from stackreel.sampler.target import Target
from stackreel.sampler.task_watch import TaskWatch

# Of the CPU budget. Whatever they use lowers the rate like any other cost.
_LOCKS_PART, _TASKS_PART = 0.3, 0.15
_MAX_FAMILY = 256

Chore = Iterator[None]


class Inspections:
    def __init__(self, guarded: Callable[[Target, Chore], Chore]) -> None:
        self.locks, self.tasks = Agenda(_LOCKS_PART), Agenda(_TASKS_PART)
        self._guarded = guarded
        self._watched: dict[int, _Watched] = {}

    def watch(self, target: Target) -> None:
        if target.runtime.layout.version >= (3, 11):
            self._watched[target.key] = _Watched(target, self, self._watched)

    def run(self, target: Target, work: Chore) -> Chore:
        """Once the target has ended its descriptors are closed, and the work must not go on."""
        steps = self._guarded(target, work)
        while not target.ended and next(steps, self) is not self:
            yield

    def list_tasks(self, target: Target) -> Chore:
        if watched := self._watched.get(target.key):
            yield from self.run(target, watched.tasks.take_listing())

    def encode(self, target: Target, tables: Tables, fresh: bool, into: list[Record]) -> None:
        if watched := self._watched.get(target.key):
            watched.locks.encode(target.key, tables, fresh, target.recorded_until, into)
            watched.tasks.encode(target.key, tables, into)

    def take_deadlocks(self) -> list[tuple[int, str]]:
        news = []
        for key, watched in self._watched.items():
            while watched.locks.deadlocks.news:
                news.append((key, watched.locks.deadlocks.news.pop(0)))
        return news

    def forget(self, key: int) -> None:
        if watched := self._watched.pop(key, None):
            self.locks.forget(watched.inspect_locks)
            self.tasks.forget(watched.list_tasks)


class _Watched:
    def __init__(self, target: Target, inspections: Inspections, others: Mapping[int, "_Watched"]) -> None:
        self._target, self._inspections, self._others = target, inspections, others
        self._scene = Scene(target.process, target.roster)
        ask = functools.partial(inspections.locks.ask, self.inspect_locks)
        self.locks = LockWatch(self._scene, inspections.locks, ask, self._slot, self._family)
        self.tasks = TaskWatch(self._scene)
        target.ticker.visitor.locks, target.roster.label_task = self.locks, self.tasks.label
        self._ask_for_listing()

    def _slot(self) -> tuple[int, int]:
        if cadence := self._target.cadence:
            unseen = cadence.interval * self._target.ticker.unseen_ticks
            return cadence.slot - (cadence.interval + unseen) // 2, unseen
        return time.monotonic_ns(), 0

    def _family(self) -> Iterator[Scene]:
        """Another owner's stacks must never reach this owner's records."""
        target = self._target
        for other in list(self._others.values())[-_MAX_FAMILY:]:
            kin = other._target
            if (
                kin is not target
                and not kin.ended
                and (kin.owner, kin.service) == (target.owner, target.service)
            ):
                yield other._scene

    def inspect_locks(self) -> Chore:
        work = self._inspections.run(self._target, self.locks.inspect())
        return self._inspections.locks.charge(work, self._target.plan)

    def list_tasks(self) -> Chore:
        yield from self._inspections.tasks.charge(
            self._inspections.list_tasks(self._target), self._target.plan
        )
        self._ask_for_listing()

    def _ask_for_listing(self) -> None:
        if not self._target.ended:
            self._inspections.tasks.ask(self.list_tasks, time.monotonic_ns() + self.tasks.next_pause())
