"""The `locks` query: who waited for which lock, for how long, and who had it."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import msgspec

from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.contention import Episode, Wait, describe_hold, describe_thread, read_episodes
from stackreel.daemon.query.exact_locks import add_exact_locks
from stackreel.daemon.query.places import describe
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.series import Mark
from stackreel.daemon.query.stretches import own_frames
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.daemon.store.chunks import Chunk, Memo
from stackreel.sampler.records import RUN_FIELDS, Activity, Frame, ThreadRuns
from stackreel.sampler.wait_records import HELD_KINDS, SITE_DEPTH, WaitKind, WaitSites

_MARKED_FROM = 100_000


def locks(
    recording: Recording,
    threshold: Annotated[int, msgspec.Meta(ge=0)] = 0,
    limit: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 20,
    lines: bool = True,
) -> dict[str, Any]:
    """The `limit` episodes that cost most, each with its `limit` longest waits.

    `lines` adds every wait on a lock or a condition by its line, which takes a pass over the samples.
    """
    totals: defaultdict[tuple[str, str, str], list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    since, until = recording.selection.span

    def counted() -> Iterator[Episode]:
        for episode in read_episodes(recording):
            if episode.end - episode.start >= threshold:
                total = totals[episode.process.service, episode.kind, episode.name]
                total[0] += 1
                total[1] += len(episode.waits)
                total[2] += sum(min(wait.end, until) - max(wait.start, since) for wait in episode.waits)
                total[3] = max(total[3], *(wait.end - wait.start for wait in episode.waits))
                yield episode

    at = recording.selection.at
    worst = heapq.nlargest(
        limit,
        counted(),
        key=lambda each: (at is not None and each.start <= at + 100_000 and at <= each.end, each.waited),
    )
    by_lock = [
        dict(
            zip(
                ("service", "kind", "lock", "episodes", "waits", "waited", "longest"),
                (*key, *total),
                strict=True,
            )
        )
        for key, total in sorted(totals.items(), key=lambda item: -item[1][2])
    ]
    answer = {
        "episodes": [_describe_episode(recording, episode, limit) for episode in worst],
        "episode_count": sum(total[0] for total in totals.values()),
        "locks": by_lock[:limit],
        "lines": _waits_by_line(recording, threshold)[:limit] if lines else [],
        "too_old": too_old(recording),
    }
    return add_exact_locks(recording, answer, threshold, limit)


def _describe_episode(recording: Recording, episode: Episode, limit: int) -> dict[str, Any]:
    longest = heapq.nlargest(limit, episode.waits, key=lambda wait: wait.end - wait.start)
    return {
        "service": episode.process.service,
        "pid": episode.process.pid,
        "lock": episode.name,
        "kind": episode.kind,
        "start": episode.start,
        "end": episode.end,
        "error": episode.error,
        "ongoing": any(wait.ongoing for wait in episode.waits),
        "waiters": len({wait.thread.tid for wait in episode.waits}),
        "waited": episode.waited,
        "holder": describe_hold(recording, episode.main_hold(episode.start, episode.end)),
        "holders": len({hold.thread.key for hold in episode.holds if hold.thread}),
        "lines": _waiters_by_line(recording, episode)[:limit],
        "wait_count": len(episode.waits),
        "waits": [
            describe_thread(wait.thread)
            | describe(recording.stacks.frames(wait.stack))
            | {"start": wait.start, "end": wait.end, "timed": wait.timed}
            | {"holder": describe_hold(recording, episode.main_hold(wait.start + wait.seen, wait.end))}
            for wait in longest
        ],
    }


def _waiters_by_line(recording: Recording, episode: Episode) -> list[dict[str, Any]]:
    callers = own_frames(recording)
    lines: defaultdict[Frame, list[Wait]] = defaultdict(list)
    for wait in sorted(episode.waits, key=lambda wait: wait.start - wait.end):
        lines[callers[wait.stack]].append(wait)
    return [
        describe(recording.stacks.frames(waits[0].stack))
        | {"thread": waits[0].thread.label, "longest": waits[0].end - waits[0].start}
        | {"threads": len({wait.thread.tid for wait in waits}), "waits": len(waits)}
        for waits in lines.values()
    ]


def too_old(recording: Recording) -> list[int]:
    """The pids of the selected processes whose locks and tasks cannot be read."""
    processes = recording.coverage().processes
    return sorted({each.pid for each in processes if each.python.startswith(("3.8", "3.9", "3.10"))})


def read_wait_sites(recording: Recording) -> Callable[[str, Iterable[Sequence[Any]]], tuple[str, str]]:
    """From a service and frames to the kind and the name of what is waited for; empty if not known."""

    def site(service: str, frames: Iterable[Sequence[Any]]) -> tuple[object, ...]:
        return service, *[tuple(frame[:3]) for frame in frames if frame[1]][-SITE_DEPTH:]

    sites: dict[tuple[object, ...], tuple[str, str]] = {}
    for record in recording.records(WaitKind.WAIT_SITES, WaitSites):
        for stack, kind, name in record.fields.sites:
            key = site(record.process.service, recording.stacks.frames(record.chunk.stack[stack]))
            sites[key] = (kind, name if sites.get(key, (kind, name))[1] == name else "")
    return lambda service, frames: sites.get(site(service, frames), ("", ""))


def _lock_runs(recording: Recording) -> Iterator[Run]:
    def is_lock_wait(key: tuple[Chunk, int, int]) -> bool:
        chunk, stack, state = key
        return recording.tell_idle(chunk.stack[stack], chunk.state[state]).activity is Activity.LOCK

    known = Memo(is_lock_wait)

    def wanted(batch: Batch, thread: ThreadRuns) -> bool:
        if known and next(iter(known))[0] is not batch.chunk:
            known.clear()
        pairs = set(zip(thread.runs[1::RUN_FIELDS], thread.runs[2::RUN_FIELDS], strict=True))
        return any(known[batch.chunk, stack, state] for stack, state in pairs)

    return (run for run in read_runs(recording, wanted) if run.state.activity is Activity.LOCK and run.stack)


class _Line:
    def __init__(self, run: Run) -> None:
        self.longest = run
        self.waits = self.waited = 0
        self.threads: set[int] = set()

    def add(self, run: Run) -> None:
        self.waits += 1
        self.waited += run.weight
        self.threads.add(run.thread.tid)
        if run.end - run.start > self.longest.end - self.longest.start:
            self.longest = run


def _waits_by_line(recording: Recording, threshold: int) -> list[dict[str, Any]]:
    waited_for = read_wait_sites(recording)
    sites = Memo[tuple[str, int], tuple[str, str]](
        lambda key: waited_for(key[0], recording.stacks.frames(key[1]))
    )
    callers = own_frames(recording)
    lines: dict[tuple[str, Frame, str, str], _Line] = {}
    for run in _lock_runs(recording):
        if run.end - run.start >= threshold:
            service = run.thread.process.service
            key = (service, callers[run.stack], *sites[service, run.stack])
            (lines.get(key) or lines.setdefault(key, _Line(run))).add(run)
    return [
        describe(recording.stacks.frames(line.longest.stack))
        | {"service": service, "kind": kind, "lock": name, "contention": kind in HELD_KINDS if kind else None}
        | {"waits": line.waits, "waited": line.waited, "threads": len(line.threads)}
        | {"start": line.longest.start, "end": line.longest.end, "timed": line.longest.state.timed}
        for (service, _, kind, name), line in sorted(lines.items(), key=lambda item: -item[1].waited)
    ]


def lock_marks(recording: Recording) -> Iterator[Mark]:
    for episode in read_episodes(recording):
        if episode.end - episode.start >= _MARKED_FROM:
            hold = episode.main_hold(episode.start, episode.end)
            holder = hold.thread.label if hold and hold.thread else "unknown"
            text = f"{episode.name or episode.kind}, held by {holder}"
            yield Mark(episode.process, "lock", episode.start, episode.end, text)
