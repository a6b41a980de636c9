"""Keeps a sampler running, tells it what to watch, and hands its records to the store.

`tick` and the answer to its drain are all that runs while nothing changes, so they are plain
callbacks: a task or a timeout for each would cost more than their work.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from stackreel.config.settings import Sampling
from stackreel.daemon import procfs
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.writing import Store
from stackreel.daemon.supervisor import SamplerProcess
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.protocol import Command, Disenroll, Drain, Drained, Enroll, Plan, Replan, Report

log = logging.getLogger(__name__)

# Counted in ticks, so that time for which the daemon itself was stopped is not held against the sampler.
# Nor is waiting for a CPU: a tick in which it could run counts only as far as it did.
STUCK_TICKS = 5
FIRST_SET_ASIDE = 60  # seconds; it doubles each time
_RETRY_SECONDS = 5


def plan_of(sampling: Sampling, account: str = "") -> Plan:
    return Plan(
        sampling.rate,
        sampling.transition == "block",
        sampling.max_running_threads,
        sampling.max_waiting_threads,
        sampling.max_frames,
        float(sampling.cpu_budget),
        account,
    )


@dataclass(slots=True, eq=False)
class Watched:
    key: int
    pid: int
    start_time: int
    service: str
    program: str
    python: str
    owner: int
    since: Clock
    plan: Plan
    report: Report | None = None
    problem: str = ""
    # Totals since it was enrolled.
    ticks: int = 0
    missed: int = 0
    cpu: int = 0


class Recorder:
    def __init__(self, store: Store, plan: Plan, sampler: SamplerProcess | None = None) -> None:
        self.processes: dict[int, Watched] = {}
        self.plan = plan
        self.restarts = 0
        self.drained_at = Clock.now()
        self.listeners: list[Callable[[Drained], None]] = []
        # Each gives further records for the block being made, and is told which owners begin a chunk.
        self.sources: list[Callable[[list[int]], Iterable[tuple[int, bytes]]]] = []
        self.plan_for: Callable[[Watched], Plan] = lambda _: self.plan
        self.on_ended: Callable[[Watched, float], None] = lambda watched, aside: None
        self.daemon_cpu: Callable[[], float] = lambda: 0.0
        self.sampler: SamplerProcess | None = None
        self._store = store
        self._keys = itertools.count(1)
        self._asked: list[asyncio.Future[None]] | None = None  # who waits for the drain under way
        self._waiting: list[asyncio.Future[None]] = []  # and who for the next
        self._tasks: set[int] = set()
        self._fresh: list[int] = []
        self._untold: set[int] = set()  # owners that began a chunk while the sampler had nothing to do
        self._unproven = False  # a new sampler is drained even if it is idle, to see that it works
        self._overdue = 0.0
        self._sampler_cpu = 0.0  # at the last tick that found it overdue
        self._failures = 0  # of samplers in a row that never answered
        self._start_at = 0.0
        self._strikes: Counter[tuple[int, int]] = Counter()
        self._start(sampler)

    def enroll(self, stat: procfs.Stat, service: str, program: str, runtime: Runtime) -> Watched | None:
        if not self.sampler:
            return None
        key, pid, owner = next(self._keys), stat.pid, procfs.owner_of(stat.pid)
        watched = Watched(
            key, pid, stat.start_time, service, program, runtime.python, owner, Clock.now(), self.plan
        )
        watched.plan = self.plan_for(watched)
        self.processes[key] = watched
        self.sampler.send(
            Command.ENROLL,
            Enroll(key, pid, stat.start_time, service, program, runtime.to_wire(), watched.plan),
        )
        return watched

    def disenroll(self, watched: Watched) -> None:
        if self.sampler:
            self.sampler.send(Command.DISENROLL, Disenroll(watched.key))

    def replan(self) -> None:
        for watched in self.processes.values():
            if self.sampler and (plan := self.plan_for(watched)) != watched.plan:
                watched.plan = plan
                self.sampler.send(Command.REPLAN, Replan(watched.key, plan))

    def tick(self) -> None:
        """To be called once a second."""
        if not self.sampler and time.monotonic() >= self._start_at:
            self._start()
        if self._asked is None:
            self._ask()
        elif self.sampler:
            before, self._sampler_cpu = self._sampler_cpu, self.sampler.cpu_seconds()
            could_run = self._overdue and self.sampler.is_runnable()
            self._overdue += min(self._sampler_cpu - before, 1) if could_run else 1
            if self._overdue >= STUCK_TICKS:
                self._restart(stuck=True)

    async def drain(self, tasks: Iterable[int] = ()) -> None:
        """Returns once all that was sampled up to now is with the store, or is known to be lost."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append(done)
        self._tasks.update(tasks)
        if self._asked is None:
            self._ask()
        await done

    @property
    def healthy(self) -> bool:
        """The sampler answers its drains."""
        return bool(self.sampler) and not (self._failures or self._overdue)

    async def stop(self) -> None:
        for watched in self.processes.values():
            self.disenroll(watched)
        self.on_ended = lambda watched, aside: None
        await self.drain()
        self._start_at = float("inf")
        if sampler := self.sampler:
            self.sampler = None
            sampler.kill()
            sampler.wait(1)
        if self._asked is not None:
            self._finish_drain()

    def _start(self, sampler: SamplerProcess | None = None) -> None:
        try:
            self.sampler = sampler or SamplerProcess()
        except OSError as error:
            log.error("cannot start the sampler: %s", error.strerror)
            self._start_at = time.monotonic() + _RETRY_SECONDS
        else:
            self._unproven = True
            self.sampler.listen(self._answered, lambda: self._restart(stuck=False))

    def _ask(self) -> None:
        self._asked, self._waiting = self._waiting, []
        self._fresh = self._store.begin_block()
        if self.sampler and (self.processes or self._unproven):
            tasks, self._tasks = [*self._tasks], set()
            fresh, self._untold = [*self._untold.union(self._fresh)], set()
            self.sampler.send(Command.DRAIN, Drain(fresh, self.daemon_cpu(), tasks))
        else:
            self._untold.update(self._fresh)
            self._commit(())
            self._finish_drain()

    def _answered(self, answer: Any) -> None:
        drained = Drained._make(answer)
        self._failures, self._unproven = 0, False
        self._commit(drained.records, drained.full)
        reports = [Report._make(report) for report in drained.reports]
        for report in reports:
            if watched := self.processes.get(report.key):
                self._note(watched, report)
        for key, description in drained.deadlocks:
            if watched := self.processes.get(key):
                log.warning("deadlock in %s, pid %d: %s", watched.service, watched.pid, description)
        self._finish_drain()
        for listener in self.listeners:
            listener(drained._replace(reports=reports))

    def _commit(self, records: Iterable[tuple[int, bytes]], full: Container[int] = ()) -> None:
        for source in self.sources:
            records = (*records, *source(self._fresh))
        self.drained_at = self._store.commit(records, full)

    def _note(self, watched: Watched, report: Report) -> None:
        watched.report = report
        watched.problem = report.problem
        watched.ticks += report.ticks
        watched.missed += report.missed
        watched.cpu += report.cpu
        if report.ended:
            del self.processes[watched.key]
            self.on_ended(watched, _RETRY_SECONDS if report.problem else 0)
        elif report.owner != watched.owner:
            watched.owner = report.owner
            self.replan()

    def _finish_drain(self) -> None:
        asked, self._asked, self._overdue = self._asked or [], None, 0
        for done in asked:
            if not done.done():
                done.set_result(None)
        if self._waiting:
            self._ask()

    def _restart(self, stuck: bool) -> None:
        assert self.sampler
        culprit = self.processes.get(self.sampler.kill())
        self.sampler = None
        self.restarts += 1
        what = "was stuck" if stuck else "ended"
        log.error("the sampler %s%s; starting another", what, f" on pid {culprit.pid}" if culprit else "")

        lost, self.processes = self.processes, {}
        self._store.interrupt({watched.owner for watched in lost.values()}, f"the sampler {what}")
        self._start_at = time.monotonic() + min(2**self._failures - 1, 60)
        self._failures += 1
        if self._failures == 1:
            self._start()
        for watched in lost.values():
            watched.problem = ""
            self.on_ended(watched, self._set_aside(watched, stuck, what) if watched is culprit else 0)
        if self._asked is not None:
            self._finish_drain()

    def _set_aside(self, watched: Watched, stuck: bool, what: str) -> float:
        # A sampler that was killed once may just have been passing.
        identity = watched.pid, watched.start_time
        self._strikes[identity] += 2 if stuck else 1
        if self._strikes[identity] < 2:
            return 0
        seconds: int = FIRST_SET_ASIDE * 2 ** min(self._strikes[identity] // 2 - 1, 10)
        watched.problem = (
            f"set aside for {seconds} s because the sampler {what} while reading it;"
            " check it for a hung mount, and report the daemon's log if there is none"
        )
        return seconds
