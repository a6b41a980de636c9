"""`stackreel record`: the daemon's engine for one process tree, into one file."""

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
import time
from typing import BinaryIO, NamedTuple

import uvloop
from msgspec.structs import replace

from stackreel.config.errors import StackreelError
from stackreel.config.fields import Location
from stackreel.config.loading import load_settings
from stackreel.config.settings import Target
from stackreel.daemon import procfs
from stackreel.daemon.claims import raise_file_limit
from stackreel.daemon.discovery import Discovery
from stackreel.daemon.housekeeping import close_ended
from stackreel.daemon.interpreters import NoSuchProcess, NotPython
from stackreel.daemon.launching import Launcher, likely_interpreter
from stackreel.daemon.recorder import Recorder, plan_of
from stackreel.daemon.store.paths import find_chunks, list_owners
from stackreel.daemon.store.writing import Store
from stackreel.daemon.supervisor import SamplerProcess
from stackreel.sampler.protocol import Drained

# Seconds between scans: short just after a process has appeared, since more tend to follow.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
_GRACE = 5  # seconds for the command to end after SIGTERM, before SIGKILL


class Outcome(NamedTuple):
    processes: int
    seconds: float
    ticks: int
    missed: int
    problems: list[str]
    status: int  # the command's, as a shell would give it; 0 if it was ended for running too long


def record(
    pid: int | None, command: list[str], output: BinaryIO, seconds: float | None, rate: float, exact: bool
) -> Outcome:
    settings = load_settings(preset="profile")
    plan = plan_of(settings.sampling, "record")._replace(rate=rate, exact=exact, budget=0)
    launcher = Launcher(command) if command else None
    raise_file_limit()
    sampler = SamplerProcess(launcher.fork_keeper if launcher else None)
    target = Target(parent=launcher.keeper_pid()) if launcher else Target(pid=pid)

    async def run(folder: str) -> Outcome:
        store = Store(replace(settings.storage, directory=Location(folder)))
        recorder = Recorder(store, plan, sampler)
        session = _Session(recorder, Discovery(recorder, [target], eager=True))
        try:
            await (session.launch(launcher) if launcher else session.attach(pid or 0))
            await session.follow(seconds)
        finally:
            await session.stop()
        await store.close(30)
        if problem := next((stream.problem for stream in store.streams.values() if stream.backlog), None):
            raise StackreelError(f"{problem}; make room in {os.path.dirname(folder)}, or set TMPDIR")
        await close_ended(store)
        for chunk in find_chunks(folder, list_owners(folder)):
            with chunk.open() as file:
                shutil.copyfileobj(file, output)
        output.flush()
        return await session.finish()

    with tempfile.TemporaryDirectory(prefix="stackreel-") as folder:
        return uvloop.run(run(folder))


class _Session:
    def __init__(self, recorder: Recorder, discovery: Discovery) -> None:
        self._recorder, self._discovery = recorder, discovery
        self._loop = asyncio.get_running_loop()
        self._done: asyncio.Future[None] = self._loop.create_future()
        self._root = 0
        self._exit: asyncio.Future[int | None] | None = None  # the wait status of a launched command
        self._sampled: set[int] = set()
        self._problems: dict[str, None] = {}
        self._ticks = self._missed = 0
        self._seconds = 0.0
        self._ticker = self._loop.call_later(1, self._tick)
        recorder.listeners.append(self._count)

    async def attach(self, pid: int) -> None:
        if not (0 < pid < 1 << 31 and procfs.read_stat(pid)):
            raise NoSuchProcess(pid)
        self._root = pid
        await asyncio.gather(self._recorder.drain(), self._discovery.settle(60))
        if not self._recorder.processes:
            await self._discovery.interpreters.identify(pid)  # raises the reason
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            self._loop.add_signal_handler(number, self._end)

    async def launch(self, launcher: Launcher) -> None:
        # Examining an interpreter's binary takes longer than many a script runs.
        prepared = map(self._discovery.interpreters.prepare, likely_interpreter(launcher.command))
        await asyncio.gather(self._recorder.drain(), *prepared)
        await self._discovery.settle(5)
        # The terminal sends these to the command as well, which decides whether they end it.
        for number in (signal.SIGINT, signal.SIGQUIT):
            self._loop.add_signal_handler(number, lambda: None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            self._loop.add_signal_handler(number, self._signal, number)
        self._exit = exit = self._loop.create_future()
        self._root = launcher.go()

        def ended() -> None:
            self._loop.remove_reader(launcher.channel.fileno())
            exit.set_result(launcher.receive())
            self._end()

        self._loop.add_reader(launcher.channel.fileno(), ended)

    async def follow(self, seconds: float | None) -> None:
        began = time.monotonic()
        if seconds:
            self._loop.call_later(seconds, self._end)
        pause, known = _FIRST_PAUSE, 0
        while not self._done.done():
            self._discovery.scan()
            tree = [candidate for candidate in self._discovery.known.values() if candidate.target]
            if not (tree or self._exit):
                break
            self._problems |= {f"pid {c.stat.pid}: {c.problem}": None for c in tree if c.problem}
            pause = _FIRST_PAUSE if len(tree) > known else min(pause * 1.1, _LONGEST_PAUSE)
            known = len(tree)
            await asyncio.wait([self._done], timeout=pause)
        self._seconds = time.monotonic() - began

    async def stop(self) -> None:
        self._discovery.stop()
        await self._recorder.stop()
        self._ticker.cancel()

    async def finish(self) -> Outcome:
        status = 0
        if self._exit and self._exit.done():
            code = os.waitstatus_to_exitcode(self._exit.result() or 0)
            status = code if code >= 0 else 128 - code
        elif self._exit:
            for number in (signal.SIGTERM, signal.SIGKILL):
                self._signal(number)
                await asyncio.wait([self._exit], timeout=_GRACE)
        if not (self._sampled or self._problems or self._exit):
            raise NotPython(self._root)
        return Outcome(
            len(self._sampled), self._seconds, self._ticks, self._missed, [*self._problems], status
        )

    def _end(self) -> None:
        if not self._done.done():
            self._done.set_result(None)

    def _tick(self) -> None:
        self._ticker = self._loop.call_later(1, self._tick)
        self._recorder.tick()

    def _signal(self, number: int) -> None:
        if self._exit and not self._exit.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self._root, number)

    def _count(self, drained: Drained) -> None:
        for report in drained.reports:
            self._ticks += report.ticks
            self._missed += report.missed
            if report.ticks:
                self._sampled.add(report.key)
            if report.problem:
                self._problems[report.problem] = None
