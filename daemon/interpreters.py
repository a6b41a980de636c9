"""Tells which interpreter a process runs, without holding up the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from stackreel.config.errors import StackreelError
from stackreel.sampler.cpython.finder import (
    WORKER_SECONDS,
    Finder,
    NoPermission,
    NoSuchProcess,
    NotPython,
    UnknownVersion,
    reject_small,
)
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.linux.process import living_thread

__all__ = ["Interpreters", "NoPermission", "NoSuchProcess", "NotPython", "UnknownVersion"]


class Interpreters:
    def __init__(self) -> None:
        self._finder = Finder()
        # A target's file system can hang, so the threads that write chunks are not used for this.
        self._threads = ThreadPoolExecutor(4, "identify")

    async def prepare(self, program: str) -> None:
        """Examines a binary before it is started, so that `identify` is quick then."""
        await asyncio.get_running_loop().run_in_executor(self._threads, self._finder.prepare, program)

    async def identify(self, pid: int) -> Runtime:
        """Raises NoSuchProcess, NoPermission, NotPython or UnknownVersion."""
        pid = living_thread(pid)
        reject_small(pid)
        found = asyncio.get_running_loop().run_in_executor(self._threads, self._finder.find, pid)
        try:
            return await asyncio.wait_for(found, 2 * WORKER_SECONDS)
        except TimeoutError:
            raise StackreelError(f"the files of pid {pid} cannot be read in time; check its mounts") from None
