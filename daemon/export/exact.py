"""Exact calls, holds and waits as slices of a Perfetto trace."""

import bisect
from collections import defaultdict
from typing import Generic, TypeVar

from stackreel.daemon.agents import wire
from stackreel.daemon.export.trace_events import MAX_SLICES, Slice, Trace
from stackreel.daemon.query.exact import (
    CALL_MODES,
    Call,
    LockRow,
    Session,
    conclude,
    find_sessions,
    read_calls,
    read_lock_rows,
)
from stackreel.daemon.query.exact_locks import lock_name
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.chunks import Memo, Thread

T = TypeVar("T")

# A busy second can have a million calls, and a viewer cannot take many more.
MAX_CALLS = MAX_SLICES // 2
MAX_LOCK_ROWS = MAX_SLICES // 5
_FLAGS = {wire.UNSTARTED: "began earlier", wire.UNFINISHED: "went on", wire.FAILED: "gave up"}


class _Longest(Generic[T]):
    """Keeps at most `most`, in their order, by leaving out all that are no longer than some length."""

    def __init__(self, most: int) -> None:
        self.kept: list[tuple[float, Session, Thread, T]] = []
        self.floor = -1.0
        self.seen = 0
        self._most = most

    def add(self, session: Session, thread: Thread, items: list[tuple[float, T]]) -> None:
        self.seen += len(items)
        self.kept += [(length, session, thread, item) for length, item in items if length > self.floor]
        if len(self.kept) > 2 * self._most:
            self.trim()

    def trim(self) -> None:
        if len(self.kept) > self._most:
            self.floor = sorted(each[0] for each in self.kept)[-self._most - 1]
            self.kept = [each for each in self.kept if each[0] > self.floor]

    def note(self, trace: Trace, sessions: list[Session], what: str) -> None:
        """Says on the timeline what is missing."""
        for session in sessions:
            left_out, state = self.seen - len(self.kept), session.state
            notes = (
                left_out and f"{left_out:,} {what} of {self.floor:.3g} µs or less left out; select less time",
                state.dropped and f"{state.dropped:,} {what} dropped",
                session.damaged and f"{session.damaged:,} damaged batches of {what}",
                state.problem,
            )
            for note in filter(None, notes):
                trace.add(Thread(session.process, 0, "agent", False), "gaps", f"[{note}]", *session.span)


def _flagged(flags: int) -> dict[str, bool]:
    return {text: True for flag, text in _FLAGS.items() if flags & flag}


def add_calls(recording: Recording, trace: Trace) -> None:
    sessions = find_sessions(recording, CALL_MODES)
    longest = _Longest[Call](MAX_CALLS)
    for session, thread, calls in read_calls(recording, sessions):
        low, high = map(session.seconds, recording.selection.span)
        chosen = [((call[3] - call[2]) * 1e6, call) for call in calls if call[2] < high and call[3] >= low]
        longest.add(session, thread, chosen)
    longest.trim()
    details = Memo[tuple[Session, float, int], dict[str, object]](
        lambda key: {"file": (frame := key[0].frame(key[1])).file, "line": frame.line} | _flagged(key[2])
    )
    # Backwards, so that a caller comes before a call with the same times.
    for _, session, thread, (method, flags, start, end, _) in reversed(longest.kept):
        name, times = session.frame(method).name, (session.wall(start), session.wall(end))
        trace.add(thread, "calls", name, *times, details[session, method, flags])
    conclude(recording, sessions)
    longest.note(trace, sessions, "calls")


def add_locks(recording: Recording, trace: Trace) -> None:
    sessions, selection = find_sessions(recording, [wire.LOCKING]), recording.selection
    longest = _Longest[LockRow](MAX_LOCK_ROWS)
    for session, thread, rows in read_lock_rows(recording, sessions):
        if selection.has_thread(thread.tid, thread.name):
            chosen = [
                (float(row.end - row.start), row) for row in rows if selection.overlaps(row.start, row.end)
            ]
            longest.add(session, thread, chosen)
    longest.trim()
    names = {(session, thread.tid): thread.label for _, session, thread, _ in longest.kept}
    holds: defaultdict[tuple[Session, float], list[Slice]] = defaultdict(list)
    waits = []
    for _, session, thread, row in reversed(longest.kept):
        frame, name = session.frame(row.place), lock_name(session, row.place)
        details: dict[str, object] = {"lock": int(row.lock), "file": frame.file, "line": frame.line}
        details |= _flagged(row.flags)
        if row.kind == wire.HOLD:
            if not row.flags & wire.UNFINISHED:
                details["released at"] = "{0.file}:{0.line}".format(session.frame(row.other))
            piece = trace.add(thread, "locks", f"holds {name}", row.start, row.end, details)
            if not row.flags & wire.NESTED:
                holds[session, row.lock].append(piece)
            continue
        if row.other:
            details["owner"] = names.get((session, int(row.other)), f"thread {row.other:.0f}")
        verb = "waits for" if row.kind == wire.WAIT else "waits on"
        waits.append(
            (session, row, trace.add(thread, "locks", f"{verb} {name}", row.start, row.end, details))
        )
    for pieces in holds.values():
        pieces.sort(key=lambda piece: (piece.start, piece.end))
    for session, row, piece in waits:
        # From the last hold that began before the wait ended.
        pieces = holds.get((session, row.lock), [])
        index = bisect.bisect_left(pieces, row.end, key=lambda piece: piece.start)
        if index and pieces[index - 1].end >= row.start:
            trace.arrow(pieces[index - 1], piece, "lock")
    conclude(recording, sessions)
    longest.note(trace, sessions, "holds and waits")
