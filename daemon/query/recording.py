"""What every query reads: the selected part of some files or of the store, decoded as it is needed.

profile.py, series.py and timeline.py are the usual ways in. Each pass reads chunk after chunk, so a
query's memory is what it keeps.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.coverage import DAMAGE, NOT_SAMPLED, SHORTEST_GAP, Coverage
from stackreel.daemon.query.places import is_own
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.query.states import QUEUE_GET, WAITS, is_idle
from stackreel.daemon.store import sources
from stackreel.daemon.store.chunks import (
    MALFORMED,
    Chunk,
    Entry,
    Memo,
    Process,
    Thread,
    decode,
)
from stackreel.daemon.store.reader import Progress, Reader
from stackreel.daemon.store.sources import Source
from stackreel.daemon.store.stacks import Stacks
from stackreel.daemon.store.summaries import StoredTotals, SummaryKind
from stackreel.sampler.records import Activity, Exit, Gap, Kind, State
from stackreel.sampler.wait_records import WaitKind, WaitSites

T = TypeVar("T")


class Record(NamedTuple, Generic[T]):
    """Add `chunk.offset` to its times, and look its numbers up in `chunk`."""

    fields: T
    process: Process
    chunk: Chunk
    key: int
    block: int

    def thread(self, tid: int) -> Thread:
        return self.chunk.thread(self.key, tid, self.block)


class Recording:
    def __init__(
        self, paths: Sequence[str | Source], selection: Selection, progress: Progress | None = None
    ) -> None:
        """Each path is a .reel file, or one owner's folder in the store."""
        self.paths = paths
        self.selection = selection
        self.stacks = Stacks()
        self.use_summaries = True
        self.reader = Reader(self.stacks, progress)
        self._coverage: Coverage | None = None
        self._decoded: dict[Entry, Batch] = {}
        self._room = 0  # for more of those, in bytes of their records
        # Stacks that wait in a queue that is written in C, and so show no frame of it.
        self.queue_waits: set[int] = set()
        self._idle: Memo[tuple[int, State], bool] = Memo(
            lambda key: is_idle(
                self.stacks.frames(key[0]) + [QUEUE_GET] * (key[0] in self.queue_waits), key[1]
            )
        )

    def within(self, **changes: Any) -> "Recording":
        """The same files and stack numbers, with some fields of the selection replaced."""
        other = copy.copy(self)
        other.selection = self.selection._replace(**changes)
        other._coverage = None
        return other

    def over(self, paths: Sequence[str | Source]) -> "Recording":
        """The same selection and stack numbers in other files."""
        other = self.within()
        other.paths = paths
        return other

    def tell_idle(self, stack: int, state: State) -> State:
        """The state, with the activity IDLE if the stack shows a wait for work."""
        if state.activity in WAITS and self._idle[stack, state]:
            return state._replace(activity=Activity.IDLE)
        return state

    def selects(self, process: Process) -> bool:
        return self.selection.has_process(process.pid, process.service)

    def batches(self) -> Iterator[Batch]:
        """The selected processes and threads, cut to the range; in order of time for each process."""
        for _, batches in self.scan(summaries=False):
            yield from batches

    def records(self, kind: str, shape: type[T]) -> Iterator[Record[T]]:
        """Records whose first field names a selected process, from every chunk that overlaps the range."""
        for chunk in self.chunks(summaries=False):
            yield from self.records_in(chunk, kind, shape)

    def records_in(self, chunk: Chunk, kind: str, shape: type[T]) -> Iterator[Record[T]]:
        for entry in chunk.entries:
            if entry.kind == kind and entry.key is not None and self.selects(chunk.process[entry.key]):
                try:
                    fields = decode(entry.fields, shape)
                except MALFORMED:
                    chunk.damage.append((entry.written, entry.written))
                else:
                    yield Record(fields, chunk.process[entry.key], chunk, entry.key, entry.block)

    def coverage(self) -> Coverage:
        """Costs nothing once a scan has run to its end."""
        if self._coverage is None:
            for _, batches in self.scan(summaries=True):
                for _ in batches:
                    pass
        assert self._coverage
        return self._coverage

    def scan(self, summaries: bool) -> Iterator[tuple[Chunk, Iterator[Batch]]]:
        """Each chunk with its batches, which must be used up. A summary is a chunk without any."""
        coverage = Coverage()
        for chunk in self.chunks(summaries):
            self._note_queues(chunk)
            yield chunk, self._batches_in(chunk, coverage)
            self._note_absences(chunk, coverage)
        for process in coverage.exits & coverage.processes.keys():
            coverage.processes[process].exited = True
        self._coverage = coverage

    def _note_queues(self, chunk: Chunk) -> None:
        for record in self.records_in(chunk, WaitKind.WAIT_SITES, WaitSites):
            stacks = {chunk.stack[number] for number, kind, _ in record.fields.sites if kind == "Queue"}
            if new := {stack for stack in stacks - self.queue_waits if is_own(self.stacks.leaf(stack))}:
                self.queue_waits |= new
                self._idle.clear()

    def _batches_in(self, chunk: Chunk, coverage: Coverage) -> Iterator[Batch]:
        since, until = self.selection.span
        selected = Memo[int, bool](lambda key: self.selects(chunk.process[key]))
        for entry in chunk.entries:
            # Samples are written after they were taken.
            if entry.kind != Kind.SAMPLES or entry.key is None or entry.written < since - 1_000_000:
                continue
            if not selected[entry.key]:
                coverage.others.add(chunk.process[entry.key].service)
                continue
            try:
                batch = self._decode(chunk, entry).clip(since, until)
            except MALFORMED:
                chunk.damage.append((entry.written, entry.written))
                continue
            if batch and batch.start < batch.end:
                samples = batch.samples
                coverage.add(
                    batch.process, batch.start, batch.end, samples.ticks * samples.interval, samples.ticks
                )
                for start, end in batch.holes(SHORTEST_GAP) if samples.missed else ():
                    coverage.gaps.add((start, end, NOT_SAMPLED, batch.process))
                if self.selection.thread:
                    batch = self._only_selected_threads(batch)
                    coverage.has_thread |= bool(batch.samples.threads)
                yield batch

    def expect_many_passes(self) -> None:
        """Keeps batches as they are decoded, up to about 80 MB of memory."""
        self._room = 8 << 20

    def _decode(self, chunk: Chunk, entry: Entry) -> Batch:
        if self._decoded and (batch := self._decoded.get(entry)) and batch.chunk is chunk:
            return batch
        batch = Batch.decode(chunk, entry)
        if self._room > 0:
            self._room -= len(entry.fields)
            self._decoded[entry] = batch
        return batch

    def _only_selected_threads(self, batch: Batch) -> Batch:
        has_thread = self.selection.has_thread
        threads = [
            each for each in batch.samples.threads if has_thread(each.tid, batch.thread(each.tid).name)
        ]
        samples = batch.samples._replace(threads=threads, cpu=sum(each.cpu for each in threads))
        return batch._replace(samples=samples)

    def _note_absences(self, chunk: Chunk, coverage: Coverage) -> None:
        overlaps, offset = self.selection.overlaps, chunk.offset
        if "summary" in chunk.header:
            for record in self.records_in(chunk, SummaryKind.PRESENCE, tuple[int, int, int, int, int]):
                coverage.add(record.process, *record.fields[1:])
            if self.selection.thread and not coverage.has_thread:
                coverage.has_thread = any(
                    self.selection.has_thread(*thread[:2])
                    for totals in self.records_in(chunk, SummaryKind.THREAD_TOTALS, StoredTotals)
                    for thread in totals.fields[2]
                )
            coverage.others.update(each.service for each in chunk.process.values() if not self.selects(each))
        for ended in self.records_in(chunk, Kind.EXIT, Exit):
            if ended.fields.time + offset <= self.selection.span[1]:
                coverage.exits.add(ended.process)
        for entry in chunk.entries:
            if entry.kind == Kind.GAP:
                process = None if entry.key is None else chunk.process[entry.key]
                try:
                    _, start, end, reason = decode(entry.fields, Gap)
                except MALFORMED:
                    start, end, reason = entry.written - offset, entry.written - offset, DAMAGE
                if overlaps(start + offset, end + offset) and (not process or self.selects(process)):
                    coverage.gaps.add((start + offset, end + offset, reason, process))
        coverage.gaps.update(
            (start, end, DAMAGE, None) for start, end in chunk.damage if overlaps(start, end)
        )

    def chunks(self, summaries: bool) -> Iterator[Chunk]:
        return self.reader.read(self.plan(summaries), self.selection)

    def plan(self, summaries: bool) -> list[Source]:
        planned: list[Source] = []
        for path in self.paths:
            if isinstance(path, Source):
                planned.append(path)
            elif sources.is_folder(path):
                planned += sources.plan_folder(path, *self.selection.span, summaries and self.use_summaries)
            else:
                planned.append(Source(path))
        return planned
