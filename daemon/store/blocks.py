"""The framing of a chunk, and the records that the daemon adds to the sampler's. No I/O.

A chunk is a msgpack stream of blocks. A block is the array ["reel", CRC-32 of the payload, payload],
and a payload is records in a row: a Clock, then in a chunk's first block a header, then the rest.
"""

import time
import zlib
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

import msgpack

FORMAT = 1
BLOCK_MARK = b"\x93\xa4reel"
ZSTD_MARK = b"\x28\xb5\x2f\xfd"
# A closed chunk's zstd frames end at the first block end past this size, so damage costs one frame.
FRAME_SIZE = 256 << 10

_CHECKSUM_WIDTHS = {0xCC: 1, 0xCD: 2, 0xCE: 4}
_LENGTH_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4}


class StoreKind(StrEnum):
    CLOCK = "clock"  # [kind, monotonic, wall, the number that identifies the chunk]
    CHUNK = "chunk"  # [kind, {"format": FORMAT, "host": name}]; resets all definitions and process keys


class Clock(NamedTuple):
    """One moment on both clocks, in microseconds. A step of the wall clock ends the chunk."""

    monotonic: int
    wall: int

    @classmethod
    def now(cls) -> "Clock":
        return cls(time.monotonic_ns() // 1000, time.time_ns() // 1000)

    @property
    def offset(self) -> int:
        """What to add to a record's time to get wall time."""
        return self.wall - self.monotonic


class Span(NamedTuple):
    """Bytes `start` to `end` of a chunk: one block, or with no payload a stretch that is damaged or cut."""

    start: int
    end: int
    payload: bytes | None


def pack_record(kind: str, *fields: Any) -> bytes:
    return msgpack.packb((kind, *fields))


def pack_header(host: str) -> bytes:
    return pack_record(StoreKind.CHUNK, {"format": FORMAT, "host": host})


def pack_block(clock: Clock, records: bytes, chunk: int = 0) -> bytes:
    """`chunk` tells a chunk's blocks from its neighbour's, even if the header between them is lost."""
    payload = pack_record(StoreKind.CLOCK, *clock, chunk) + records
    return msgpack.packb(("reel", zlib.crc32(payload), payload))


def clock_of(payload: bytes) -> Clock:
    unpacker = msgpack.Unpacker()
    unpacker.feed(payload[:64])
    return Clock(*unpacker.unpack()[1:3])


def split_blocks(data: bytes) -> Iterator[Span]:
    """Covers uncompressed `data` from end to end, and finds the next good block after damage."""
    covered = 0
    start = data.find(BLOCK_MARK)
    while start >= 0:
        if block := _block_at(data, start):
            if start > covered:
                yield Span(covered, start, None)
            yield block
            covered = block.end
        start = data.find(BLOCK_MARK, max(covered, start + 1))
    if covered < len(data):
        yield Span(covered, len(data), None)


def _block_at(data: bytes, start: int) -> Span | None:
    at = start + len(BLOCK_MARK)
    try:
        if data[at] < 0x80:
            checksum, at = data[at], at + 1
        else:
            checksum, at = _number_at(data, at, _CHECKSUM_WIDTHS)
        length, at = _number_at(data, at, _LENGTH_WIDTHS)
    except LookupError:
        return None
    if not 0 < length <= len(data) - at:
        return None
    payload = data[at : at + length]
    return Span(start, at + length, payload) if zlib.crc32(payload) == checksum else None


def _number_at(data: bytes, at: int, widths: dict[int, int]) -> tuple[int, int]:
    end = at + 1 + widths[data[at]]
    return int.from_bytes(data[at + 1 : end], "big"), end
