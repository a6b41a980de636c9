"""Reads a query's files chunk by chunk, and falls back from a summary that cannot be used."""

from collections.abc import Callable, Iterator

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.store import sources
from stackreel.daemon.store.chunks import PART_SIZE, Chunk, read_chunks
from stackreel.daemon.store.payloads import read_payloads
from stackreel.daemon.store.sources import Source
from stackreel.daemon.store.stacks import Stacks
from stackreel.daemon.store.summaries import SUMMARY_VERSION, SummaryKind

Progress = Callable[[int, int], None]  # bytes read in this pass, and in all


class Reader:
    def __init__(self, stacks: Stacks, progress: Progress | None) -> None:
        self._stacks = stacks
        self._progress = progress or (lambda done, total: None)
        # Files that later passes need not read again, up to half of PART_SIZE in all.
        self._kept: dict[str, list[Chunk]] = {}

    def read(self, planned: list[Source], selection: Selection) -> Iterator[Chunk]:
        sizes = [source.size for source in planned]
        done, total = 0, sum(sizes)

        def report(read: int) -> None:
            self._progress(min(total, done + read), total)

        for source, size in zip(planned, sizes, strict=True):
            yield from self._read(source, selection, report)
            done += size

    def _read(self, source: Source, selection: Selection, report: Callable[[int], None]) -> Iterator[Chunk]:
        if source.is_summary:
            report(0)
            if summary := self.read_summary(source, selection):
                yield summary
                return
            chunks = list(source.chunks)
            for narrower in sources.plan(chunks, *selection.span, widest=len(chunks) - 1):
                yield from self._read(narrower, selection, lambda read: report(0))
        elif source.path in self._kept:
            yield from self._kept[source.path]
        else:
            room = PART_SIZE // 2 - sum(chunk.size for kept in self._kept.values() for chunk in kept)
            found: list[Chunk] = []
            for chunk in self._read_file(source, report):
                room -= chunk.size
                found = [*found, chunk] if room > 0 else []
                yield chunk
            if room > 0:
                self._kept[source.path] = found

    def read_summary(self, source: Source, selection: Selection) -> Chunk | None:
        """None if it is gone, damaged, of another version, or too coarse for the selection."""
        found = list(self._read_file(source, lambda read: None))
        if len(found) != 1:
            return None
        summary = found[0]
        whole = not summary.damage and any(entry.kind == SummaryKind.END for entry in summary.entries[-1:])
        has_threads = not selection.thread or summary.header.get("all_threads", False)
        return summary if whole and has_threads and summary.header.get("summary") == SUMMARY_VERSION else None

    def _read_file(self, source: Source, report: Callable[[int], None]) -> Iterator[Chunk]:
        def payloads() -> Iterator[bytes | None]:
            with source.open() as file:
                damaged = False
                for payload, read in read_payloads(file):
                    report(read)
                    if damaged and payload:
                        yield None
                    if not (damaged := payload is None):
                        yield payload
                # The last block of an open chunk may be on its way.
                if damaged and not source.is_growing:
                    yield None

        any_found = False
        try:
            for chunk in read_chunks(
                payloads(), self._stacks, source.path if not source.chunks else "a chunk"
            ):
                any_found = True
                if "summary" in chunk.header and not source.is_summary:
                    raise StackreelError(f"{source.path} is a summary; name the .reel file beside it")
                yield chunk
        except FileNotFoundError:
            return  # retention took it
        if any_found or source.is_summary or source.is_growing:
            return
        if not source.chunks:
            raise StackreelError(
                f"{source.path} is not a Stackreel recording, or is damaged throughout; "
                "`stackreel record` and `stackreel export --format reel` make one"
            )
        lost = Chunk(self._stacks, 0)
        lost.damage.append((source.chunks[0].start, source.chunks[0].end or 0))
        yield lost
