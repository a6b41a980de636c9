"""The `dump` query: every thread's stack at one moment."""

from dataclasses import dataclass
from typing import Any

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.daemon.store.chunks import Process
from stackreel.sampler.records import CONTINUED, Activity

# A sample further from the moment than this, or than two slots, says nothing about it.
_NEAR = 2 * SECOND
_LOOK_BACK = 60 * SECOND


@dataclass(slots=True)
class _Latest:
    seen: Run  # the last that was not skipped, if there is one
    end: int  # of the last run that began by the moment
    goes_on: bool = False


def dump(recording: Recording) -> dict[str, Any]:
    """At the selection's `at`, or else at its last sample. A thread that was skipped shows its last stack."""
    present = recording.coverage().processes
    if not present:
        return {}
    at = recording.selection.at
    if at is None:
        at = max(presence.last for presence in present.values()) - 1
    since, until = recording.selection.span
    nearby = recording.within(since=max(since, at - _LOOK_BACK), until=min(until, at + _NEAR))
    latest: dict[tuple[Process, int], _Latest] = {}
    for run in read_runs(nearby):
        known = latest.get(run.thread.key)
        if run.start <= at:
            skipped = run.state.activity is Activity.SKIPPED
            latest[run.thread.key] = _Latest(known.seen if known and skipped else run, run.end)
        elif known:
            known.goes_on = True

    processes: dict[Process, list[dict[str, Any]]] = {}
    for (process, _), known in latest.items():
        presence = nearby.coverage().processes[process]
        # Processes are drained in turn, so the last samples of each are a little apart.
        moment = at if presence.exited else min(at, presence.last - 1)
        slots = 2 * known.seen.interval
        if at - known.end < max(_NEAR, slots) and (known.goes_on or moment - known.end < slots):
            processes.setdefault(process, []).append(_describe(recording, known.seen, at))
    if not processes and (recording.coverage().has_thread or not recording.selection.thread):
        raise StackreelError(
            "nothing selected has a sample at that moment; `stackreel top` shows what was recorded"
        )
    return {
        "time": at,
        "processes": [
            {
                "pid": process.pid,
                "service": process.service,
                "program": process.program,
                "python": process.python,
                "threads": sorted(threads, key=lambda thread: (thread["tid"] != process.pid, thread["tid"])),
            }
            for process, threads in sorted(processes.items(), key=lambda item: (item[0].service, item[0].pid))
        ],
    }


def _describe(recording: Recording, run: Run, at: int) -> dict[str, Any]:
    return {
        "tid": run.thread.tid,
        "name": run.thread.name,
        "activity": run.state.activity.value,
        "call": run.state.call,
        "gil": run.state.gil,
        "task": run.state.task,
        "since": run.start,
        "began_earlier": run.kept == CONTINUED,
        "age": max(0, at - run.end),  # of the sample, when the thread had none at that moment
        "stack": [list(frame[:3]) for frame in recording.stacks.frames(run.stack)],
    }
