"""Where chunks live, and what their names say.

    DIRECTORY/OWNER/START.open          being written, or left by a crash
    DIRECTORY/OWNER/START-END.reel      closed and compressed
    DIRECTORY/OWNER/START-END.summary   made from the closed chunk; may be missing

OWNER is a user id, with 0 for admins only. START and END are microseconds of wall time, and cover
all of the chunk's samples and gaps.
"""

import os
import re
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

_CHUNK_NAME = re.compile(r"(\d+)(?:\.open|-(\d+)\.reel)", re.ASCII)
# A file has this after its name until it is complete.
PARTIAL = ".partial"


class ChunkFile(NamedTuple):
    folder: str
    start: int
    end: int | None = None  # None while it is open

    @property
    def path(self) -> str:
        if self.end is None:
            return f"{self.folder}/{self.start}.open"
        return f"{self.folder}/{self.start}-{self.end}.reel"

    @property
    def summary_path(self) -> str:
        return f"{self.folder}/{self.start}-{self.end}.summary"

    def overlaps(self, since: int | None, until: int | None) -> bool:
        begins_in_time = until is None or self.start <= until
        return begins_in_time and (since is None or self.end is None or self.end >= since)

    def open(self) -> BinaryIO:
        """Also finds a chunk that was closed since it was listed. FileNotFoundError if retention took it."""
        try:
            return open(self.path, "rb")
        except FileNotFoundError:
            for chunk in list_chunks(self.folder):
                if chunk.start == self.start:
                    return open(chunk.path, "rb")
            raise


def owner_folder(directory: str, owner: int) -> str:
    return f"{directory}/{owner}"


def list_owners(directory: str) -> list[int]:
    return sorted(int(name) for name in list_names(directory) if name.isascii() and name.isdigit())


def parse_name(folder: str, name: str) -> ChunkFile | None:
    match = _CHUNK_NAME.fullmatch(name)
    return match and ChunkFile(folder, int(match[1]), int(match[2]) if match[2] else None)


def list_chunks(folder: str) -> list[ChunkFile]:
    """One owner's chunks, oldest first. One that exists both open and closed is listed once, as closed."""
    chunks: dict[int, ChunkFile] = {}
    for name in list_names(folder):
        if (chunk := parse_name(folder, name)) and (chunk.end is not None or chunk.start not in chunks):
            chunks[chunk.start] = chunk
    return [chunks[start] for start in sorted(chunks)]


def find_chunks(
    directory: str, owners: Iterable[int], since: int | None = None, until: int | None = None
) -> list[ChunkFile]:
    folders = (owner_folder(directory, owner) for owner in owners)
    return [chunk for folder in folders for chunk in list_chunks(folder) if chunk.overlaps(since, until)]


def list_names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []
