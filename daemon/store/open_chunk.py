"""The file of a chunk that is being written, and the bytes that are yet to reach it."""

import asyncio
import contextlib
import os
from typing import Any

import aiofiles
from aiofiles.threadpool.binary import AsyncFileIO

from stackreel.daemon.store.closing import sync_folder
from stackreel.daemon.store.disk import DiskThread
from stackreel.daemon.store.paths import ChunkFile


class OpenChunk:
    def __init__(self, file: ChunkFile, ends_at: int, disk: DiskThread) -> None:
        self.file = file
        self.ends_at = ends_at
        self.ended = False
        self.unwritten = bytearray()
        self.written = 0
        self._synced = 0
        self._disk: Any = disk
        self._output: AsyncFileIO | None = None

    async def write(self) -> None:
        """After a failure the same bytes go to the same place again, so a retry leaves no trace."""
        try:
            if self._output is None:
                self._output = await aiofiles.open(
                    self.file.path, "wb", buffering=0, opener=self._open, loop=self._disk
                )
            count = await self._output.write(bytes(self.unwritten))
        except OSError:
            await self._close_output()
            raise
        self.written += count
        del self.unwritten[:count]

    async def sync(self) -> None:
        if self.written != self._synced:
            await asyncio.to_thread(self._sync)

    async def close(self) -> None:
        await self._close_output()
        await self.sync()

    def _open(self, path: str, flags: int) -> int:
        os.makedirs(self.file.folder, 0o700, exist_ok=True)
        descriptor = os.open(path, flags & ~os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        os.lseek(descriptor, self.written, os.SEEK_SET)
        return descriptor

    def _sync(self) -> None:
        written = self.written
        try:
            with open(self.file.path, "rb", buffering=0) as file:
                os.fdatasync(file)
            if not self._synced:
                sync_folder(self.file.folder)
            self._synced = written
        except OSError:  # someone deleted the file, or the disk has lost part of it
            self.ends_at = 0

    async def _close_output(self) -> None:
        output, self._output = self._output, None
        if output:
            with contextlib.suppress(OSError):
                await output.close()
