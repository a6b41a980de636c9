"""The `gil` query: who waits for the GIL, for how long, and whose stack has it meanwhile."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.places import describe, own_frame
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.stretches import LONG, Limit, Threshold, blame
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.daemon.store.chunks import Process, Thread
from stackreel.daemon.store.stacks import NO_PYTHON
from stackreel.sampler.records import RUN_FIELDS, Activity, Frame, State

_MAX_WAITS = 2000  # the longest are matched with their holders
_MAX_WAITERS = 10_000
_MAX_UNSEEN = 4  # ticks


@dataclass
class _Episode:
    """Long waits of one process that overlap."""

    start: int
    end: int
    waits: list[Run]
    held: defaultdict[Thread, Counter[tuple[int, State]]] = field(
        default_factory=lambda: defaultdict(Counter)
    )


def gil(recording: Recording, threshold: Threshold = LONG, limit: Limit = 10) -> dict[str, Any]:
    """`--thread` chooses the waiters. A holder's `waited` is the time that others waited while it held."""
    waiters: dict[Thread, list[int]] = {}
    long_waits: list[tuple[int, Run]] = []
    for run in _waits(recording):
        many = len(waiters) >= _MAX_WAITERS and run.thread not in waiters
        sums = waiters.setdefault(
            run.thread._replace(tid=0, name="[other threads]") if many else run.thread, [0, 0]
        )
        sums[0] += run.weight
        if run.ticks > 1:
            sums[1] = max(sums[1], length := run.end - run.start)
            if length + run.interval >= threshold:
                push = heapq.heappush if len(long_waits) < _MAX_WAITS else heapq.heappushpop
                push(long_waits, (length, run))
    episodes = _overlap([run for _, run in long_waits])
    holders = _find_holders(recording, episodes) if waiters else Counter()
    found = [_report(recording, episode) for each in episodes.values() for episode in each]
    found.sort(key=lambda episode: -episode["length"])
    return {
        "waited": sum(waited for waited, _ in waiters.values()),
        "threshold": threshold,
        "waiters": [
            _identify(thread) | {"waited": waited, "longest": longest}
            for thread, (waited, longest) in heapq.nlargest(limit, waiters.items(), key=lambda item: item[1])
        ],
        "waiter_count": len(waiters),
        "holders": _by_line(recording, holders)[:limit],
        "count": len(found),
        "longest": sorted(found[:limit], key=lambda episode: episode["start"]),
    }


def _waits(recording: Recording) -> Iterator[Run]:
    """Where more threads wait than a tick visits, one wait is several runs with a few ticks between them."""
    waits: dict[tuple[Process, int], Run] = {}
    for run in read_runs(recording, lambda batch, stored: batch.has_activity(stored, Activity.GIL)):
        wait = waits.pop(run.thread.key, None)
        if run.state.activity is Activity.GIL:
            if wait and wait.stack == run.stack and 0 < run.start - wait.end <= _MAX_UNSEEN * run.interval:
                wait = wait._replace(
                    end=run.end, ticks=wait.ticks + run.ticks, weight=wait.weight + run.weight
                )
            else:
                yield from filter(None, [wait])
                wait = run
        if wait and not run.final and run.state.activity in (Activity.GIL, Activity.SKIPPED):
            waits[run.thread.key] = wait
        elif wait:
            yield wait
    yield from waits.values()


def _identify(thread: Thread) -> dict[str, Any]:
    return {
        "service": thread.process.service,
        "pid": thread.process.pid,
        "tid": thread.tid,
        "thread": thread.label,
    }


def _overlap(waits: list[Run]) -> dict[Process, list[_Episode]]:
    episodes: dict[Process, list[_Episode]] = {}
    for run in sorted(waits, key=lambda run: run.start):
        known = episodes.setdefault(run.thread.process, [])
        if known and run.start + run.interval < known[-1].end:
            known[-1].end = max(known[-1].end, run.end)
            known[-1].waits.append(run)
        else:
            known.append(_Episode(run.start, run.end, [run]))
    return episodes


def _find_holders(recording: Recording, episodes: dict[Process, list[_Episode]]) -> Counter[int]:
    """Time waited by the holder's stack. Also tells each episode who held the GIL during it."""
    waited: Counter[int] = Counter()
    for batch in recording.within(thread="").batches():
        waiting = _waiting_by_tick(recording, batch)
        if not waiting[-1]:
            continue
        slot_start = batch.slot_starts()
        near = [
            each
            for each in episodes.get(batch.process, ())
            if each.start < batch.end and each.end > batch.start
        ]
        for tid, first, stop, stack, state in _held(batch):
            waited[stack] += waiting[stop] - waiting[first]
            for episode in near:
                end = slot_start(stop - 1) + batch.samples.interval
                if (shared := min(episode.end, end) - max(episode.start, slot_start(first))) > 0:
                    episode.held[batch.thread(tid)][stack, state] += shared
    return +waited


def _waiting_by_tick(recording: Recording, batch: Batch) -> list[int]:
    """The time that selected threads had waited before each tick."""
    changes: Counter[int] = Counter()
    for stored in batch.samples.threads:
        if batch.has_activity(stored, Activity.GIL) and recording.selection.has_thread(
            *batch.thread(stored.tid)[1:3]
        ):
            tick, boosts = stored.first_tick, dict(zip(stored.boosts[::2], stored.boosts[1::2], strict=True))
            for index, (ticks, _, state, _) in enumerate(zip(*[iter(stored.runs)] * RUN_FIELDS, strict=True)):
                if ticks and batch.chunk.state[state].activity is Activity.GIL:
                    weight = batch.samples.interval + boosts.get(index, 0) // ticks
                    changes[tick] += weight
                    changes[tick + ticks] -= weight
                tick += ticks
    if not changes:
        return [0]
    return [0, *accumulate(accumulate(changes[tick] for tick in range(batch.samples.ticks)))]


def _held(batch: Batch) -> Iterator[tuple[int, int, int, int, State]]:
    for stored in batch.samples.threads:
        tick = stored.first_tick
        for ticks, stack, number, _ in zip(*[iter(stored.runs)] * RUN_FIELDS, strict=True):
            if (state := batch.chunk.state[number]).gil:
                yield stored.tid, tick, tick + ticks, batch.chunk.stack[stack], state
            tick += ticks


def _by_line(recording: Recording, waited: Counter[int]) -> list[dict[str, Any]]:
    lines: dict[Frame, dict[str, Any]] = {}
    for stack, weight in waited.most_common():
        frames = recording.stacks.frames(stack)
        if (frame := own_frame(frames or [NO_PYTHON])) not in lines:
            lines[frame] = {"waited": 0} | describe(frames)
        lines[frame]["waited"] += weight
    return sorted(lines.values(), key=lambda line: -line["waited"])


def _report(recording: Recording, episode: _Episode) -> dict[str, Any]:
    """The holder is the thread that had the GIL for most of the episode, or None."""
    longest = max(episode.waits, key=lambda run: run.end - run.start)
    holder = max(episode.held, key=lambda thread: episode.held[thread].total(), default=None)
    if holder and 2 * episode.held[holder].total() < episode.end - episode.start:
        holder = None
    threads = {run.thread.key: run.thread for run in episode.waits}
    return {
        "start": longest.start,
        "length": longest.end - longest.start,
        "error": longest.interval,
        "service": longest.thread.process.service,
        "pid": longest.thread.process.pid,
        "waiters": [{"tid": thread.tid, "thread": thread.label} for thread in threads.values()],
        "holder": holder and _identify(holder) | blame(recording, episode.held[holder]),
    }
