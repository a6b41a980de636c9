"""Streams blocks to each owner's open chunk.

Making a block never waits for the disk. Blocks that cannot be written yet stay in memory, up to a
limit, and are tried again at each commit. Past the limit they are dropped and a gap takes their place.
"""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from stackreel.config.settings import Storage
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.blocks import Clock, pack_block, pack_header, pack_record
from stackreel.daemon.store.disk import DiskThread
from stackreel.daemon.store.open_chunk import OpenChunk
from stackreel.daemon.store.paths import ChunkFile, owner_folder
from stackreel.sampler.records import Gap, Kind

log = logging.getLogger(__name__)

SYNC_INTERVAL = 25 * SECOND
MAX_CHUNK_SIZE = 16 << 20
MAX_BACKLOG = 4 << 20  # bytes, shared equally among owners
_SLOW = 3 * SECOND
_TOO_SLOW = "the store's disk is too slow"
_CLOCK_STEP = SECOND // 10


class Loss(NamedTuple):
    start: int  # wall time
    end: int
    reason: str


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
        self.behind_since = 0  # monotonic; 0 while the writer keeps up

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
        self.disk = DiskThread()
        self._flushing = 0
        self._began = self._previous = Clock.now()
        self._sync_at = self._began.monotonic + SYNC_INTERVAL
        self._syncing: asyncio.Task[None] | None = None

    def stream(self, owner: int) -> Stream:
        if owner not in self.streams:
            self.streams[owner] = Stream(owner_folder(self.settings.directory, owner))
        return self.streams[owner]

    def begin_block(self) -> list[int]:
        """Ends the chunks that are due. Returns the owners whose next records must define all they use."""
        self.disk.collect()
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
        monotonic = time.monotonic_ns() // 1000
        clock = Clock(monotonic, monotonic + self._began.offset)
        for owner, packed in records:
            if packed:
                self._append(owner, clock, packed)
        steady = not self._flushing
        for owner, stream in self.streams.items():
            if stream.gaps:
                self._append(owner, clock, b"")
            if owner in full:
                stream.end_chunk()
            if stream.writer or stream.problem or len(stream.chunks) > 1:
                steady = False
                stream.behind_since = stream.behind_since or monotonic
                if monotonic - stream.behind_since > _SLOW:
                    stream.problem = stream.problem or _TOO_SLOW
            if stream.chunks and not stream.writer and (stream.chunks[0].unwritten or stream.chunks[0].ended):
                stream.writer = asyncio.create_task(self._write(stream))
        self.disk.patient = steady
        self._previous = self._began
        if monotonic >= self._sync_at and not self._syncing:
            self._sync_at = monotonic + SYNC_INTERVAL
            self._syncing = asyncio.create_task(self._sync())
        return clock

    def add(self, owner: int, records: bytes) -> None:
        """A block between two drains. The owner's chunk must have begun."""
        monotonic, stream = Clock.now().monotonic, self.streams[owner]
        self._append(owner, Clock(monotonic, monotonic + self._began.offset), records)
        self.disk.collect()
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
            self.disk.collect()
            self._flushing += 1
            try:
                await asyncio.wait(writers, timeout=seconds)
            finally:
                self._flushing -= 1

    async def close(self, seconds: float) -> None:
        await self.flush(self.streams, seconds / 2)
        self.begin_block()
        self.commit((), full=self.streams)
        await self.flush(self.streams, seconds / 2)
        self.disk.close()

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
            stream.dropping = Gap(None, self._previous.monotonic, 0, stream.problem or _TOO_SLOW)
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
            chunk = stream.current = OpenChunk(file, (clock.wall // length + 1) * length, self.disk)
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
            stream.behind_since = 0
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
