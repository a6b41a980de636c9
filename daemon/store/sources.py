"""Chooses the files that a query reads: a summary where one stands for whole chunks, else the chunks.

OWNER/START-END.summary         of the closed chunk with that name
OWNER/START-END-COUNT.summary   of COUNT chunks in a row, from the one at START to the one ending at END
"""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from stackreel.config.errors import StackreelError
from stackreel.daemon.store.paths import ChunkFile, list_chunks, list_names

_SUMMARY_NAME = re.compile(r"(\d+)-(\d+)(?:-(\d+))?\.summary", re.ASCII)


class Source(NamedTuple):
    path: str
    chunks: tuple[ChunkFile, ...] = ()  # those of the store that it is, or stands for

    @property
    def is_summary(self) -> bool:
        return bool(self.chunks) and self.path.endswith(".summary")

    @property
    def is_growing(self) -> bool:
        return bool(self.chunks) and self.chunks[0].end is None

    @property
    def size(self) -> int:
        try:
            return os.stat(self.path).st_size
        except OSError:
            return 0

    def open(self) -> BinaryIO:
        if self.chunks and not self.is_summary:
            return self.chunks[0].open()
        if not self.chunks and not os.path.isfile(self.path):
            problem = "is not a regular file" if os.path.exists(self.path) else "does not exist"
            raise StackreelError(f"{self.path} {problem}; name a .reel file")
        return open(self.path, "rb")


def is_folder(path: str | Source) -> bool:
    """An owner's folder does not exist until something of theirs is recorded."""
    if isinstance(path, Source):
        return False
    return os.path.isdir(path) or (os.path.basename(path).isdigit() and not os.path.exists(path))


def summary_path(chunks: list[ChunkFile]) -> str:
    if len(chunks) == 1:
        return chunks[0].summary_path
    return f"{chunks[0].folder}/{chunks[0].start}-{chunks[-1].end}-{len(chunks)}.summary"


def plan_folder(folder: str, since: int, until: int, summaries: bool) -> Iterator[Source]:
    chunks = [chunk for chunk in list_chunks(folder) if chunk.overlaps(since + 1, until - 1)]
    return plan(chunks, since, until, len(chunks) if summaries else 0)


def plan(chunks: list[ChunkFile], since: int, until: int, widest: int) -> Iterator[Source]:
    """Uses no summary of more than `widest` chunks."""
    counts: dict[int, list[tuple[int, int]]] = {}
    for name in list_names(chunks[0].folder) if widest and chunks else ():
        if match := _SUMMARY_NAME.fullmatch(name):
            start, end, count = int(match[1]), int(match[2]), int(match[3] or 1)
            if since <= start and end <= until and 0 < count <= widest:
                counts.setdefault(start, []).append((count, end))
    at = 0
    while at < len(chunks):
        for count, end in sorted(counts.get(chunks[at].start, ()), reverse=True):
            group = chunks[at : at + count]
            if (
                len(group) == count
                and group[-1].end == end
                and all((c.end or until + 1) <= until for c in group)
            ):
                yield Source(summary_path(group), tuple(group))
                at += count
                break
        else:
            yield Source(chunks[at].path, (chunks[at],))
            at += 1
