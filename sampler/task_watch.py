"""One process's asyncio tasks (3.11+): listings of those that wait, and the name of the one that runs."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from stackreel.sampler.cpython.code import Site
from stackreel.sampler.cpython.tasks import MAX_TASKS, Suspended, Task, TaskReader
from stackreel.sampler.cpython.walker import Placed
from stackreel.sampler.holders import Scene
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.records import Frame
from stackreel.sampler.slices import Record
from stackreel.sampler.tables import Tables
from stackreel.sampler.wait_records import WaitKind

_SECOND = 1_000_000_000
# Listings come ever more slowly after enrolment, so that a short recording has several too.
_FIRST_PAUSE, _USUAL_PAUSE = _SECOND // 2, 10 * _SECOND
_MAX_DUTY = 5  # a listing on demand is served from the last one until this many times its cost has passed
# While named tasks come and go, each sample is decoded at once, before its task has ended.
_ALERT_FOR = 5 * _SECOND
_LONGEST_LISTING = 5 * _SECOND
_MAX_GROUPS = 500
_MAX_NAMED = 20_000
_MAX_LABEL = 200
_COROUTINE = 0x80  # in co_flags


@dataclass(slots=True)
class _Group:
    count: int
    oldest: int
    serial: int  # of the oldest, which orders those that were first listed together
    task: Task
    name: str = ""


class TaskWatch:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._readers: dict[int, TaskReader] = {}
        self._first_seen: dict[int, int] = {}
        self._named: dict[int, int] = {}  # for the tasks that were given a name: from coroutine to task
        self._groups: list[tuple[tuple[Frame, ...], str, _Group]] = []
        self._count = self._cpu = self._fresh_until = self._listed_at = 0
        self._unwritten: list[tuple[int, int, list[tuple[tuple[Frame, ...], str, _Group]]]] = []
        self._pause = _FIRST_PAUSE

    def _reader(self, interpreter: int) -> TaskReader:
        if interpreter not in self._readers:
            self._readers = {interpreter: TaskReader(self._scene.live, interpreter)}
        return self._readers[interpreter]

    def label(self, thread_state: int, placed: list[Placed], is_latest: bool) -> str:
        """The running task's name; for one that was given none, its coroutine's, as `handle()`.

        Names such as Task-81723 would make every sample differ, and tell nobody anything.
        """
        root = next((each for each in placed if each[0].code.flags & _COROUTINE), None)
        if root is None or not (interpreters := self._scene.roster.interpreters):
            return ""
        reader, name = self._reader(interpreters[0].address), ""
        coroutine = root[1] - interpreters[0].layout.gen_iframe
        with contextlib.suppress(Unreadable):
            if known := self._named.pop(coroutine, 0):
                name = self._name_among(reader, reader.read([known]), coroutine)
            if (
                not name
                and is_latest
                and (name := self._name_among(reader, reader.running(thread_state), coroutine))
            ):
                self._scene.roster.eager_until = time.monotonic_ns() + _ALERT_FOR
        return (name or f"{root[0].code.name}()")[:_MAX_LABEL]

    def _name_among(self, reader: TaskReader, tasks: list[Task], coroutine: int) -> str:
        for task in tasks:
            if task.coroutine == coroutine and (name := reader.given_name(task)):
                if len(self._named) >= _MAX_NAMED:
                    self._named.clear()
                self._named[coroutine] = task.address
                return name
        return ""

    def next_pause(self) -> int:
        pause, self._pause = self._pause, min(2 * self._pause, _USUAL_PAUSE)
        return pause

    def take_listing(self) -> Iterator[None]:
        started, cpu = time.monotonic_ns(), self._scene.process.cpu_time()
        had_tasks = self._count
        if cpu != self._cpu and started >= self._fresh_until:
            try:
                yield from self._list(started)
            except Unreadable:
                return
            finally:
                now = time.monotonic_ns()
                self._fresh_until = now + _MAX_DUTY * (now - started)
            self._cpu = cpu if self._count else 0
            self._listed_at = started
        elif cpu == self._cpu:
            self._listed_at = started  # a process that has not run has the same tasks
        if self._count or had_tasks:
            self._unwritten.append((self._listed_at, self._count, self._groups))

    def _list(self, now: int) -> Iterator[None]:
        roster = self._scene.roster
        # Every callback of an event loop enters a context, so without that there is no task.
        if not self._count and not any(thread.has_entered_a_context for thread in roster.by_state.values()):
            return
        if (
            not roster.interpreters
            or not (reader := self._reader(roster.interpreters[0].address)).is_imported()
        ):
            return
        groups: dict[tuple[tuple[Site, ...], str], _Group] = {}
        first_seen: dict[int, int] = {}
        named: dict[int, int] = {}
        for batch in reader.batches(list(roster.by_state)):
            for each in batch:
                if (identity := hash((each.task.address, each.name))) not in first_seen:
                    since = first_seen[identity] = self._first_seen.get(identity, now)
                    _add(groups, each, since)
                    if not each.serial and len(named) < _MAX_NAMED // 2:
                        named[each.task.coroutine] = each.task.address
            if len(first_seen) >= MAX_TASKS:
                break
            if time.monotonic_ns() - now > _LONGEST_LISTING:
                raise Unreadable("the list of tasks has no end")
            yield
        listed = []
        for (chain, awaits), group in sorted(groups.items(), key=lambda item: -item[1].count)[:_MAX_GROUPS]:
            with contextlib.suppress(Unreadable):
                # The task may have ended, and its name been freed.
                group.name = "".join(map(reader.name, reader.read([group.task.address])))[:_MAX_LABEL]
            listed.append((tuple(site.frame for site in chain), awaits, group))
            yield
        self._groups, self._count, self._first_seen, self._named = listed, len(first_seen), first_seen, named

    def encode(self, process: int, tables: Tables, into: list[Record]) -> None:
        for moment, count, groups in self._unwritten:
            rows = [
                (tables.stack(chain), awaits, g.count, g.oldest // 1000, g.name)
                for chain, awaits, g in groups
            ]
            into.append((WaitKind.TASKS, process, moment // 1000, count, rows))
        self._unwritten.clear()


def _add(groups: dict[tuple[tuple[Site, ...], str], _Group], each: Suspended, since: int) -> None:
    if not each.chain:
        return
    serial = each.serial
    if group := groups.get((each.chain, each.awaits)):
        group.count += 1
        if since < group.oldest or (since == group.oldest and serial < group.serial):
            group.oldest, group.serial, group.task = since, serial, each.task
    elif len(groups) < 8 * _MAX_GROUPS:
        groups[each.chain, each.awaits] = _Group(1, since, serial, each.task)
