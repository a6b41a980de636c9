"""Compressing a chunk that has ended or was left open by a crash. These functions block."""

import contextlib
import itertools
import os
from collections.abc import Iterable

from stackreel.daemon.store.blocks import FRAME_SIZE, clock_of, split_blocks
from stackreel.daemon.store.paths import PARTIAL, ChunkFile, list_chunks, list_names

_LEVEL = 16  # 19 saves under 1% more, for up to three times the CPU
_HOPELESS = 0.9  # of its size after a quick try, as for an exact trace's batches, which come compressed


def close_chunk(chunk: ChunkFile) -> ChunkFile | None:
    """Returns the closed chunk, or None if there was not one good block in it.

    A crash at any point leaves the open chunk, the closed one, or both, and both count as one.
    Damaged bytes are kept, so that readers still say that something was lost.
    """
    import zstandard

    with open(chunk.path, "rb") as file:
        data = file.read()
    last, cuts = None, [0]
    for span in split_blocks(data):
        last = span.payload or last
        if span.end - cuts[-1] >= FRAME_SIZE or span.end == len(data):
            cuts.append(span.end)
    closed = chunk._replace(end=clock_of(last).wall) if last else None
    if closed:
        quick, thorough = (zstandard.ZstdCompressor(level, write_checksum=True) for level in (1, _LEVEL))

        def compress(frame: bytes) -> bytes:
            packed = quick.compress(frame)
            return packed if len(packed) > _HOPELESS * len(frame) else thorough.compress(frame)

        write_whole(closed.path, (compress(data[a:b]) for a, b in itertools.pairwise(cuts)))
    os.unlink(chunk.path)
    return closed


def write_whole(path: str, parts: Iterable[bytes]) -> None:
    """Afterwards, even after a power cut, `path` has all of `parts` or is as it was."""
    try:
        with open(path + PARTIAL, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file)
        os.replace(path + PARTIAL, path)
    except OSError:
        remove(path + PARTIAL)
        raise
    sync_folder(os.path.dirname(path))


def sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_leftovers(folder: str) -> None:
    """Removes what a crash left half done. Nothing else may be writing closed chunks or summaries."""
    for chunk in list_chunks(folder):
        if chunk.end is not None:
            remove(chunk._replace(end=None).path)
    for name in list_names(folder):
        if name.endswith(PARTIAL):
            remove(f"{folder}/{name}")


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
