"""Triggers: when a service misbehaves, trace it and save a recording that includes the minutes before."""

import asyncio
import glob
import itertools
import logging
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgpack

from stackreel.config.errors import StackreelError, explain
from stackreel.config.triggers import Trigger
from stackreel.daemon.access import Caller
from stackreel.daemon.query.selection import SECOND, Selection
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.incidents import NoRoom, save_incident
from stackreel.daemon.traces import TraceRequest
from stackreel.sampler.protocol import Drained

if TYPE_CHECKING:
    from stackreel.daemon.service import Daemon

log = logging.getLogger(__name__)

MAX_UNDER_WAY = 16  # incidents of one owner at a time


class Service(NamedTuple):
    """Two users' services of one name are two services."""

    owner: int
    name: str


class CpuWatch:
    """CPU stays above a level if it is above in each tenth of the time, so a short lull is no excuse."""

    def __init__(self, level: float, seconds: float, now: float) -> None:
        self._level, self._seconds = level, seconds
        self._began = now
        self._used: Counter[Service] = Counter()
        self._above_since: dict[Service, float] = {}

    def add(self, used: Counter[Service], now: float) -> dict[Service, float]:
        """Takes microseconds since the last call, and returns the cores of those that have stayed above."""
        self._used.update(used)
        # Drains come about once a second, and with every query.
        if (elapsed := now - self._began) < max(1, self._seconds / 10) - 0.1:
            return {}
        cores = {service: cpu / SECOND / elapsed for service, cpu in self._used.items()}
        above = (service for service in cores if cores[service] > self._level)
        self._above_since = {service: self._above_since.get(service, self._began) for service in above}
        self._began, self._used = now, Counter()
        lasted = (
            service for service, since in self._above_since.items() if now - since > self._seconds - 0.1
        )
        return {service: cores[service] for service in lasted}


class Triggers:
    def __init__(self, daemon: "Daemon") -> None:
        self.under_way: defaultdict[int, set[str]] = defaultdict(set)  # names, by owner
        self._daemon = daemon
        self._services: dict[int, Service] = {}
        self._watches: dict[Trigger, CpuWatch] = {}
        self._quiet_until: dict[tuple[Trigger, Service], float] = {}
        self._saving: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._writing = asyncio.Lock()

    def check(self, drained: Drained) -> None:
        """Called after each drain."""
        daemon, now = self._daemon, time.monotonic()
        # A process that ended in this drain is no longer the recorder's.
        known, self._services = (
            self._services,
            {
                key: Service(watched.owner, watched.service)
                for key, watched in daemon.recorder.processes.items()
            },
        )
        known |= self._services
        self._watches = {
            trigger: self._watches.get(trigger) or CpuWatch(trigger.cpu, trigger.lasting, now)
            for trigger in daemon.settings.triggers
            if trigger.cpu is not None
        }
        for trigger in () if daemon.stopping.is_set() else daemon.settings.triggers:
            for service, reason in self._findings(trigger, drained, known, now):
                wanted = Selection(trigger.service).has_process(0, service.name)
                rested = now >= self._quiet_until.get((trigger, service), 0)
                if wanted and rested and len(self.under_way[service.owner]) < MAX_UNDER_WAY:
                    self._quiet_until[trigger, service] = math.inf
                    name = self._new_name(trigger, service)
                    log.warning("trigger %s: %s %s; recording %s", trigger.title, service.name, reason, name)
                    daemon.spawn(self._record(trigger, service, name))

    def _findings(
        self, trigger: Trigger, drained: Drained, services: dict[int, Service], now: float
    ) -> Iterator[tuple[Service, str]]:
        if trigger.cpu is not None:
            used: Counter[Service] = Counter()
            for report in drained.reports:
                if report.key in services:
                    used[services[report.key]] += report.cpu
            for service, cores in self._watches[trigger].add(used, now).items():
                yield (
                    service,
                    f"has been above {trigger.cpu} of a core for {trigger.lasting}, now {cores:.0%}",
                )
        for key, length in drained.stalls:
            if trigger.stall and length >= trigger.stall * SECOND and key in services:
                yield services[key], f"blocked its event loop for {length // 1000} ms"
        for key, _ in drained.deadlocks:
            if trigger.deadlock and key in services:
                yield services[key], "has a deadlock"

    def _new_name(self, trigger: Trigger, service: Service) -> str:
        """Good for a file and for a trace."""
        safe = re.sub(r"[^\w@-]+", "_", service.name, flags=re.ASCII)[:18]
        stem = f"{trigger.title}-{safe}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        taken = set().union(*self.under_way.values())
        name = next(name for name in names if name not in taken)
        self.under_way[service.owner].add(name)
        return name

    async def _record(self, trigger: Trigger, service: Service, name: str) -> None:
        # As the owner and no admin: nobody else's process gets in, and the limits of [traces] hold.
        caller = Caller(service.owner, admin=False)
        selection = {"service": glob.escape(service.name)}
        fired, ends = Clock.now().wall, time.monotonic() + trigger.duration
        try:
            try:
                self._daemon.traces.start(
                    caller, TraceRequest(trigger.duration, selection, name, trigger.rate)
                )
            except StackreelError as error:
                log.error("%s goes on at the usual rate: %s", name, error)
            # Saved at once as well, in case the host does not outlive the trace.
            await self._save(caller, selection, name, fired, trigger.before)
            await asyncio.sleep(ends - time.monotonic())
            if path := await self._save(caller, selection, name, fired, trigger.before):
                log.info("saved %s", path)
        finally:
            now = time.monotonic()
            self.under_way[service.owner].discard(name)
            self._quiet_until = {key: until for key, until in self._quiet_until.items() if until > now}
            self._quiet_until[trigger, service] = now + trigger.cooldown

    async def _save(
        self, caller: Caller, selection: dict[str, str], name: str, fired: int, before: float
    ) -> str:
        """Keeps less of the time before if the file would not fit under the cap."""
        daemon, until = self._daemon, Clock.now().wall
        try:
            async with self._saving[caller.uid]:
                for seconds in (before, before / 4, before / 16, before / 64):
                    span = {"since": max(0, fired - round(seconds * SECOND)), "until": until}
                    data = msgpack.unpackb(await daemon.run_query(caller, "reel", selection | span, {}))[
                        "data"
                    ]
                    directory, cap = daemon.settings.storage.directory, daemon.settings.incidents.max_size
                    try:
                        async with self._writing:
                            return await asyncio.to_thread(
                                save_incident, directory, caller.uid, name, data, cap
                            )
                    except NoRoom:
                        log.warning("%s does not fit in incidents.max_size with %.3g s before", name, seconds)
        except (OSError, StackreelError) as error:
            log.error("cannot save %s: %s", name, explain(error) if isinstance(error, OSError) else error)
        return ""
