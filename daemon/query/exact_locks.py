"""Every hold and wait of a trace of locks, for `locks`. It also names holders that samples could not."""

import heapq
import itertools
from collections import Counter, defaultdict
from typing import Any

from stackreel.daemon.agents import wire
from stackreel.daemon.query.contention import describe_thread
from stackreel.daemon.query.exact import LockRow, Session, conclude, find_sessions, read_lock_rows
from stackreel.daemon.query.places import describe, short_path
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.chunks import Thread

Answer = dict[str, Any]
_COUNTS = ("acquired", "released", "held", "longest_hold", "waits", "failed", "waited", "longest_wait")


class _Wait:
    def __init__(self, session: Session, thread: Thread, row: LockRow) -> None:
        self.session, self.thread, self.row = session, thread, row
        self.shares: Counter[tuple[Thread, float | None]] = Counter()  # of holders, by where they took it
        self.previous: tuple[int, tuple[Thread, float | None]] | None = None  # the last hold before it

    def holder(self) -> Answer | None:
        """Whoever had the lock for most of the wait."""
        if self.shares:
            thread, place = max(self.shares, key=self.shares.__getitem__)
        elif self.previous and self.previous[1][0].tid == self.row.other:
            thread, place = self.previous[1]  # a release is noted a moment before it happens
        else:
            return None
        took = None if place is None else describe([self.session.frame(place)])
        return describe_thread(thread) | {
            "took": took,
            "doing": None,
            "activity": "",
            "call": "",
            "exact": True,
        }


def lock_name(session: Session, place: float) -> str:
    frame = session.frame(place)
    return session.labels.get(place) or f"the lock at {short_path(frame.file)}:{frame.line}"


def add_exact_locks(recording: Recording, answer: Answer, threshold: int, limit: int) -> Answer:
    if not (sessions := find_sessions(recording, [wire.LOCKING])):
        return answer | {"exact": None}
    unknown: defaultdict[tuple[int, int], list[Answer]] = defaultdict(list)
    for wait in (wait for episode in answer["episodes"] for wait in episode["waits"] if not wait["holder"]):
        unknown[wait["pid"], wait["tid"]].append(wait)

    selection = recording.selection
    since, until = selection.span
    sums: defaultdict[tuple[Session, float, bool], list[int]] = defaultdict(lambda: [0] * len(_COUNTS))
    longest: list[tuple[int, int, _Wait]] = []
    matched: dict[int, tuple[int, _Wait]] = {}  # by the id of a sampled wait
    order = itertools.count()
    for session, thread, rows in read_lock_rows(recording, sessions):
        sampled = unknown.get((thread.process.pid, thread.tid), ())
        for row in rows if selection.has_thread(thread.tid, thread.name) else ():
            kind, flags, _, place, start, end, _ = row
            if start >= until or end < since:
                continue
            total, inside = sums[session, place, kind == wire.SIGNAL], min(end, until) - max(start, since)
            if kind == wire.HOLD:
                total[0] += not flags & wire.UNSTARTED
                total[1] += not flags & wire.UNFINISHED
                total[2] += 0 if flags & wire.NESTED else inside
                total[3] = max(total[3], end - start)
                continue
            total[4] += 1
            total[5] += bool(flags & wire.FAILED)
            total[6] += inside
            total[7] = max(total[7], end - start)
            if kind == wire.WAIT and end - start >= threshold:
                push = heapq.heappush if len(longest) < limit else heapq.heappushpop
                push(longest, (end - start, next(order), _Wait(session, thread, row)))
            for seen in sampled if kind == wire.WAIT else ():
                shared = min(end, seen["end"]) - max(start, seen["start"])
                if 2 * shared >= seen["end"] - seen["start"] and shared > matched.get(id(seen), (0,))[0]:
                    matched[id(seen)] = shared, _Wait(session, thread, row)

    waits = [wait for *_, wait in sorted(longest, reverse=True)]
    _find_holders(recording, sessions, [*waits, *(wait for _, wait in matched.values())])
    for episode in answer["episodes"]:
        for seen in episode["waits"]:
            if id(seen) in matched:
                seen["holder"] = matched[id(seen)][1].holder()
                episode["holder"] = episode["holder"] or seen["holder"]
    locks, lines = _tables(sums)
    exact = {
        "sessions": conclude(recording, sessions),
        "locks": locks[:limit],
        "lines": lines[:limit],
        "more": max(0, len(lines) - limit),
        "waits": [_describe_wait(wait) for wait in waits],
    }
    return answer | {"exact": exact}


def _find_holders(recording: Recording, sessions: list[Session], waits: list[_Wait]) -> None:
    by_lock: defaultdict[tuple[Session, float], list[_Wait]] = defaultdict(list)
    for wait in waits:
        by_lock[wait.session, wait.row.lock].append(wait)
    for session, thread, rows in read_lock_rows(recording, sessions if waits else []):
        for row in rows:
            if row.kind == wire.HOLD and not row.flags & wire.NESTED:
                for wait in by_lock.get((session, row.lock), ()):
                    holder = thread, None if row.flags & wire.UNSTARTED else row.place
                    # The waiter's own hold begins as its wait ends, and so shares nothing with it.
                    if (shared := min(row.end, wait.row.end) - max(row.start, wait.row.start)) > 0:
                        wait.shares[holder] += shared
                    elif row.start < wait.row.end and (not wait.previous or row.end > wait.previous[0]):
                        wait.previous = row.end, holder


def _describe_wait(wait: _Wait) -> Answer:
    row = wait.row
    return (
        describe_thread(wait.thread)
        | describe([wait.session.frame(row.place)])
        | {"lock": lock_name(wait.session, row.place), "start": row.start, "end": row.end}
        | {"ongoing": bool(row.flags & wire.UNFINISHED), "failed": bool(row.flags & wire.FAILED)}
        | {"holder": wait.holder()}
    )


def _tables(sums: dict[tuple[Session, float, bool], list[int]]) -> tuple[list[Answer], list[Answer]]:
    """By lock, and by lock and line. Locks of one name, such as one for each object, are one row."""
    locks: dict[object, Answer] = {}
    lines: dict[object, Answer] = {}
    for (session, place, signal), counts in sums.items():
        frame = session.frame(place)
        lock = {"service": session.process.service, "lock": lock_name(session, place), "condition": signal}
        line = lock | {"function": frame.name, "file": frame.file, "line": frame.line}
        for table, named in ((locks, lock), (lines, line)):
            row = table.setdefault(tuple(named.values()), named | dict.fromkeys(_COUNTS, 0))
            for name, count in zip(_COUNTS, counts, strict=True):
                row[name] = max(row[name], count) if name.startswith("longest") else row[name] + count

    def rank(row: Answer) -> tuple[int, ...]:
        return row["condition"], -row["waited"], -row["held"]

    return sorted(locks.values(), key=rank), sorted(lines.values(), key=rank)
