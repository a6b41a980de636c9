"""Streams blocks to each owner's open chunk.

Making a block never waits for the disk. Blocks that cannot be written yet stay in memory, up to a
limit, and are tried again at each commit. Past the limit they are dropped and a gap takes their place.
"""

import asyncio
import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import TYPE_CHECKING, NamedTuple

import aiofiles

from stackreel.config.settings import Storage
from stackreel.daemon.store.blocks import Clock, pack_block, pack_header, pack_record
from stackreel.daemon.store.paths import ChunkFile, owner_folder
from stackreel.sampler.records import Gap, Kind

if TYPE_CHECKING:
    from aiofiles.threadpool.binary import AsyncFileIO

log = logging.getLogger(__name__)

SECOND = 1_000_000
SYNC_INTERVAL = 25 * SECOND
MAX_CHUNK_SIZE = 16 << 20
MAX_BACKLOG = 4 << 20  # bytes, shared equally among owners
_CLOCK_STEP = SECOND // 10


class Loss(NamedTuple):
    start: int  # wall time
    end: int
    reason: str


def sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class OpenChunk:
    def __init__(self, file: ChunkFile, ends_at: int) -> None:
        self.file = file
        self.ends_at = ends_at
        self.ended = False
        self.unwritten = bytearray()
        self.written = 0
        self._synced = 0
        self._output: AsyncFileIO | None = None

    async def write(self) -> None:
        """After a failure the same bytes go to the same place again, so a retry leaves no trace."""
        try:
            if self._output is None:
                self._output = await aiofiles.open(self.file.path, "wb", buffering=0, opener=self._open)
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


class Stream:
    """One owner's chunks that are not yet complete on disk."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.chunks: deque[OpenChunk] = deque()
        self.current: OpenChunk | None = None
        self.gaps: deque[Gap] = deque(maxlen=64)  # for the next block
        self.dropping: Gap | None = None
        self.problem = ""
        self.written = 0
        self.writer: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> int:
        return sum([len(chunk.unwritten) for chunk in self.chunks])

    def end_chunk(self) -> None:
        if self.current:
            self.current.ended = True
            self.current = None


class Store:
    """Each drain calls `begin_block` before it asks the sampler, and `commit` with the answer."""

    def __init__(self, settings: Storage) -> None:
        self.settings = settings
        self.streams: dict[int, Stream] = {}
        self.losses: deque[tuple[int, Loss]] = deque(maxlen=256)  # the latest, each with its owner
        self.stepped_at: int | None = None  # monotonic time of the wall clock's latest step
        self.on_chunk_ended: Callable[[], None] = lambda: None
        self._began = self._previous = Clock.now()
        self._sync_at = self._began.monotonic + SYNC_INTERVAL
        self._syncing: asyncio.Task[None] | None = None

    def stream(self, owner: int) -> Stream:
        if owner not in self.streams:
            self.streams[owner] = Stream(owner_folder(self.settings.directory, owner))
        return self.streams[owner]

    def begin_block(self) -> list[int]:
        """Ends the chunks that are due. Returns the owners whose next records must define all they use."""
        self._began = now = Clock.now()
        if abs(step := now.offset - self._previous.offset) > _CLOCK_STEP:
            self._note_step(step)
        fresh = []
        for owner, stream in self.streams.items():
            chunk = stream.current
            if chunk and (now.wall >= chunk.ends_at or chunk.written >= self.largest_chunk()):
                stream.end_chunk()
            if stream.dropping and not stream.backlog:
                stream.gaps.append(stream.dropping._replace(end=self._previous.monotonic))
                stream.dropping = None
            if not (stream.current or stream.dropping):
                fresh.append(owner)
        return fresh

    def commit(self, records: Iterable[tuple[int, bytes]], full: Container[int] = ()) -> Clock:
        monotonic = Clock.now().monotonic
        clock = Clock(monotonic, monotonic + self._began.offset)
        for owner, packed in records:
            if packed:
                self._append(owner, clock, packed)
        for owner, stream in self.streams.items():
            if stream.gaps:
                self._append(owner, clock, b"")
            if owner in full:
                stream.end_chunk()
            if stream.chunks and not stream.writer and (stream.chunks[0].unwritten or stream.chunks[0].ended):
                stream.writer = asyncio.create_task(self._write(stream))
        self._previous = self._began
        if monotonic >= self._sync_at and not self._syncing:
            self._sync_at = monotonic + SYNC_INTERVAL
            self._syncing = asyncio.create_task(self._sync())
        return clock

    def add(self, owner: int, records: bytes) -> None:
        """A block between two drains. The owner's chunk must have begun."""
        monotonic, stream = Clock.now().monotonic, self.streams[owner]
        self._append(owner, Clock(monotonic, monotonic + self._began.offset), records)
        stream.writer = stream.writer or asyncio.create_task(self._write(stream))

    def interrupt(self, owners: Iterable[int], reason: str) -> None:
        """The sampler's records since the last commit are lost, and so are its definitions."""
        for stream in self.streams.values():
            stream.end_chunk()
        now = Clock.now().monotonic
        for owner in owners:
            self.stream(owner).gaps.append(Gap(None, self._previous.monotonic, now, reason))
        self._previous = Clock(now, now + self._previous.offset)

    async def flush(self, owners: Iterable[int], seconds: float) -> None:
        """Waits, for `seconds` at most, until what was committed is in the files."""
        streams = [self.streams[owner] for owner in owners if owner in self.streams]
        if writers := [stream.writer for stream in streams if stream.writer]:
            await asyncio.wait(writers, timeout=seconds)

    async def close(self, seconds: float) -> None:
        await self.flush(self.streams, seconds / 2)
        self.begin_block()
        self.commit((), full=self.streams)
        await self.flush(self.streams, seconds / 2)

    def largest_chunk(self) -> int:
        return min(MAX_CHUNK_SIZE, self.settings.max_size // 16)

    def _note_step(self, step: int) -> None:
        log.warning("the wall clock was stepped by %+.1f s", step / SECOND)
        self.stepped_at = self._began.monotonic
        end = self._previous.monotonic
        for stream in self.streams.values():
            if stream.current and step > 0:
                stream.gaps.append(Gap(None, end - step, end, "the clock was stepped, or the host slept"))
            stream.end_chunk()

    def _append(self, owner: int, clock: Clock, records: bytes) -> None:
        stream = self.stream(owner)
        if stream.dropping:
            return
        if stream.backlog > MAX_BACKLOG // len(self.streams):
            log.error("dropping records until %s can be written", stream.folder)
            stream.dropping = Gap(
                None, self._previous.monotonic, 0, stream.problem or "the disk was too slow"
            )
            stream.end_chunk()
            return
        # The block's first slot can begin a little before the previous drain.
        start = self._previous.monotonic - SECOND
        for gap in stream.gaps:
            records = pack_record(Kind.GAP, *gap) + records
            self.losses.append((owner, Loss(gap.start + clock.offset, gap.end + clock.offset, gap.reason)))
            start = min(start, gap.start)
        stream.gaps.clear()
        if not (chunk := stream.current):
            length = max(1, int(min(self.settings.chunk_duration, self.settings.max_age) * SECOND))
            file = ChunkFile(stream.folder, max(0, start + clock.offset))
            chunk = stream.current = OpenChunk(file, (clock.wall // length + 1) * length)
            stream.chunks.append(chunk)
            records = pack_header(os.uname().nodename) + records
        block = pack_block(clock, records, chunk.file.start)
        chunk.unwritten += block
        stream.written += len(block)

    async def _write(self, stream: Stream) -> None:
        try:
            while stream.chunks:
                chunk = stream.chunks[0]
                if chunk.unwritten:
                    await chunk.write()
                elif chunk.ended:
                    await chunk.close()
                    stream.chunks.popleft()
                    self.on_chunk_ended()
                else:
                    break
        except OSError as error:
            if not stream.problem:
                log.error("cannot write to %s: %s; trying again each second", stream.folder, error.strerror)
            stream.problem = f"the store cannot be written: {error.strerror}"
        else:
            if stream.problem:
                log.info("writing to %s again", stream.folder)
                stream.problem = ""
        finally:
            stream.writer = None

    async def _sync(self) -> None:
        """Runs beside the writers, since a sync that takes seconds must not hold up the next block."""
        try:
            for chunk in [chunk for stream in self.streams.values() for chunk in stream.chunks]:
                await chunk.sync()
        finally:
            self._syncing = None
