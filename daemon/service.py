"""The daemon: its parts, the tick that drives them, reloading and stopping."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any

from msgspec.structs import replace

from stackreel.config.errors import StackreelError
from stackreel.config.loading import load_settings, settings_file
from stackreel.config.settings import Settings
from stackreel.daemon import methods, status, worker
from stackreel.daemon.access import Caller, group_id
from stackreel.daemon.agents.director import Agents
from stackreel.daemon.discovery import Discovery
from stackreel.daemon.extras import Extras
from stackreel.daemon.housekeeping import Housekeeping, close_ended
from stackreel.daemon.meter import Meter
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.recorder import Recorder, plan_of
from stackreel.daemon.server import Server
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.paths import list_owners, owner_folder
from stackreel.daemon.store.writing import Store
from stackreel.daemon.systemd import Manager
from stackreel.daemon.traces import Traces
from stackreel.sampler.protocol import ADMINS

log = logging.getLogger(__name__)

TICK = 0.97  # seconds; leaves time to examine a process, so that it is enrolled within one
QUERIES_EACH = 2  # at once, for each user
QUERIES_OF_USERS = 6  # at once, for all who are not admins
_FLUSH_SECONDS = 3
_STOP_SECONDS = 10
_RESERVED_FILES = 40  # for the store, the sampler, discovery and workers


class Daemon:
    def __init__(self, settings: Settings, given_file: str | None, manager: Manager) -> None:
        self.settings = settings
        self.settings_file = settings_file(given_file)
        self.settings_problem = ""
        self.started = Clock.now().wall
        self.stopping = asyncio.Event()
        self.store = Store(settings.storage)
        self.housekeeping = Housekeeping(self.store)
        self.housekeeping.resume()
        self.recorder = Recorder(self.store, plan_of(settings.sampling))
        self.meter = Meter(self.recorder)
        self.traces = Traces(self.recorder, settings.traces, f"{settings.storage.directory}/traces")
        self.agents = Agents(self.recorder, self.store, self.traces, self.meter)
        self.discovery = Discovery(self.recorder, settings.targets)
        self.agents.on_newcomer = self._greet
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.server = Server(lambda request: methods.answer(self, request), max(4, files - _RESERVED_FILES))
        self.server.admin_gid = group_id(settings.daemon.admin_group)
        self.extras = Extras(self)
        self.on_reloaded: list[Callable[[], None]] = [self.extras.follow_settings]
        self._given_file = given_file
        self._manager = manager
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(QUERIES_EACH)
        )
        self._users_turns = asyncio.Semaphore(QUERIES_OF_USERS)
        self._ping_at = 0.0

    async def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self.stopping.set)
        self._loop.add_signal_handler(signal.SIGHUP, self.reload)
        self._tick(time.monotonic())
        self.spawn(self.housekeeping.run())
        self.extras.follow_settings()
        # What runs already should be listed by the time that anybody is told to ask.
        await self.discovery.settle(2)
        self.agents.peers.listen(beside=listener.getsockname())
        self.server.start(listener)
        log.info("recording to %s; listening on %s", self.settings.storage.directory, listener.getsockname())
        self._manager.notify("READY=1")
        on_ready()
        await self.stopping.wait()
        await self._stop()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` until the daemon stops, and logs its failure."""

        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                log.error("a background task failed", exc_info=task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    def reload(self) -> None:
        self._manager.notify("RELOADING=1", f"MONOTONIC_USEC={Clock.now().monotonic}")
        try:
            path = settings_file(self._given_file)
            self._apply(load_settings(path))
        except StackreelError as error:
            self.settings_problem = str(error)
            log.error("keeping the old settings: %s", error)
        else:
            self.settings_file = path
            log.info("reloaded the settings")
        self._manager.notify("READY=1", f"STATUS={self.settings_problem.partition(chr(10))[0]}")

    @contextlib.asynccontextmanager
    async def turn(self, caller: Caller) -> AsyncIterator[None]:
        """Waits until the caller may run another query."""
        async with self._turns[caller.uid], contextlib.nullcontext() if caller.admin else self._users_turns:
            yield

    async def run_query(
        self,
        caller: Caller,
        name: str,
        selection: Mapping[str, Any],
        options: Mapping[str, Any],
        on_progress: Callable[[int, int], None] | None = None,
    ) -> bytes:
        """The packed answer. The choice of folders here is all that keeps users' recordings apart."""
        selected = Selection.from_wire(selection)
        if selected.trace:
            selected = self.traces.narrow(caller, selected)
        listed = [
            watched.key
            for watched in (self.recorder.processes.values() if name in ("tasks", "why") else ())
            if caller.sees(watched.owner) and selected.has_process(watched.pid, watched.service)
        ]
        await self.agents.flush(caller)
        await self.recorder.drain(listed if selected.until is None and selected.at is None else ())
        await self.store.flush(filter(caller.sees, self.store.streams), _FLUSH_SECONDS)
        directory = self.settings.storage.directory
        owners = (list_owners(directory) or [ADMINS]) if caller.admin else [caller.uid]
        folders = [owner_folder(directory, owner) for owner in owners]
        try:
            return await worker.run_query(name, folders, selected.to_wire(), options, on_progress)
        except StackreelError as error:
            if len(selected.pids) == 1 and f"pid {selected.pids[0]}" in str(error) and not selected.trace:
                await status.explain_absence(self, caller, selected.pids[0])
            raise

    def _greet(self) -> None:
        """A process that starts during a trace joins it now, and not after the next scan."""

        async def find_and_assign() -> None:
            await self.discovery.settle(TICK)
            self.agents.assign()

        self.agents.assign()
        self.spawn(find_and_assign())

    def _tick(self, due: float) -> None:
        now = time.monotonic()
        due = max(due + TICK, now + TICK / 2)
        self._timer = self._loop.call_later(due - now, self._tick, due)
        self.recorder.tick()
        self.discovery.scan()
        self.agents.tick()
        self.meter.tick(now)
        if self._manager.ping_seconds and now >= self._ping_at and self.recorder.healthy:
            self._ping_at = now + self._manager.ping_seconds - TICK
            self._manager.notify("WATCHDOG=1")

    def _apply(self, settings: Settings) -> None:
        old = self.settings
        moved = (settings.daemon.socket, settings.storage.directory) != (
            old.daemon.socket,
            old.storage.directory,
        )
        self.settings_problem = (
            "daemon.socket and storage.directory change only at a restart" if moved else ""
        )
        if moved:
            log.warning("%s", self.settings_problem)
        self.settings = settings = replace(
            settings,
            daemon=replace(settings.daemon, socket=old.daemon.socket),
            storage=replace(settings.storage, directory=old.storage.directory),
        )
        self.server.admin_gid = group_id(settings.daemon.admin_group)
        self.store.settings = settings.storage
        self.housekeeping.hurry()
        self.traces.limits = settings.traces
        self.recorder.plan = plan_of(settings.sampling)
        self.recorder.replan()
        self.discovery.retarget(settings.targets)
        for listener in self.on_reloaded:
            listener()

    async def _stop(self) -> None:
        self._manager.notify("STOPPING=1")
        self._loop.add_signal_handler(signal.SIGHUP, lambda: None)
        self.server.stop_listening()
        self.discovery.stop()
        await self.traces.close()
        await self.agents.close()
        await self.recorder.stop()
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()
        await self.store.close(_STOP_SECONDS)
        if any(stream.backlog for stream in self.store.streams.values()):
            log.error("the last records could not be written")
        try:
            await asyncio.wait_for(close_ended(self.store), _STOP_SECONDS)
        except OSError as error:
            log.error("the next start will compress what is left: %s", error)
        log.info("stopped")
