"""The `reel` query: a recording of its own that holds the selection and nothing else, not even a name."""

import itertools
from collections.abc import Iterable
from typing import Any

import msgpack

from stackreel.daemon.query import table
from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.coverage import DAMAGE
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.chunks import MALFORMED, Chunk, Entry
from stackreel.daemon.store.rewriting import ChunkWriter
from stackreel.sampler.records import RUN_FIELDS, Kind


class Copy:
    """What a function in `table.COPIERS` gets beside a record's fields. Its process is renumbered for it."""

    def __init__(self, recording: Recording, chunk: Chunk, writer: ChunkWriter, entry: Entry) -> None:
        self.selection = recording.selection
        self.chunk = chunk
        self.entry = entry
        self._writer = writer

    def stack(self, number: int) -> int:
        return self._writer.stack[self.chunk.stack[number]]

    def frame(self, number: int) -> int:
        return self._writer.frame[self.chunk.frame(number)]

    def string(self, number: int) -> int:
        return self._writer.string[self.chunk.string(number)]

    def state(self, number: int) -> int:
        return self._writer.state[self.chunk.state[number]]

    def thread(self, tid: int) -> int:
        """Keeps the thread's name."""
        self._writer.name_thread(self.chunk.thread(self.entry.key or 0, tid, self.entry.block))
        return tid

    def has_thread(self, tid: int) -> bool:
        return self.selection.has_thread(
            tid, self.chunk.thread(self.entry.key or 0, tid, self.entry.block).name
        )

    def overlaps(self, start: int, end: int) -> bool:
        """Takes a record's own times."""
        return self.selection.overlaps(start + self.chunk.offset, end + self.chunk.offset)


def copy_gap(fields: list[Any], copy: Copy) -> list[Any] | None:
    key, start, end, reason = fields
    since, until = (edge - copy.chunk.offset for edge in copy.selection.span)
    return [key, max(start, since), min(end, until), reason] if copy.overlaps(start, end) else None


def copy_exit(fields: list[Any], copy: Copy) -> list[Any] | None:
    return fields if copy.overlaps(fields[1], fields[1]) else None


def copy_suspensions(fields: list[Any], copy: Copy) -> list[Any] | None:
    key, start, holds = fields
    kept: list[int] = []
    for after, tid, length in zip(*[iter(holds)] * 3, strict=True):
        if copy.overlaps(start + after, start + after + length) and copy.has_thread(tid):
            kept += after, copy.thread(tid), length
    return [key, start, kept] if kept else None


def reel(recording: Recording) -> dict[str, Any]:
    parts: list[bytes] = []
    left_out: set[str] = set()
    for chunk, batches in recording.scan(summaries=False):
        identity = (chunk.entries[0].written if chunk.entries else 0) + len(parts)
        writer = ChunkWriter(recording.stacks, {"host": chunk.header.get("host", "")}, identity)
        _copy_chunk(recording, chunk, batches, writer, left_out)
        parts.append(writer.finish())
    return {"data": b"".join(parts), "left_out": sorted(left_out)}


def _copy_chunk(
    recording: Recording, chunk: Chunk, batches: Iterable[Batch], writer: ChunkWriter, left_out: set[str]
) -> None:
    remaining = iter(batches)
    batch = next(remaining, None)
    for (block, written), entries in itertools.groupby(chunk.entries, lambda entry: entry[3:]):
        while batch and batch.block <= block:
            _copy_batch(batch, writer)
            batch = next(remaining, None)
        for entry in entries:
            if entry.kind == Kind.SAMPLES or not (
                entry.key is None or recording.selects(chunk.process[entry.key])
            ):
                continue
            if entry.kind not in table.COPIERS:
                left_out.add(entry.kind)
                continue
            try:
                copier = table.load(table.COPIERS[entry.kind])
                if fields := copier(msgpack.unpackb(entry.fields), Copy(recording, chunk, writer, entry)):
                    key = fields[0] if entry.key is None else writer.process[chunk.process[entry.key]]
                    writer.add(entry.kind, key, *fields[1:])
            except (*MALFORMED, OverflowError):
                chunk.damage.append((written, written))
        writer.end_block(Clock(max(0, written - chunk.offset), written))
    for start, end in sorted(set(chunk.damage)):
        if recording.selection.overlaps(start, end):
            writer.add(Kind.GAP, None, start - chunk.offset, end - chunk.offset, DAMAGE)
            writer.end_block(Clock(max(0, end - chunk.offset), end))


def _copy_batch(batch: Batch, writer: ChunkWriter) -> None:
    chunk, threads = batch.chunk, []
    for thread in batch.samples.threads:
        writer.name_thread(batch.thread(thread.tid))
        runs = thread.runs.copy()
        runs[1::RUN_FIELDS] = [writer.stack[chunk.stack[number]] for number in runs[1::RUN_FIELDS]]
        runs[2::RUN_FIELDS] = [writer.state[chunk.state[number]] for number in runs[2::RUN_FIELDS]]
        threads.append(thread._replace(runs=runs))
    writer.add(Kind.SAMPLES, *batch.samples._replace(process=writer.process[batch.process], threads=threads))
