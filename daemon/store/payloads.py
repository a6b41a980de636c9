"""From a file to the payloads of its blocks. Any byte may be wrong, and the file may end anywhere."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

import msgpack
import zstandard

from stackreel.daemon.store.blocks import BLOCK_MARK, ZSTD_MARK, clock_of, split_blocks
from stackreel.daemon.store.sources import Source

# zstd can expand 30,000 times, so input is fed in small pieces and a frame's output has a limit.
_PIECE = 2048
MAX_FRAME = 128 << 20
_WINDOW = 1 << 16


def read_payloads(file: BinaryIO) -> Iterator[tuple[bytes | None, int]]:
    """Each payload, or None for a stretch that is damaged, with how much of the file has been read."""
    size = os.fstat(file.fileno()).st_size
    if os.pread(file.fileno(), len(BLOCK_MARK), 0) == BLOCK_MARK or str(file.name).endswith(".open"):
        for span in split_blocks(os.pread(file.fileno(), min(size, 4 * MAX_FRAME), 0)):
            yield span.payload, span.end
        return
    decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_FRAME)
    start = 0
    while start < size:
        data, end = _read_frame(file.fileno(), start, decompressor)
        start = end or _find_frame(file.fileno(), start + 1, size)
        for span in split_blocks(data):
            yield span.payload, start
        if not end:
            yield None, start


def _read_frame(descriptor: int, at: int, decompressor: zstandard.ZstdDecompressor) -> tuple[bytes, int]:
    """What could be decompressed, and where the frame ends; 0 if it is cut or damaged."""
    stream = decompressor.decompressobj()
    parts: list[bytes] = []
    size = 0
    while size <= MAX_FRAME and (piece := os.pread(descriptor, _PIECE, at)):
        try:
            parts.append(stream.decompress(piece))
        except zstandard.ZstdError:
            break
        size += len(parts[-1])
        at += len(piece)
        if stream.eof:
            return b"".join(parts), at - len(stream.unused_data)
    return b"".join(parts), 0


def _find_frame(descriptor: int, at: int, size: int) -> int:
    for window in range(at, size, _WINDOW):
        found = os.pread(descriptor, _WINDOW + len(ZSTD_MARK), window).find(ZSTD_MARK)
        if found >= 0:
            return window + found
    return size


def last_written(path: str) -> int | None:
    """The wall time of a file's latest block."""
    latest = None
    with (
        contextlib.suppress(OSError, ValueError, TypeError, msgpack.UnpackException),
        Source(path).open() as file,
    ):
        for payload, _ in read_payloads(file):
            if payload:
                latest = max(latest or 0, clock_of(payload).wall)
    return latest
