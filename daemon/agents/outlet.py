"""Moves sessions' records to the store: with the sampler's, or between its drains when there are many."""

import asyncio
from collections.abc import Callable, Iterator

from stackreel.daemon.agents.session import Session
from stackreel.daemon.recorder import Recorder, Watched
from stackreel.daemon.store.blocks import pack_record
from stackreel.daemon.store.writing import MAX_BACKLOG, Store
from stackreel.sampler.records import Kind, Process

_BETWEEN_DRAINS = 0.1  # seconds


class Outlet:
    def __init__(self, recorder: Recorder, store: Store, on_taken: Callable[[Session], None]) -> None:
        self.sessions: dict[Session, Watched] = {}
        self._recorder = recorder
        self._store = store
        self._on_taken = on_taken
        self._writer: asyncio.Task[None] | None = None
        self._unintroduced: set[Session] = set()
        recorder.sources.append(self._with_samples)

    def hurry(self) -> asyncio.Task[None]:
        """The task ends when nothing is left to write."""
        self._writer = self._writer or asyncio.create_task(self._write())
        return self._writer

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()

    def _with_samples(self, fresh: list[int]) -> Iterator[tuple[int, bytes]]:
        for session, watched in self.sessions.items():
            if not self._store.stream(watched.owner).current:
                session.restate()
                self._unintroduced.add(session)
        for owner in self._owners():
            yield owner, self._take(owner)

    async def _write(self) -> None:
        store = self._store
        try:
            while owners := self._owners():
                due = False
                for owner in owners:
                    # Only a drain may begin a chunk, since the sampler must be told to define all anew.
                    chunk = store.stream(owner).current
                    if not chunk or chunk.written >= store.largest_chunk():
                        due = True
                    elif records := self._take(owner):
                        store.add(owner, records)
                await store.flush(owners, _BETWEEN_DRAINS)
                if due:
                    await self._recorder.drain()
                if any(store.stream(owner).problem or store.stream(owner).dropping for owner in owners):
                    await asyncio.sleep(_BETWEEN_DRAINS)
                await asyncio.sleep(0)
        finally:
            self._writer = None

    def _owners(self) -> set[int]:
        return {watched.owner for session, watched in self.sessions.items() if session.has_records}

    def _take(self, owner: int) -> bytes:
        """Leaves the samples half of the backlog, past which the store would drop them too."""
        stream = self._store.stream(owner)
        room = 0 if stream.dropping else MAX_BACKLOG // len(self._store.streams) // 2 - stream.backlog
        parts = []
        for session, watched in list(self.sessions.items()):
            if room > 0 and watched.owner == owner and session.has_records:
                if session in self._unintroduced and watched.key not in self._recorder.processes:
                    named = watched.service, watched.program, watched.python, watched.since.monotonic
                    parts.append(pack_record(Kind.PROCESS, *Process(watched.key, watched.pid, *named)))
                self._unintroduced.discard(session)
                parts.append(session.take(room))
                room -= len(parts[-1])
                # To the back of the line, so that one flood does not starve the owner's other sessions.
                self.sessions[session] = self.sessions.pop(session)
                self._on_taken(session)
        return b"".join(parts)

    def forget(self, session: Session) -> None:
        del self.sessions[session]
        self._unintroduced.discard(session)
