"""The `tasks` query: each process's last listing of asyncio tasks, with growth from the earlier ones."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from stackreel.daemon.query.locks import too_old
from stackreel.daemon.query.places import describe, library_path
from stackreel.daemon.query.recording import Record, Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.chunks import Process
from stackreel.sampler.records import Frame
from stackreel.sampler.wait_records import Tasks, WaitKind

Key = tuple[int, str]  # a stack, and what is awaited

TURNSTILES = ("Lock", "Semaphore", "BoundedSemaphore")  # a task that awaits one is behind other tasks
_MIN_GROWTH_SPAN = SECOND
_FUTURES = {"_GatheringFuture": "gather", "": "its turn"}


class _History:
    """The listing to show, and sums for the least-squares slope of each group's count over time."""

    def __init__(self, record: Record[Tasks]) -> None:
        self.shown = record
        self.first = _time_of(record)
        self._listings = self._times = self._squares = 0
        self._counts: Counter[Key] = Counter()
        self._products: Counter[Key] = Counter()
        # When a group first came, and the sums by then.
        self._before: dict[Key, tuple[int, int, int, int]] = {}

    def add(self, record: Record[Tasks]) -> None:
        self.shown = record
        time = _time_of(record) - self.first
        before = time, self._listings, self._times, self._squares
        self._listings += 1
        self._times += time
        self._squares += time * time
        for group in record.fields.groups:
            key = record.chunk.stack[group.stack], group.awaits
            self._before.setdefault(key, before)
            self._counts[key] += group.tasks
            self._products[key] += group.tasks * time

    def growth(self, key: Key) -> float | None:
        """Tasks a second since the group came, so that one that was made at once and stays does not grow."""
        if (span := _time_of(self.shown) - self.first) < _MIN_GROWTH_SPAN:
            return None
        came, *before = self._before[key]
        if span - came < _MIN_GROWTH_SPAN:  # its coming is all that is known
            before = [0, 0, 0]
        count, times, squares = map(operator.sub, (self._listings, self._times, self._squares), before)
        spread: int = count * squares - times**2
        return float(SECOND * (count * self._products[key] - times * self._counts[key]) / spread)


def _time_of(record: Record[Tasks]) -> int:
    return record.fields.time + record.chunk.offset


def _is_better(time: int, shown: int, at: int | None) -> bool:
    return time > shown and (at is None or abs(time - at) <= abs(shown - at))


def tasks(recording: Recording, limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 20) -> dict[str, Any]:
    selection = recording.selection
    histories: dict[Process, _History] = {}
    for record in recording.records(WaitKind.TASKS, Tasks):
        time, history = _time_of(record), histories.get(record.process)
        if not selection.overlaps(time, time):
            continue
        if history is None:
            history = histories[record.process] = _History(record)
        elif not _is_better(time, _time_of(history.shown), selection.at):
            continue
        history.add(record)

    # The tasks of a worker that has been replaced ended with it.
    present = recording.coverage().processes
    moment = selection.at or max((_time_of(history.shown) for history in histories.values()), default=0)
    shown = {
        process: history
        for process, history in histories.items()
        if process in present and (not present[process].exited or present[process].last >= moment)
    } or histories

    groups: dict[tuple[str, int, str], dict[str, Any]] = {}
    for process, history in shown.items():
        record = history.shown
        for stack, awaits, count, oldest, name in record.fields.groups:
            stack = record.chunk.stack[stack]
            if (group := groups.get((process.service, stack, awaits))) is None:
                frames = recording.stacks.frames(stack)
                group = groups[process.service, stack, awaits] = _describe_chain(frames) | {
                    "service": process.service,
                    "pids": [],
                    "awaits": _awaited(frames, awaits),
                    "count": 0,
                    "age": -1,
                    "growth": None,
                }
            group["pids"].append(process.pid)
            group["count"] += count
            if (age := record.fields.time - oldest) > group["age"]:
                group["age"], group["oldest"] = age, name
            if (growth := history.growth((stack, awaits))) is not None:
                group["growth"] = (group["growth"] or 0) + growth
    return {
        "listings": [
            {"service": p.service, "pid": p.pid, "time": _time_of(h.shown), "tasks": h.shown.fields.tasks}
            for p, h in shown.items()
        ],
        "groups": sorted(groups.values(), key=lambda group: (-group["count"], not group["own"]))[:limit],
        "group_count": len(groups),
        "too_old": too_old(recording),
    }


def queues_of_tasks(recording: Recording) -> list[dict[str, Any]]:
    """The places where tasks awaited a turnstile in any listing, with the most at once, and the average."""
    listings: Counter[Process] = Counter()
    found: dict[tuple[Process, int], dict[str, Any]] = {}
    for record in recording.records(WaitKind.TASKS, Tasks):
        if not recording.selection.overlaps(time := _time_of(record), time):
            continue
        listings[record.process] += 1
        for group in record.fields.groups:
            key = record.process, record.chunk.stack[group.stack]
            frames = recording.stacks.frames(key[1])
            if (awaits := _awaited(frames, group.awaits)) in TURNSTILES:
                queue = found.setdefault(
                    key, _describe_chain(frames) | {"awaits": awaits, "sum": 0, "most": 0}
                )
                queue["sum"] += group.tasks
                if group.tasks > queue["most"]:
                    queue |= {"most": group.tasks, "time": time}
    return [
        queue | {"service": process.service, "average": queue["sum"] / listings[process]}
        for (process, _), queue in found.items()
    ]


def _entry_to_asyncio(frames: Sequence[Frame]) -> int:
    """Where the frames at the end of a chain that are asyncio's own begin."""
    depth = len(frames)
    while depth and library_path(frames[depth - 1].file).startswith("asyncio/"):
        depth -= 1
    return depth


def _describe_chain(frames: Sequence[Frame]) -> dict[str, Any]:
    return describe(frames[: _entry_to_asyncio(frames)] or frames) | {"stack": describe(frames)["stack"]}


def _awaited(frames: Sequence[Frame], future: str) -> str:
    """What the program asked asyncio for: `Event`, `sleep`, `StreamReader`, `Task`."""
    names = [frame.name.partition(".")[0] for frame in frames[_entry_to_asyncio(frames) :]] if future else []
    return next((name for name in names if not name.startswith("_")), _FUTURES.get(future, future))
