"""The store's occasional work: compress what has ended, enforce retention, have summaries made."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable

from stackreel.config.errors import StackreelError, explain
from stackreel.daemon import worker
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store import retention
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.closing import close_chunk, remove_leftovers
from stackreel.daemon.store.paths import ChunkFile, find_chunks, list_chunks, list_owners, owner_folder
from stackreel.daemon.store.writing import Store
from stackreel.sampler.records import Gap

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 600
_RETRY_SECONDS = 10
# A clock that jumps ahead by mistake must have time to be put right before it costs any history.
_DISTRUST = 3600 * SECOND


async def close_ended(store: Store) -> None:
    """Compresses each open chunk that the store is not writing."""
    directory = store.settings.directory
    chunks = await asyncio.to_thread(lambda: find_chunks(directory, list_owners(directory)))
    live = {chunk.file for stream in store.streams.values() for chunk in stream.chunks}
    for chunk in chunks:
        if chunk.end is None and chunk not in live:
            await asyncio.to_thread(close_chunk, chunk)


class Housekeeping:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._due = asyncio.Event()
        self._used: dict[int, int] = {}
        self._written: dict[int, int] = {}  # by each stream, when `_used` was measured
        self._unsummarized: set[int] = set()
        store.on_chunk_ended = self._due.set

    def resume(self) -> None:
        """Takes over from the previous daemon, and records the time between the two as a gap."""
        directory, now = self._store.settings.directory, Clock.now()
        ends = {}
        for owner in list_owners(directory):
            folder = owner_folder(directory, owner)
            with contextlib.suppress(OSError):
                remove_leftovers(folder)
                ends[owner] = max(map(_end_of, list_chunks(folder)), default=0)
        for owner, end in ends.items():
            if (
                max(max(ends.values()) - 5 * SECOND, now.wall - self._store.settings.max_age * SECOND)
                < end
                < now.wall
            ):
                gap = Gap(None, end - now.offset, now.monotonic, "the daemon was not recording")
                self._store.stream(owner).gaps.append(gap)

    def used(self, counts: Callable[[int], bool]) -> int:
        """Bytes on disk, of the owners that `counts` accepts."""
        measured = sum(
            size - self._written.get(owner, 0) for owner, size in self._used.items() if counts(owner)
        )
        return measured + sum(
            stream.written for owner, stream in self._store.streams.items() if counts(owner)
        )

    def hurry(self) -> None:
        self._due.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            summarizing = None
            while True:
                self._due.clear()
                pause = min(_LONGEST_PAUSE, max(1, self._store.settings.max_age / 10))
                # Retention comes first as well, since a full disk has no room for the compressed copy.
                for step in (
                    self.enforce_retention,
                    lambda: close_ended(self._store),
                    self.enforce_retention,
                ):
                    try:
                        await step()
                    except OSError as error:
                        log.error("cannot tidy the store: %s", explain(error))
                        pause = min(pause, _RETRY_SECONDS)
                if self._unsummarized and (summarizing is None or summarizing.done()):
                    summarizing = tasks.create_task(self._summarize())
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._due.wait(), pause)

    async def enforce_retention(self) -> None:
        settings, stepped_at, now = self._store.settings, self._store.stepped_at, Clock.now()
        trusted = stepped_at is None or now.monotonic - stepped_at > _DISTRUST
        oldest = now.wall - int(settings.max_age * SECOND) if trusted else 0
        written = {owner: stream.written for owner, stream in self._store.streams.items()}
        room = settings.max_size - self._store.largest_chunk()  # open chunks grow until the next round
        used = await asyncio.to_thread(retention.enforce, settings.directory, oldest, room)
        self._unsummarized.update(owner for owner, size in used.items() if size != self._used.get(owner))
        self._used, self._written = used, written

    async def _summarize(self) -> None:
        while self._unsummarized:
            folder = owner_folder(self._store.settings.directory, self._unsummarized.pop())
            try:
                if await asyncio.to_thread(_lacks_summary, folder):
                    await worker.summarize(folder)
            except (OSError, StackreelError) as error:
                log.error("cannot summarize %s, so queries of it will be slower: %s", folder, error)


def _end_of(chunk: ChunkFile) -> int:
    return os.stat(chunk.path).st_mtime_ns // 1000 if chunk.end is None else chunk.end


def _lacks_summary(folder: str) -> bool:
    return any(chunk.end and not os.path.exists(chunk.summary_path) for chunk in list_chunks(folder))
