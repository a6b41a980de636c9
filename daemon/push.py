"""Sends the store's profiles to Pyroscope. It only reads the store, so an outage cannot touch recording.

DIRECTORY/push says how far it has come. After an outage or a restart it goes on from there.
"""

import asyncio
import functools
import logging
import random
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from stackreel.config.errors import StackreelError, explain
from stackreel.config.push import Push
from stackreel.daemon.access import DAEMON
from stackreel.daemon.pyroscope import Pyroscope, Refused, Unavailable
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.closing import write_whole

if TYPE_CHECKING:
    from stackreel.daemon.service import Daemon

log = logging.getLogger(__name__)

WINDOW = 15  # seconds in a profile, as in the scrapes that Pyroscope's own agents make
MAX_BACKOFF = 120
_LONGEST_READ = 600 * SECOND
_SETTLE = SECOND  # until a window's last samples are surely in the store


class Position(NamedTuple):
    """Profiles are sent in this order. Everything up to the cursor's position has been dealt with."""

    start: int
    service: str = ""
    mode: str = ""
    piece: int = 0


class _Answer(msgspec.Struct):
    profiles: list[tuple[int, str, str, int, bytes | None]]
    until: int


class Pusher:
    def __init__(self, daemon: "Daemon") -> None:
        self.problem = ""
        self._daemon = daemon
        self._path = f"{daemon.settings.storage.directory}/push"
        # Its own thread: one that a dead network holds must be none that the store needs.
        self._thread = ThreadPoolExecutor(1, "push")
        self._cursor = Position(0)
        self._saved: Position | None = None
        self._pending: deque[tuple[Position, bytes | None]] = deque()
        self._read_until = 0

    async def run(self, settings: Push) -> None:
        server = Pyroscope(settings)
        window = min(WINDOW, int(settings.interval)) * SECOND
        await self._in_thread(self._load)
        failures = 0
        while True:
            try:
                pause = await self._advance(settings, server, window)
            except (Unavailable, StackreelError, OSError) as error:
                self._complain(settings, explain(error) if isinstance(error, OSError) else str(error))
                failures += 1
                pause = min(MAX_BACKOFF, 2.0 ** min(failures, 10)) * random.uniform(0.5, 1)
                pause = max(pause, min(getattr(error, "retry_after", 0), 5 * MAX_BACKOFF))
            else:
                failures = 0
            await asyncio.sleep(pause)

    async def _advance(self, settings: Push, server: Pyroscope, window: int) -> float:
        """Sends what is next, and returns the seconds until there is more."""
        now = Clock.now().wall
        due = (now - _SETTLE) // window * window
        # With a margin, so that a profile does not grow too old while it is on its way.
        oldest = (now - int(settings.max_age * 0.95 * SECOND)) // window * window + window
        await self._in_thread(self._skip_to, oldest, now)
        if not self._pending and self._cursor.start < due:
            since = self._cursor.start
            span = {"since": since, "until": min(due, (since + _LONGEST_READ) // window * window)}
            options = {"window": window, "services": settings.services}
            packed = await self._daemon.run_query(DAEMON, "pyroscope", span, options)
            answer = msgspec.msgpack.decode(packed, type=_Answer)
            profiles = ((Position(*profile[:4]), profile[4]) for profile in answer.profiles)
            self._pending.extend(profile for profile in profiles if profile[0] > self._cursor)
            self._read_until = answer.until
        had_any = bool(self._pending)
        await self._in_thread(self._send_pending, server)
        if had_any and self.problem:
            log.info("pushing to %s works again", settings.url)
            self.problem = ""
        return 0 if self._cursor.start < due else settings.interval - (Clock.now().wall - now) / SECOND

    def _complain(self, settings: Push, reason: str) -> None:
        problem = f"cannot push to {settings.url}: {reason}"
        if problem[:100] != self.problem[:100]:
            log.error("%s; recording goes on, and up to %s will be sent later", problem, settings.max_age)
        self.problem = problem

    async def _in_thread(self, work: Callable[..., None], *arguments: Any) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, functools.partial(work, *arguments))

    # The rest runs in that thread.

    def _load(self) -> None:
        """What was read under other settings is read again."""
        self._pending.clear()
        self._read_until = 0
        if self._cursor.start:
            return
        self._cursor = Position(Clock.now().wall)
        try:
            self._saved = self._cursor = msgspec.json.decode(Path(self._path).read_bytes(), type=Position)
        except FileNotFoundError:
            self._save()
        except (OSError, msgspec.DecodeError) as error:
            log.error("pushing begins from now, since %s is unreadable: %s", self._path, error)

    def _skip_to(self, oldest: int, now: int) -> None:
        if self._cursor.start > now:  # the clock was set back
            self._pending.clear()
            self._cursor, self._read_until = Position(now), 0
        elif self._cursor.start < oldest:
            log.warning("%d s were not pushed within push.max_age", (oldest - self._cursor.start) // SECOND)
            self._cursor = Position(oldest)
            while self._pending and self._pending[0][0] < self._cursor:
                self._pending.popleft()

    def _send_pending(self, server: Pyroscope) -> None:
        try:
            while self._pending:
                position, profile = self._pending[0]
                if position.start != self._cursor.start:
                    self._save()
                try:
                    if profile is None:
                        raise Refused("it is too large")
                    server.send(position.service, position.mode, profile)
                except Refused as error:
                    log.error("a %s profile of %s is not pushed: %s", position.mode, position.service, error)
                self._cursor = self._pending.popleft()[0]
            self._cursor = max(self._cursor, Position(self._read_until))
        finally:
            server.close()
            self._save()

    def _save(self) -> None:
        if self._cursor != self._saved:
            try:
                write_whole(self._path, [msgspec.json.encode(self._cursor)])
                self._saved = self._cursor
            except OSError as error:
                log.error("a restart may push some profiles twice: %s", explain(error))
