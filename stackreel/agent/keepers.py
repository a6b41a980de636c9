"""What becomes of call events once they leave a thread's buffer: one class for each mode of `--calls`.

All methods run with the link's lock held, in the agent's thread or in one whose buffer is full.
"""

from __future__ import annotations

from collections import deque
from itertools import chain
from time import monotonic

from . import wire
from .replay import Replay, count_entries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .buffers import Buffer
    from .session import MethodTable, Session

RING_BYTES = 512 << 10  # for each thread: some 30,000 calls
ALL_RINGS_BYTES = 16 << 20

# Timing a call takes about 1 µs. Nothing is muted while that stays under half a percent of a core.
FREE_CALLS_A_SECOND = 5_000
FREE_BURST = 5_000
FREQUENT = 32  # calls within TALLY_SECONDS
TALLY_SECONDS = 2.0
SHORT_SECONDS = 250e-6  # on average; longer ones are muted only until the rest are free
RESTATE_SECONDS = 10.0  # how often a call that goes on and on is reported


class AllCalls:
    """Streams every event."""

    def __init__(self, session: Session, table: MethodTable) -> None:
        self.session = session
        self.table = table
        self._head = session.origin, session.span

    def keep(self, buffer: Buffer, events: Sequence[float]) -> None:
        data = self._pack(events)
        if self.session.link.has_room():
            self.session.define(self.table)
            self.session.link.post(self.session.batch(wire.EVENTS, buffer, data))
        else:
            self.session.dropped += count_entries(data)

    def retire(self, buffer: Buffer) -> None:
        """The buffer's thread has ended."""

    def report(self, now: float, urgent: bool, dump: bool) -> bool:
        """Sends what else is due. True if all that is to be sent from before `now` has been."""
        return True

    def _pack(self, events: Sequence[float]) -> bytes:
        return wire.pack_values(self._head) + wire.pack_values(events)


class RingCalls(AllCalls):
    """Keeps each thread's last batches, each of which begins with a checkpoint."""

    def __init__(self, session: Session, table: MethodTable) -> None:
        super().__init__(session, table)
        self._rings: dict[Buffer, deque[bytes]] = {}
        self._sizes: dict[Buffer, int] = {}
        self._ended: deque[Buffer] = deque()
        self._total = 0

    def keep(self, buffer: Buffer, events: Sequence[float]) -> None:
        batch = self.session.batch(wire.EVENTS, buffer, self._pack(events))
        ring = self._rings.setdefault(buffer, deque())
        ring.append(batch)
        self._resize(buffer, len(batch))
        while self._total > ALL_RINGS_BYTES and self._ended:
            oldest = self._ended.popleft()
            del self._rings[oldest]
            self._total -= self._sizes.pop(oldest) + 1024
        share = RING_BYTES
        if self._total > ALL_RINGS_BYTES:
            share = min(share, ALL_RINGS_BYTES // len(self._rings))
        while len(ring) > 1 and self._sizes[buffer] > share:
            self._resize(buffer, -len(ring.popleft()))

    def retire(self, buffer: Buffer) -> None:
        if buffer in self._rings:
            self._ended.append(buffer)
            self._total += 1024  # the ring and the buffer themselves, which add up when threads are many

    def report(self, now: float, urgent: bool, dump: bool) -> bool:
        if not (dump and self.session.link.has_room()):
            return False
        self.session.define(self.table)
        for ring in self._rings.values():
            for batch in ring:
                self.session.link.post(batch)
        self._rings, self._sizes, self._ended, self._total = {}, {}, deque(), 0
        return True

    def _resize(self, buffer: Buffer, change: int) -> None:
        self._sizes[buffer] = self._sizes.get(buffer, 0) + change
        self._total += change


class LongCalls(AllCalls):
    """Pairs the events here and sends the slow calls. A slow call's callers are slower still."""

    def __init__(self, session: Session, table: MethodTable, mute: Callable[[set[float]], None]) -> None:
        super().__init__(session, table)
        self._mute = mute
        self._muted: set[float] = set()
        # By thread, whose first buffer may only stand in for its own, with the number of the next batch.
        self._replays: dict[int, tuple[Buffer, Replay, int]] = {}
        self._reported: dict[int, tuple[object, float]] = {}  # the innermost slow open call, and when
        self._tally: dict[float, list[float]] = {}  # calls and seconds, by method
        self._tallied_since = self._credited_at = session.started
        self._credit = float(FREE_BURST)

    def keep(self, buffer: Buffer, events: Sequence[float]) -> None:
        _, replay, expected = self._replays.pop(buffer.tid, (None, None, 0))
        if replay is None or expected != buffer.sequence:
            replay = Replay(self._muted)
        try:
            calls = replay.feed(chain(self._head, events), monotonic() + 1)
        except ValueError:  # the process was stopped for so long that its entries' times overflowed
            self.session.dropped += count_entries(wire.pack_values(events))
            return
        self._replays[buffer.tid] = buffer, replay, buffer.sequence + 1
        slow: list[float] = []
        tally, threshold = self._tally, self.session.threshold
        for method, flags, start, end, _ in calls:
            if end - start >= threshold:
                slow += method, flags, start, end
            if counts := tally.get(method):
                counts[0] += 1
                counts[1] += end - start
            else:
                tally[method] = [1, end - start]
        self.session.send_rows(wire.CALLS, self.table, buffer, slow)
        self._charge(len(calls))

    def retire(self, buffer: Buffer) -> None:
        self._replays.pop(buffer.tid, None)
        self._reported.pop(buffer.tid, None)

    def report(self, now: float, urgent: bool, dump: bool) -> bool:
        for buffer, replay, _ in self._replays.values():
            slow = [
                call
                for call in replay.stack
                if now - call[2] >= self.session.threshold and call[0] not in self._muted
            ]
            innermost, when = self._reported.get(buffer.tid, (None, 0.0))
            if slow and (urgent or slow[-1] is not innermost or now - when >= RESTATE_SECONDS):
                self._reported[buffer.tid] = slow[-1], now
                rows: list[float] = []
                for method, flags, start, _ in reversed(slow):
                    rows += method, flags | wire.UNFINISHED, start, now
                self.session.send_rows(wire.CALLS, self.table, buffer, rows)
        return True

    def _charge(self, calls: int) -> None:
        now = monotonic()
        earned = (now - self._credited_at) * FREE_CALLS_A_SECOND
        self._credit, self._credited_at = max(0.0, min(FREE_BURST, self._credit + earned) - calls), now
        if not self._credit and (costly := self._costly(now - self._tallied_since)):
            self._muted |= costly
            self._mute(costly)
            self.session.define(self.table)
            self.session.tell(wire.MUTED, values=[now, *costly])
        if now - self._tallied_since > TALLY_SECONDS:
            self._tally, self._tallied_since = {}, now

    def _costly(self, elapsed: float) -> set[float]:
        """The shortest come first, so a request's outer functions are the last to lose their exact times."""
        frequent = sorted(
            (seconds / count, count, method)
            for method, (count, seconds) in self._tally.items()
            if count >= FREQUENT and method not in self._muted
        )
        excess = sum(count for _, count, _ in frequent) - elapsed * FREE_CALLS_A_SECOND
        costly = set()
        for mean, count, method in frequent[: wire.MAX_VALUES]:
            if mean >= self.session.threshold / 10 or (mean >= SHORT_SECONDS and excess <= 0):
                break
            costly.add(method)
            excess -= count
        return costly
