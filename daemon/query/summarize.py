"""Makes a summary of each closed chunk, and rolls summaries up by hour, quarter of a day and day.

A query over any range then reads a few summaries of each width, and only the chunks at its two ends.
"""

import contextlib
import itertools
import os
from collections import defaultdict

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND, Selection
from stackreel.daemon.query.series import Steps, add_steps, new_steps, read_marks, read_steps
from stackreel.daemon.query.totals import Totals, read_totals
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.chunks import Process
from stackreel.daemon.store.closing import remove, write_whole
from stackreel.daemon.store.paths import ChunkFile, list_chunks
from stackreel.daemon.store.rewriting import ChunkWriter
from stackreel.daemon.store.sources import plan, summary_path
from stackreel.daemon.store.summaries import SERIES_STEP, SUMMARY_VERSION, SummaryKind
from stackreel.sampler.records import Kind
from stackreel.sampler.wait_records import WaitKind

PERIODS = [hours * 3600 * SECOND for hours in (1, 6, 24)]
# A chunk begins a moment before the round time at which the previous one ended.
_EARLY = 5 * SECOND
# Summaries larger than this in all are not rolled up, which bounds the time and memory of doing so.
MAX_ROLLED_SIZE = 8 << 20


def summarize_folder(folder: str) -> None:
    chunks = list_chunks(folder)
    groups = [[chunk] for chunk in reversed(chunks)]
    for period in PERIODS:
        periods = itertools.groupby(chunks, lambda chunk: (chunk.start + _EARLY) // period)  # noqa: B023
        # The newest period is not over. Retention eats into the oldest, which would undo its roll-up.
        groups += [list(group) for _, group in periods][1:-1]
    for group in groups:
        if all(chunk.end for chunk in group) and not os.path.exists(summary_path(group)):
            with contextlib.suppress(StackreelError):  # a chunk of a newer format; a query will say so
                _write_summary(group)


def _write_summary(group: list[ChunkFile]) -> None:
    everything = Selection()
    sources = list(plan(group, *everything.span, widest=len(group) - 1))
    if len(group) > 1 and sum(source.size for source in sources) > MAX_ROLLED_SIZE:
        return
    write_whole(summary_path(group), [summarize(Recording(sources, everything))])
    if not all(os.path.exists(chunk.path) for chunk in group):
        remove(summary_path(group))


def summarize(recording: Recording) -> bytes:
    recording.expect_many_passes()
    detailed = read_totals(recording, detailed=True)
    coverage = recording.coverage()
    header = {"summary": SUMMARY_VERSION, "all_threads": detailed.has_all_threads}
    writer = ChunkWriter(recording.stacks, header, 0)
    for process, presence in coverage.processes.items():
        key = writer.process[process]
        waited_in = {
            stack for own in detailed.processes[process].threads.values() for stack, _ in own.weights
        }
        if queues := sorted(recording.queue_waits & waited_in):
            writer.add(WaitKind.WAIT_SITES, key, [(writer.stack[stack], "Queue", "") for stack in queues])
        writer.add(SummaryKind.PRESENCE, key, presence.first, presence.last, presence.sampled, presence.ticks)
    for process in coverage.exits:
        writer.add(Kind.EXIT, writer.process[process], 0)
    for start, end, reason, whose in coverage.gaps:
        writer.add(Kind.GAP, whose and writer.process[whose], start, end, reason)
    _add_totals(writer, SummaryKind.TOTALS, detailed.coarse())
    _add_totals(writer, SummaryKind.THREAD_TOTALS, detailed)
    _add_series(writer, recording)
    marks = defaultdict(list)
    for mark in read_marks(recording):
        marks[mark.process].append(mark[1:])
    for process, found in marks.items():
        writer.add(SummaryKind.MARKS, writer.process[process], found)
    writer.add(SummaryKind.END)
    writer.end_block(Clock(0, 0))
    return writer.finish()


def _add_totals(writer: ChunkWriter, kind: SummaryKind, totals: Totals) -> None:
    for process, sums in totals.processes.items():
        threads = []
        for thread, own in sums.threads.items():
            rows = sorted(
                (writer.stack[stack], writer.state[state], weight)
                for (stack, state), weight in own.weights.items()
            )
            threads.append((*thread[1:], own.cpu, list(itertools.chain.from_iterable(rows))))
        writer.add(kind, writer.process[process], sums.cpu, threads)


def _add_series(writer: ChunkWriter, recording: Recording) -> None:
    processes: defaultdict[Process, Steps] = defaultdict(new_steps)
    for _, found in read_steps(recording, SERIES_STEP):
        for process, steps in found.items():
            add_steps(processes[process], steps.items())
    for process, steps in processes.items():
        flat = [value for number, columns in steps.items() for value in (number, *columns)]
        writer.add(SummaryKind.SERIES, writer.process[process], flat)
