"""Reads exact traces: which sessions a selection has, and their calls, holds and waits.

What an agent sent is checked here. A batch that fails is left out and counted in its session.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stackreel.daemon.agents import wire
from stackreel.daemon.agents.records import ExactBatch, ExactKind, Methods, Muted, SessionState, unsqueeze
from stackreel.daemon.agents.replay import Replay
from stackreel.daemon.query.recording import Record, Recording
from stackreel.daemon.query.selection import END_OF_TIME, SECOND
from stackreel.daemon.store.chunks import Process, Thread
from stackreel.daemon.store.stacks import DAMAGED
from stackreel.sampler.records import Frame

# Method, flags, start, end, and seconds in the calls that it made. Times are the agent's: see `wall`.
Call = tuple[float, int, float, float, float]
CALL_MODES = (wire.ALL, wire.RING, wire.LONG)  # finest first
_LATE = 40 * SECOND  # how long after its time an agent's last report may be written
_FILTER_OPTIONS = {wire.MODULE: "--module", wire.FUNCTION: "--function", wire.EXCLUDE: "--exclude"}


@dataclass(eq=False)
class Session:
    process: Process
    state: SessionState
    offset: int  # from monotonic to wall time
    methods: dict[float, Frame] = field(default_factory=dict)
    labels: dict[float, str] = field(default_factory=dict)
    muted: set[float] = field(default_factory=set)
    damaged: int = 0  # batches
    has_thread: bool = False  # one that fits the selection
    overlapped: list[str] = field(default_factory=list)  # traces left out in favour of this one

    @property
    def span(self) -> tuple[int, int]:
        return self.state.start + self.offset, self.state.until + self.offset

    def wall(self, seconds: float) -> int:
        return round(seconds * SECOND) + self.state.shift + self.offset

    def seconds(self, wall: int) -> float:
        return (wall - self.offset - self.state.shift) / SECOND

    def frame(self, method: float) -> Frame:
        return self.methods.get(method, DAMAGED)

    def describe(self) -> dict[str, Any]:
        state = self.state
        return {
            "trace": state.trace,
            "service": self.process.service,
            "pid": self.process.pid,
            "mode": state.mode,
            "filters": [f"{_FILTER_OPTIONS.get(each[:1], '')} {each[1:]}" for each in state.filters],
            "threshold": state.threshold,
            "start": self.span[0],
            "end": self.span[1],
            "ended": state.ended,
            "dropped": state.dropped,
            "damaged": self.damaged,
            "muted": len(self.muted),
            "overlapped": self.overlapped,
            "problem": state.problem,
        }


class LockRow(NamedTuple):
    """`place` is where the lock was asked for. `other` is a hold's place of release, or a wait's owner."""

    kind: float
    flags: int
    lock: float
    place: float
    start: int  # wall time
    end: int
    other: float


def find_sessions(recording: Recording, modes: Collection[str]) -> list[Session]:
    """Of two that overlap in one process only the finer is taken, or the same calls would count twice."""
    selection = recording.selection
    found: dict[tuple[int, int], Session] = {}
    for record in _with_late_reports(recording, *selection.span).records(ExactKind.SESSION, SessionState):
        state = record.fields
        if state.mode in modes and selection.trace in ("", state.trace) and _is_plausible(state):
            key = record.process.pid, state.session
            found.setdefault(key, Session(record.process, state, record.chunk.offset)).state = state
    chosen: dict[int, list[Session]] = {}
    for session in sorted(found.values(), key=lambda each: _coarseness(each, list(modes))):
        start, end = session.span
        if selection.overlaps(start, end):
            others = chosen.setdefault(session.process.pid, [])
            if finer := next((each for each in others if each.span[0] < end and start < each.span[1]), None):
                finer.overlapped.append(session.state.trace)
            else:
                others.append(session)
    return sorted((each for some in chosen.values() for each in some), key=lambda each: each.span)


def conclude(recording: Recording, sessions: list[Session]) -> list[dict[str, Any]]:
    """Describes the sessions once they are read. A trace or a thread too brief to be sampled is no error."""
    for session in sessions:
        coverage = recording.coverage()
        coverage.has_thread |= session.has_thread
        if all(process.pid != session.process.pid for process in coverage.processes):
            coverage.add(session.process, *session.span, sampled=0, ticks=0)
    return [session.describe() for session in sessions]


def _is_plausible(state: SessionState) -> bool:
    return 0 <= state.start <= state.until < END_OF_TIME // 4 and abs(state.shift) < END_OF_TIME // 4


def _coarseness(session: Session, modes: list[str]) -> tuple[int, ...]:
    state = session.state
    return modes.index(state.mode), len(state.filters), state.threshold, state.start - state.until


def _with_late_reports(recording: Recording, since: int, until: int) -> Recording:
    return recording.within(since=since, until=min(until + _LATE, END_OF_TIME))


def _read_batches(
    recording: Recording, sessions: list[Session], all_threads: bool
) -> Iterator[tuple[Session, Record[ExactBatch], float]]:
    """Each with the latest time that it can hold."""
    if not sessions:
        return
    by_key = {(session.process.pid, session.state.session): session for session in sessions}
    since = max(recording.selection.span[0], min(session.span[0] for session in sessions))
    until = min(recording.selection.span[1], max(session.span[1] for session in sessions))
    narrowed = _with_late_reports(recording, since, until)
    for chunk in narrowed.chunks(summaries=False):
        for table in narrowed.records_in(chunk, ExactKind.METHODS, Methods):
            if session := by_key.get((table.process.pid, table.fields.session)):
                for number, (name, file, line, label) in enumerate(table.fields.rows, table.fields.first):
                    session.methods[number], session.labels[number] = Frame(name, file, line, line), label
        for muted in narrowed.records_in(chunk, ExactKind.MUTED, Muted):
            if session := by_key.get((muted.process.pid, muted.fields.session)):
                session.muted.update(muted.fields.methods)
        written = chunk.entries[-1].written if chunk.entries else 0
        for record in narrowed.records_in(chunk, ExactKind.BATCH, ExactBatch):
            if session := by_key.get((record.process.pid, record.fields.session)):
                thread = record.thread(record.fields.tid)
                selected = recording.selection.has_thread(thread.tid, thread.name)
                session.has_thread |= selected
                if selected or all_threads:
                    yield session, record, session.seconds(written + SECOND)


def read_calls(
    recording: Recording, sessions: list[Session], clip: bool = False
) -> Iterator[tuple[Session, Thread, list[Call]]]:
    """Calls may lie outside the range. With `clip` their times are moved to its nearer edge."""
    stacks: dict[tuple[Session, int], tuple[Thread, Replay, int]] = {}
    ongoing: dict[tuple[Session, int, float, float], tuple[Thread, Call]] = {}
    for session, record, latest in _read_batches(recording, sessions, all_threads=False):
        _, _, tid, sequence, data = record.fields
        thread = record.thread(tid)
        low, high = map(session.seconds, recording.selection.span) if clip else (0.0, math.inf)
        if session.state.mode == wire.LONG:
            calls: list[Call] = []
            for method, flags, start, end in _rows(session, data, wire.CALL_FIELDS, 2, latest):
                call = method, int(flags), min(max(start, low), high), min(max(end, low), high), 0.0
                ongoing.pop((session, tid, method, start), None)
                if int(flags) & wire.UNFINISHED:
                    ongoing[session, tid, method, start] = thread, call
                else:
                    calls.append(call)
            yield session, thread, calls
            continue
        # Number 0 is a stack that the agent's thread noted for a thread that had had no event.
        if sequence == 0 and (session, tid) in stacks:
            continue
        _, replay, previous = stacks.pop((session, tid), (thread, Replay((), low, high), sequence - 1))
        if sequence != previous + 1:
            yield session, thread, replay.close(replay.time)
            replay = Replay((), low, high)
        try:
            ended = replay.feed(unsqueeze(data), latest)
        except ValueError:
            session.damaged += 1
            continue
        if replay.stack:
            stacks[session, tid] = thread, replay, sequence
        yield session, thread, ended
    for (session, _), (thread, replay, _) in stacks.items():
        # If a thread's last events were dropped, its calls may have ended with them.
        until = min(session.span[1], recording.selection.span[1])
        known = 0.0 if session.state.dropped or session.damaged else session.seconds(until)
        yield session, thread, replay.close(max(replay.time, known))
    for (session, *_), (thread, last) in ongoing.items():
        yield session, thread, [last]


def read_lock_rows(
    recording: Recording, sessions: list[Session]
) -> Iterator[tuple[Session, Thread, list[LockRow]]]:
    """Of every thread, since a holder matters even if only its waiter is selected; not cut to the range."""
    ongoing: dict[tuple[Session, int, float, float, float], tuple[Thread, LockRow]] = {}
    for session, record, latest in _read_batches(recording, sessions, all_threads=True):
        thread, wall, rows = record.thread(record.fields.tid), session.wall, []
        for kind, flags, lock, place, start, end, other in _rows(
            session, record.fields.data, wire.LOCK_FIELDS, 4, latest
        ):
            row = LockRow(kind, int(flags), lock, place, wall(start), wall(end), other)
            key = session, thread.tid, kind, lock, start
            if row.flags & wire.UNFINISHED:
                ongoing.setdefault(key, (thread, row))
                ongoing[key] = thread, max(row, ongoing[key][1], key=lambda each: each.end)
            else:
                rows.append(row)
                if ongoing:
                    ongoing.pop(key, None)
        yield session, thread, rows
    for (session, *_), (thread, row) in ongoing.items():
        yield session, thread, [row]


def _rows(session: Session, data: bytes, width: int, start: int, latest: float) -> list[tuple[float, ...]]:
    """Column `start` and the next are times, and all the others are whole numbers."""
    try:
        values = unsqueeze(data)
        rows = [*zip(*[iter(values)] * width, strict=True)]
        in_range = not values or (min(values) >= 0 and sum(values) < 2.0**80)
        if not in_range or not all(row[start] <= row[start + 1] <= latest and row[1] < 256 for row in rows):
            raise ValueError("a row is impossible")
    except ValueError:
        session.damaged += 1
        return []
    return rows
