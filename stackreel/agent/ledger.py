"""Who holds and who waits for each lock. A row is written when a hold or a wait ends, so they all balance.

A release is noted before it happens and an acquisition after, so the lock itself keeps two threads from
changing its account at the same time.
"""

from __future__ import annotations

import itertools
from _weakref import ref
from functools import partial
from time import monotonic

from . import wire
from .buffers import CAPACITY, Buffer, Buffers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Row = tuple[float, ...]


class Account:
    """One lock, for as long as it lives."""

    __slots__ = ("holds", "last_holder", "lock", "name", "number", "released_at")

    def __init__(self, lock: ref[Any], number: int) -> None:
        self.lock = lock
        self.number = number
        self.name = ""
        self.holds: list[tuple[Buffer, int, int, float]] = []  # holder, flags, place, start; outermost first
        self.released_at = 0.0
        self.last_holder = 0

    def holder(self) -> int:
        return next((hold[0].tid for hold in self.holds[:1]), 0)


class Request:
    """A call that takes a lock, and has not returned yet."""

    __slots__ = ("account", "busy", "code", "kind", "offset", "owner", "place", "result", "start")

    def __init__(self, kind: int, account: Account, code: object, offset: int, place: int) -> None:
        self.kind = kind
        self.account = account
        self.code = code
        self.offset = offset
        self.place = place
        self.result: int | None = None  # the slot for `acquire`'s answer; other calls cannot fail quietly
        self.busy = False  # the lock was taken when it was asked for
        self.owner = 0
        self.start = monotonic()

    def row(self, flags: int, end: float, owner: int) -> Row:
        return self.kind, flags, self.account.number, self.place, self.start, end, self.owner or owner


class Ledger:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._accounts: dict[int, Account] = {}
        self._held: dict[int, Account] = {}
        self._numbers = itertools.count(1)
        self._since = monotonic()

    def account(self, lock: object) -> Account:
        key = id(lock)
        return self._accounts.get(key) or self._accounts.setdefault(
            key, Account(ref(lock, partial(self._accounts.pop, key)), next(self._numbers))
        )

    def answer(self, buffer: Buffer, request: Request, acquired: bool, depth: int) -> None:
        """`depth` is how many times the thread now holds the lock."""
        now, account = monotonic(), request.account
        # Another thread can take the lock between our look at it and the call.
        passed_on = account.released_at > request.start
        if request.busy or passed_on or not acquired:
            owner = account.last_holder if passed_on or acquired else account.holder()
            self._write(buffer, request.row(0 if acquired else wire.FAILED, now, owner))
        if acquired and request.kind == wire.WAIT:
            if account.holds and (depth == 1 or account.holds[0][0] is not buffer):
                self._abandon(account)
            account.holds.append((buffer, wire.NESTED * bool(account.holds), request.place, now))
            self._held[account.number] = account

    def release(self, buffer: Buffer, account: Account, place: int, depth: int) -> None:
        """`depth` is how many times the lock will still be held."""
        now, holder, holds = monotonic(), buffer, account.holds
        if not holds and not depth:
            # Taken before the watch began, or by a call that was waiting by then.
            holds.append((buffer, wire.UNSTARTED, place, account.released_at or self._since))
        # `Condition.wait` gives up all levels at once, and takes them back as one.
        while holds and (not depth or len(holds) > depth):
            holder, flags, taken_at, start = holds.pop()
            self._write(holder, (wire.HOLD, flags, account.number, taken_at, start, now, place))
        if not depth:
            self._held.pop(account.number, None)
            account.released_at, account.last_holder = now, holder.tid

    def open_rows(self, before: float, now: float) -> Iterator[tuple[Buffer, Row]]:
        """The holds and waits that began before a time and go on."""
        for account in self._held.copy().values():
            if "unlocked" not in repr(account.lock() or "unlocked"):
                for holder, flags, place, start in account.holds[:]:
                    if start < before:
                        yield (
                            holder,
                            (wire.HOLD, flags | wire.UNFINISHED, account.number, place, start, now, 0),
                        )
        for buffer in self._buffers.all.copy():
            for request in buffer.requests[:]:
                owner = request.account.holder()
                if request.start < before and (request.busy or owner not in (0, buffer.tid)):
                    yield buffer, request.row(wire.UNFINISHED, now, owner)

    def forget_dead_locks(self) -> None:
        for account in self._held.copy().values():
            if account.lock() is None:
                self._abandon(account)

    def close(self) -> None:
        self._accounts.clear()
        self._held.clear()

    def _abandon(self, account: Account) -> None:
        """Ends holds whose release was not seen, as when C code made it. They get no length."""
        self._held.pop(account.number, None)
        while account.holds:
            holder, flags, place, start = account.holds.pop()
            self._write(holder, (wire.HOLD, flags | wire.UNFINISHED, account.number, place, start, start, 0))

    def _write(self, buffer: Buffer, row: Row) -> None:
        buffer.events += row
        # A Lock may be released by another thread, even after its holder has ended.
        self._buffers.all[buffer] = None
        if len(buffer.events) > CAPACITY:
            self._buffers.overflow(buffer)
