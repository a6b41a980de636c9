"""CPU, waits and marks over time, for each service. Steps of ten seconds or more come from summaries."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from stackreel.daemon.query import table
from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.chunks import Chunk, Memo, Process
from stackreel.daemon.store.sources import Source
from stackreel.daemon.store.summaries import SERIES_STEP, StoredMarks, SummaryKind
from stackreel.sampler.records import RUN_FIELDS, Activity

# Microseconds in a step. `cpu` is the kernel's count, `sampled` the processes' time that has samples, and
# the rest are threads' time in that activity, idleness left out.
COLUMNS = ("cpu", "sampled", "gc", "runnable", "gil", "lock", "io", "sleep", "python", "native")
_COLUMN_OF = {Activity(name): index for index, name in enumerate(COLUMNS) if index > 1}
_STEPS = [SECOND * seconds for seconds in (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600)]
MAX_MARKS = 500  # of each kind and service; the longest stay

Steps = defaultdict[int, list[int]]


class Mark(NamedTuple):
    process: Process
    kind: str  # such as "stall", "gc" or "lock"
    start: int
    end: int
    text: str


def new_steps() -> Steps:
    return defaultdict(lambda: [0] * len(COLUMNS))


def read_steps(recording: Recording, step: int) -> Iterator[tuple[Chunk, dict[Process, Steps]]]:
    """For each chunk, its processes' columns by the number of the step since 1970."""
    summaries = step % SERIES_STEP == 0 and not recording.selection.thread
    for chunk, batches in recording.scan(summaries):
        found: dict[Process, Steps] = defaultdict(new_steps)
        _add_batches(recording, chunk, batches, step, found)
        for record in recording.records_in(chunk, SummaryKind.SERIES, tuple[int, list[int]]):
            rows = zip(*[iter(record.fields[1])] * (1 + len(COLUMNS)), strict=False)
            add_steps(found[record.process], ((row[0] * SERIES_STEP // step, row[1:]) for row in rows))
        yield chunk, found


def add_steps(steps: Steps, more: Iterable[tuple[int, Iterable[int]]]) -> None:
    for number, columns in more:
        steps[number] = list(map(int.__add__, steps[number], columns))


def _add_batches(
    recording: Recording, chunk: Chunk, batches: Iterable[Batch], step: int, found: dict[Process, Steps]
) -> None:
    def find_column(key: tuple[int, int]) -> int:
        return _COLUMN_OF.get(recording.tell_idle(chunk.stack[key[0]], chunk.state[key[1]]).activity, -1)

    column_of = Memo(find_column)
    for whole in batches:
        for number in range(whole.start // step, (whole.end - 1) // step + 1):
            if not (batch := whole.clip(number * step, (number + 1) * step)):
                continue
            interval = batch.samples.interval
            # The last column takes the activities that have none.
            sums = [batch.samples.cpu, batch.samples.ticks * interval] + [0] * (len(COLUMNS) - 1)
            for _, _, _, runs, boosts in batch.samples.threads:
                for ticks, stack, state, _ in zip(*[iter(runs)] * RUN_FIELDS, strict=False):
                    sums[column_of[stack, state]] += ticks * interval
                for index, boost in zip(*[iter(boosts)] * 2, strict=False) if boosts else ():
                    sums[column_of[runs[index * RUN_FIELDS + 1], runs[index * RUN_FIELDS + 2]]] += boost
            add_steps(found[batch.process], [(number, sums)])


def read_marks(recording: Recording) -> list[Mark]:
    """The longest marks of each kind and service, in order of time."""
    longest: defaultdict[tuple[str, str], list[tuple[int, Mark]]] = defaultdict(list)
    for mark in _all_marks(recording):
        heap = longest[mark.process.service, mark.kind]
        (heapq.heappush if len(heap) < MAX_MARKS else heapq.heappushpop)(heap, (mark.end - mark.start, mark))
    return sorted(
        (mark for heap in longest.values() for _, mark in heap), key=lambda mark: (mark.start, mark)
    )


def _all_marks(recording: Recording) -> Iterator[Mark]:
    unsummarized = []
    for source in recording.plan(summaries=not recording.selection.thread):
        if not source.is_summary:
            unsummarized.append(source)
            continue
        chunk = recording.reader.read_summary(source, recording.selection)
        if chunk is None:
            unsummarized += [Source(each.path, (each,)) for each in source.chunks]
            continue
        for record in recording.records_in(chunk, SummaryKind.MARKS, StoredMarks):
            yield from (Mark(record.process, *fields) for fields in record.fields[1])
    for marker in table.MARKERS if unsummarized else ():
        yield from table.load(marker)(recording.over(unsummarized))


def _columns(steps: Steps, numbers: range) -> dict[str, list[int | None]]:
    """As in a profile, time that was seen on a CPU beyond the kernel's count was a wait for one."""
    rows = {}
    for number, sums in steps.items():
        row = rows[number] = dict(zip(COLUMNS, sums, strict=True))
        if (running := row["python"] + row["native"] + row["gc"]) > row["cpu"]:
            row["runnable"] += running - row["cpu"]
            row["gc"] = row["gc"] * row["cpu"] // running
    return {
        name: [rows[number][name] if number in rows else None for number in numbers] for name in COLUMNS[:-2]
    }


def series(
    recording: Recording, points: Annotated[int, msgspec.Meta(ge=1, le=5000)] = 400, marks: bool = True
) -> dict[str, Any]:
    """The `series` query: at most about `points` steps, with None in a step that has no samples."""
    recording.expect_many_passes()
    since, until = recording.selection.since, recording.selection.until
    if since is None or until is None or until - since > points * _STEPS[-1]:
        present = recording.coverage().processes.values()
        since = min((each.first for each in present), default=0)
        until = max((each.last for each in present), default=1)
    least = (until - since) // points
    step = next((step for step in _STEPS if step >= least), -(-least // _STEPS[-1]) * _STEPS[-1])
    services: defaultdict[str, Steps] = defaultdict(new_steps)
    for _, found in read_steps(recording, step):
        for process, steps in found.items():
            add_steps(services[process.service], steps.items())
    numbers = range(since // step, (until - 1) // step + 1)
    return {
        "start": numbers[0] * step,
        "step": step,
        "services": {service: _columns(steps, numbers) for service, steps in sorted(services.items())},
        "marks": [
            {
                "service": process.service,
                "pid": process.pid,
                "kind": kind,
                "start": start,
                "end": end,
                "text": text,
            }
            for process, kind, start, end, text in (read_marks(recording) if marks else ())
        ],
    }
