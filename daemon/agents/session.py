"""Checks what an agent says about one session, and turns it into records. No I/O.

A batch costs the same few steps however many events it has: its frame is checked here, and each event by
the query that reads it, in a process without privileges.
"""

from collections import deque
from collections.abc import Callable

from stackreel.daemon.agents import wire
from stackreel.daemon.agents.records import ExactKind, SessionState, squeeze
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.blocks import Clock, pack_record
from stackreel.sampler.records import Kind

MAX_DEFINITIONS = 4 << 20  # bytes of method tables, which stay in memory to be restated
_MAX_TID = 1 << 22
_MAX_NAMED = 4096  # threads remembered as named in this chunk
_BATCH_OF = {
    wire.ALL: (wire.EVENTS, 1),
    wire.RING: (wire.EVENTS, 1),
    wire.LONG: (wire.CALLS, wire.CALL_FIELDS),
    wire.LOCKING: (wire.LOCKS, wire.LOCK_FIELDS),
}


class Session:
    def __init__(self, state: SessionState, host_tid: Callable[[int], int]) -> None:
        self.state = state
        self.started = False
        self.answered = 0  # the last ticket
        self.size = 0  # of the records taken, until someone accounts for them
        self.queued = 0
        self.defined = 0
        self._host_tid = host_tid
        self._methods = 0
        self._definitions: list[bytes] = []
        self._queue: deque[SessionState | tuple[int, str, bytes]] = deque()
        # What the open chunk has.
        self._written: SessionState | None = None
        self._state_stated = True
        self._definitions_stated = 0
        self._named: set[tuple[int, str]] = set()

    @property
    def has_records(self) -> bool:
        return bool(self._queue)

    def accept(self, message: wire.Message) -> None:
        """Raises ValueError for what no agent sends."""
        kind, state = message.kind, self.state
        if state.ended or (kind != wire.ENDED and self.started == (kind == wire.STARTED)):
            raise ValueError("a message is out of order")
        if kind == wire.STARTED:
            self._start(_first_value(message))
        elif kind == wire.METHODS:
            self._define_methods(message.first, message.text)
        elif kind == wire.MUTED:
            methods = wire.unpack_values(message.data)[1:]
            if not all(0 <= method < self._methods for method in methods):
                raise ValueError("an unknown method was muted")
            self._define(ExactKind.MUTED, self._time(message), [*map(int, methods)])
        elif kind == wire.PROGRESS:
            self.answered = max(self.answered, message.second)
            until = self._time(message) if message.data else state.until
            self._change(until=until, dropped=max(state.dropped, message.first))
        elif kind == wire.ENDED:
            self.state = state._replace(until=self._time(message), dropped=max(state.dropped, message.first))
            self.end(message.text[0][: wire.MAX_TEXT])
        else:
            self._add_batch(message)

    def end(self, problem: str) -> None:
        if not self.state.ended:
            self._change(ended=True, problem=self.state.problem or problem)

    def restate(self) -> None:
        """The next records begin a chunk."""
        self._state_stated, self._definitions_stated = self._written is None, 0
        self._named.clear()

    def take(self, room: int) -> bytes:
        """Records in a row, a little over `room` bytes at most."""
        records = bytearray()
        while self._queue and len(records) < room:
            if self._written and not self._state_stated:
                self._state_stated = True
                records += pack_record(ExactKind.SESSION, *self._written)
            elif self._definitions_stated < len(self._definitions):
                records += self._definitions[self._definitions_stated]
                self._definitions_stated += 1
            elif isinstance(item := self._queue.popleft(), SessionState):
                self._written, self._state_stated = item, True
                records += pack_record(ExactKind.SESSION, *item)
            else:
                tid, name, batch = item
                if name and (tid, name) not in self._named:
                    if len(self._named) >= _MAX_NAMED:
                        self._named.clear()
                    self._named.add((tid, name))
                    records += pack_record(Kind.THREADS, self.state.process, [(tid, name, True)])
                records += batch
                self.queued -= len(batch) + len(name)
        self.size += len(records)
        return bytes(records)

    def _start(self, time: float) -> None:
        now, said = Clock.now().monotonic, round(time * SECOND)
        shift = 0 if self.state.session <= said <= now + 1 else now - said
        self.started = True
        self._change(shift=shift, start=said + shift, until=said + shift)

    def _time(self, message: wire.Message) -> int:
        said = round(_first_value(message) * SECOND) + self.state.shift
        return max(self.state.until, min(said, Clock.now().monotonic))

    def _change(self, **changes: object) -> None:
        self.state = self.state._replace(**changes)  # type: ignore[arg-type]
        if self._queue and isinstance(self._queue[-1], SessionState):
            self._queue.pop()
        if self.started:
            self._queue.append(self.state)

    def _define_methods(self, first: int, fields: list[str]) -> None:
        rows = [*zip(*[iter(fields)] * wire.METHOD_FIELDS, strict=True)]
        # Rows come twice if a signal handler raised while they were being sent.
        if not 0 <= first <= self._methods or first + len(rows) > wire.MAX_METHODS:
            raise ValueError("methods are out of order, or too many")
        self._methods = max(self._methods, first + len(rows))
        self._define(
            ExactKind.METHODS, first, [(name, file, int(line[:9]), label) for name, file, line, label in rows]
        )

    def _define(self, kind: str, *fields: object) -> None:
        self._definitions.append(pack_record(kind, self.state.process, self.state.session, *fields))
        self.defined += len(self._definitions[-1]) + 50

    def _add_batch(self, message: wire.Message) -> None:
        kind, width = _BATCH_OF[self.state.mode]
        if message.kind != kind or len(message.data) % (8 * width) or not 0 < message.first <= _MAX_TID:
            raise ValueError("a batch is malformed")
        tid, name = self._host_tid(message.first), message.text[0][: wire.MAX_TEXT]
        fields = self.state.process, self.state.session, tid, message.second, squeeze(message.data)
        self._queue.append((tid, name, batch := pack_record(ExactKind.BATCH, *fields)))
        self.queued += len(batch) + len(name)


def _first_value(message: wire.Message) -> float:
    values = wire.unpack_values(message.data[:8])
    if not values or not 0 <= values[0] < 1e10:
        raise ValueError("a time is missing or impossible")
    return values[0]
