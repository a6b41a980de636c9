"""From contention records to episodes: stretches of time in which one lock always had a waiter."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from stackreel.daemon.query.places import describe
from stackreel.daemon.query.recording import Record, Recording
from stackreel.daemon.store.chunks import Process, Thread
from stackreel.sampler.records import Activity, State
from stackreel.sampler.wait_records import ENDED_HOLDER, UNKNOWN_HOLDER, Contention, WaitKind

# Contention that never lets up is cut into episodes of this many waits, which bounds memory.
_MAX_WAITS = 2000


class Wait(NamedTuple):
    """Times are wall times, and stacks are numbers in `recording.stacks`."""

    thread: Thread
    start: int
    end: int
    stack: int
    timed: bool
    ongoing: bool
    seen: int = 0  # after `start`; who held the lock before that may have let go before the wait began


class Hold(NamedTuple):
    thread: Thread | None  # None if the holder is unknown
    start: int
    end: int
    took: int  # 0 if the place is unknown
    doing: int
    state: State | None


class Episode(NamedTuple):
    process: Process
    kind: str
    name: str
    start: int
    end: int
    error: int
    waits: list[Wait]
    holds: list[Hold]

    @property
    def waited(self) -> int:
        return sum(wait.end - wait.start for wait in self.waits)

    def main_hold(self, start: int, end: int) -> Hold | None:
        """Who held the lock for most of that time, with what it mostly did; None if that is unknown."""
        shares: defaultdict[tuple[Thread | None, int], defaultdict[Hold, int]]
        shares = defaultdict(lambda: defaultdict(int))
        for hold in self.holds:
            if hold.start <= end and hold.end >= start:
                share = min(hold.end, end) - max(hold.start, start) + self.error
                shares[hold.thread, hold.took][hold._replace(start=0, end=0)] += share
        if not shares:
            return None
        deeds = max(shares.values(), key=lambda deeds: sum(deeds.values()))
        hold = max(deeds, key=deeds.__getitem__)
        return hold if hold.thread else None


class _Contended:
    """What has been read of one lock and is not yet in an episode."""

    def __init__(self, record: Record[Contention]) -> None:
        self.process = record.process
        self.kind, self.name, self.error = record.fields.kind, "", 0
        self.waits: dict[tuple[int, int], Wait] = {}
        self.holds: dict[int, Hold] = {}

    def add(self, record: Record[Contention], recording: Recording) -> None:
        chunk, fields, offset = record.chunk, record.fields, record.chunk.offset
        self.name, self.error = fields.name or self.name, max(self.error, fields.error)
        for tid, start, end, stack, timed, ongoing, seen in fields.waits:
            thread, stack = record.thread(tid), chunk.stack[stack]
            if (
                recording.selection.overlaps(start + offset, end + offset)
                and recording.selection.has_thread(tid, thread.name)
                and recording.tell_idle(stack, State(Activity.LOCK, timed=timed)).activity is Activity.LOCK
            ):
                self.waits[tid, start] = Wait(
                    thread, start + offset, end + offset, stack, timed, ongoing, seen
                )
        for tid, start, end, took, doing, state, pid in fields.holds if self.waits else ():
            self.holds[start] = Hold(
                _holder(record, pid, tid),
                start + offset,
                end + offset,
                chunk.stack[took],
                chunk.stack[doing],
                chunk.state[state] if doing else None,
            )

    def episodes(self) -> Iterator[Episode]:
        holds = list(self.holds.values())
        for start, end, waits in _overlapping(self.waits.values()):
            during = [hold for hold in holds if hold.start <= end and hold.end >= start]
            yield Episode(self.process, self.kind, self.name, start, end, self.error, waits, during)

    def take_episodes(self, keep_ongoing: bool) -> list[Episode]:
        kept = {key: wait for key, wait in self.waits.items() if keep_ongoing and wait.ongoing}
        self.waits = {key: wait for key, wait in self.waits.items() if key not in kept}
        episodes = list(self.episodes())
        since = min((wait.start for wait in kept.values()), default=1 << 62)
        self.waits = kept
        self.holds = dict([pair for pair in self.holds.items() if pair[1].end >= since][-_MAX_WAITS // 2 :])
        return episodes


def _holder(record: Record[Contention], pid: int, tid: int) -> Thread | None:
    if tid == UNKNOWN_HOLDER:
        return None
    if tid == ENDED_HOLDER:
        return Thread(record.process, 0, "a thread that has ended", True)
    return Thread(record.process._replace(pid=pid), tid, f"pid {pid}", True) if pid else record.thread(tid)


def _overlapping(waits: Iterable[Wait]) -> Iterator[tuple[int, int, list[Wait]]]:
    group: list[Wait] = []
    end = 0
    for wait in sorted(waits, key=lambda wait: wait.start):
        if group and wait.start >= end:
            yield group[0].start, end, group
            group = []
        end = max(end, wait.end) if group else wait.end
        group.append(wait)
    if group:
        yield group[0].start, end, group


def read_episodes(recording: Recording) -> Iterator[Episode]:
    """Those with a wait in the selection, roughly in order of time. Waits are not cut to the range."""
    contended: dict[tuple[Process, int], _Contended] = {}
    for record in recording.records(WaitKind.CONTENTION, Contention):
        key = record.process, record.fields.lock
        lock = contended.get(key) or contended.setdefault(key, _Contended(record))
        lock.add(record, recording)
        if not any(wait.ongoing for wait in record.fields.waits):
            yield from contended.pop(key).take_episodes(keep_ongoing=False)
        elif len(lock.waits) + len(lock.holds) > 2 * _MAX_WAITS:
            yield from lock.take_episodes(keep_ongoing=True)
    for lock in contended.values():
        yield from lock.take_episodes(keep_ongoing=False)


def describe_thread(thread: Thread) -> dict[str, Any]:
    return {"pid": thread.process.pid, "tid": thread.tid, "thread": thread.label}


def describe_stack(recording: Recording, stack: int) -> dict[str, Any] | None:
    return describe(recording.stacks.frames(stack)) if stack else None


def describe_hold(recording: Recording, hold: Hold | None) -> dict[str, Any] | None:
    if not hold or not hold.thread:
        return None
    return describe_thread(hold.thread) | {
        "took": describe_stack(recording, hold.took),
        "doing": describe_stack(recording, hold.doing),
        "activity": hold.state.activity.value if hold.state else "",
        "call": hold.state.call if hold.state else "",
    }
