"""The `hang` query: deadlocks, and threads that stayed on one line for long."""

import heapq
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from stackreel.daemon.query.contention import describe_hold, describe_stack, describe_thread, read_episodes
from stackreel.daemon.query.locks import read_wait_sites, too_old
from stackreel.daemon.query.places import describe
from stackreel.daemon.query.recording import Record, Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.series import Mark
from stackreel.daemon.query.states import ON_CPU, is_at_work, takes_from_queue
from stackreel.daemon.query.tasks import TURNSTILES, tasks
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.daemon.store.chunks import Process
from stackreel.sampler.records import Activity
from stackreel.sampler.wait_records import HELD_KINDS, Deadlock, Stuck, WaitKind

_WORKING = ON_CPU | {Activity.RUNNABLE, Activity.GIL}
_MAX_KEPT = 10_000
_RESTATED_WITHIN = 3 * SECOND // 2


def hang(
    recording: Recording,
    threshold: Annotated[int, msgspec.Meta(ge=1)] = 10 * SECOND,
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20,
    stuck: bool = True,
) -> dict[str, Any]:
    """`stuck` adds the threads that stayed put for `threshold`, which takes a pass over the samples."""
    deadlocks = _read_deadlocks(recording)
    explained = {
        (record.process, each.tid)
        for record in deadlocks
        for each in record.fields.cycle + record.fields.behind
    }
    stays = (run for run in _stays(recording, threshold) if run.end - run.start >= threshold) if stuck else ()
    longest = heapq.nlargest(_MAX_KEPT, stays, key=lambda run: run.end - run.start)
    groups = _group(recording, [run for run in longest if run.thread.key not in explained])
    listed = tasks(recording, _MAX_KEPT)["groups"] if stuck else []
    return {
        "deadlocks": [
            _describe_deadlock(recording, record) | {"resolved": _resolved(recording, record, deadlocks)}
            for record in deadlocks
        ],
        "stuck": groups[:limit],
        "stuck_count": len(groups),
        "queued_tasks": sum(each["count"] for each in listed if each["awaits"] in TURNSTILES),
        "threshold": threshold,
        "too_old": too_old(recording),
    }


def _read_deadlocks(recording: Recording) -> list[Record[Deadlock]]:
    """The last record of each deadlock, of those that overlap the selection."""
    latest = {}
    selection = recording.selection
    for record in recording.records(WaitKind.DEADLOCK, Deadlock):
        _, start, end, cycle, behind = record.fields
        if (
            cycle
            and selection.overlaps(start + record.chunk.offset, end + record.chunk.offset)
            and any(selection.has_thread(each.tid, record.thread(each.tid).name) for each in cycle + behind)
        ):
            latest[record.process, start, cycle[0].tid] = record
    return list(latest.values())


def _lasts(recording: Recording, process: Process, end: int) -> bool:
    """Whether something that was last seen at `end` was still so when the selection ends."""
    presence = recording.coverage().processes.get(process)
    return bool(presence and not presence.exited and end >= presence.last - SECOND // 4)


def _resolved(recording: Recording, record: Record[Deadlock], others: list[Record[Deadlock]]) -> bool:
    """Whether the process went on without it. After a long signal handler, it is found anew."""
    presence = recording.coverage().processes.get(record.process)
    last_seen = max(
        other.fields.end + other.chunk.offset
        for other in others
        if other.process == record.process and other.fields.cycle[0].tid == record.fields.cycle[0].tid
    )
    if not (presence and presence.ticks):
        return False
    # The last slot can reach past the last drain, and at a low rate by seconds.
    return presence.last - last_seen > _RESTATED_WITHIN + 2 * presence.sampled // presence.ticks


def _describe_deadlock(recording: Recording, record: Record[Deadlock]) -> dict[str, Any]:
    chunk, (_, start, end, cycle, behind) = record.chunk, record.fields

    def member(stuck: Stuck) -> dict[str, Any]:
        return (
            describe_thread(record.thread(stuck.tid))
            | describe(recording.stacks.frames(chunk.stack[stuck.stack]))
            | {
                "wants": {"kind": stuck.kind, "lock": stuck.name}
                | describe_thread(record.thread(stuck.holder))
            }
        )

    def holding(wanted: Stuck) -> dict[str, Any]:
        took = describe_stack(recording, chunk.stack[wanted.took])
        return {"holds": {"kind": wanted.kind, "lock": wanted.name, "took": took}}

    return {
        "service": record.process.service,
        "pid": record.process.pid,
        "start": start + chunk.offset,
        "end": end + chunk.offset,
        "ongoing": _lasts(recording, record.process, end + chunk.offset),
        "cycle": [member(each) | holding(cycle[n - 1]) for n, each in enumerate(cycle)],
        "behind": [member(each) for each in behind],
    }


def _stays(recording: Recording, threshold: int) -> Iterator[Run]:
    """Each single wait, and each stretch of work during which the stack stayed the same.

    Waits in a row on one line are a loop that goes round, so they are not joined.
    """
    working: dict[tuple[Process, int], Run] = {}
    for run in read_runs(recording, shortest=threshold):
        activity, key = run.state.activity, run.thread.key
        last = working.pop(key, None)
        if (
            last
            and run.follows
            and (
                activity is Activity.SKIPPED
                or (activity in _WORKING and run.stack == last.stack and run.kept)
            )
        ):
            working[key] = last._replace(end=run.end, state=run.state if activity in ON_CPU else last.state)
            continue
        if last:
            yield last
        if activity in _WORKING and run.stack:
            working[key] = run
        elif activity is Activity.IDLE:
            # A queue of the program's own may as well be a pool of connections that has run dry.
            if run.end - run.start >= threshold and takes_from_queue(recording.stacks.frames(run.stack)):
                yield run
        elif run.stack and activity is not Activity.SKIPPED:
            yield run
        if len(working) > _MAX_KEPT:  # most of these threads have ended
            yield working.pop(next(iter(working)))
    yield from working.values()


def _group(recording: Recording, runs: list[Run]) -> list[dict[str, Any]]:
    """Threads that do the same make one row. What still goes on comes first, and what is routine last."""
    if not runs:
        return []
    waited_for = read_wait_sites(recording)
    on_locks = {run.thread.key for run in runs if run.state.activity is Activity.LOCK}
    waits = {
        (wait.thread.key, wait.stack): (episode, wait)
        for episode in (read_episodes(recording) if on_locks else ())
        for wait in episode.waits
        if wait.thread.key in on_locks and wait.end - wait.start >= (runs[-1].end - runs[-1].start) // 2
    }
    groups: dict[tuple[object, ...], dict[str, Any]] = {}
    for run in runs:
        process, frames = run.thread.process, recording.stacks.frames(run.stack)
        ongoing, (kind, name) = _lasts(recording, process, run.end), waited_for(process.service, frames)
        start, hold = run.start, None
        episode, wait = waits.get((run.thread.key, run.stack), (None, None))
        if episode and wait and wait.start < run.end and wait.end > run.start:
            kind, name, start = episode.kind, episode.name, wait.start
            hold = episode.main_hold(wait.start + wait.seen, wait.end)
        rests = run.state.activity in (Activity.SLEEP, Activity.IDLE) or kind in ("Event", "Condition")
        routine = rests and not (run.state.task or is_at_work(frames))
        key = process, run.stack, run.state.activity, routine or ongoing, name, hold and hold.thread
        if key not in groups:
            groups[key] = describe(frames) | {
                "service": process.service,
                "pid": process.pid,
                "threads": [],
                "start": start,
                "end": run.end,
                "ongoing": ongoing,
                "activity": run.state.activity.value,
                "call": run.state.call,
                "timed": run.state.timed,
                "kind": kind,
                "lock": name,
                "contention": kind in HELD_KINDS,
                "holder": describe_hold(recording, hold),
                "routine": routine,
            }
        if run.thread.label not in groups[key]["threads"]:
            groups[key]["threads"].append(run.thread.label)
    return sorted(groups.values(), key=lambda group: (group["routine"], not group["ongoing"]))


def deadlock_marks(recording: Recording) -> Iterator[Mark]:
    for record in _read_deadlocks(recording):
        _, start, end, cycle, _ = record.fields
        text = ", ".join(record.thread(each.tid).label for each in cycle)
        yield Mark(record.process, "deadlock", start + record.chunk.offset, end + record.chunk.offset, text)
