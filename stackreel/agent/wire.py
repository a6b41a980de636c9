"""What an agent and the daemon say to each other; docs/tracing.md describes it. The daemon shares this file.

The socket is SOCK_SEQPACKET, so a message arrives whole or not at all. Every message has one shape: a
header with two numbers, a text whose fields are parted by NUL, and doubles. Times are seconds of the
agent's CLOCK_MONOTONIC.
"""

from __future__ import annotations

import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

VERSION = 1
SOCKET_SUFFIX = ".d/agents"  # added to the path of the daemon's socket
THREAD_NAME = "stackreel-agent"
RETRY_SECONDS = 1.0  # between attempts to find a daemon

MAX_MESSAGE = 1 << 17
MAX_VALUES = 14_000  # in one batch; a whole number of rows of either kind
MAX_METHODS = 65_536
MAX_TEXT = 400  # characters in a name or a path
METHOD_FIELDS = 4  # name, file, line, and a call's module or a lock's expression

# From the daemon.
START = 1  # text: mode, then filters; values: seconds to run, threshold
FLUSH = 2  # first: a ticket, for PROGRESS to repeat
DUMP = 3  # the same, and a ring is sent too
STOP = 4
# From the agent.
HELLO = 16  # first: VERSION; second: its pid in its own namespace
STARTED = 17  # values: time
METHODS = 18  # first: number of the first row; text: rows
EVENTS = 19  # first: thread id; second: sequence; text: thread name; values: see replay.py
CALLS = 20  # the same, with rows of CALL_FIELDS
LOCKS = 21  # the same, with rows of LOCK_FIELDS
MUTED = 22  # values: time, then methods
PROGRESS = 23  # first: dropped so far; second: ticket; values: the time up to which all was sent, if any
ENDED = 24  # first: dropped; text: why, unless it was planned; values: time

# Modes. A session has one, so a trace of calls and locks is two sessions.
ALL, RING, LONG, LOCKING = "all", "ring", "long", "locks"
# A filter is one of these letters and a pattern.
MODULE, FUNCTION, EXCLUDE = "m", "f", "x"

CALL_FIELDS = 4  # method, flags, start, end
LOCK_FIELDS = 7  # kind, flags, lock, place, start, end, and a hold's place of release or a wait's owner
HOLD, WAIT, SIGNAL = 0, 1, 2  # SIGNAL is a wait for a condition or a thread, which nobody holds

# Flags of a call, a hold or a wait.
UNSTARTED = 1  # its beginning was not seen
UNFINISHED = 2  # its end was not seen; a later row with the same start replaces this one
NESTED = 4  # inside another call of the same function, or another hold of the same RLock
FAILED = 8  # a wait that ended without the lock

# kind, bytes of text, session, first, second
HEADER = struct.Struct("<B3xIqqq")


def pack_values(values: Sequence[float]) -> bytes:
    # Native order is several times faster than "<", and the agent runs only where they are the same.
    return struct.Struct(f"{len(values)}d").pack(*values)


def unpack_values(data: bytes) -> list[float]:
    return memoryview(data).cast("d").tolist()  # type: ignore[return-value,unused-ignore]


def pack(
    kind: int, session: int = 0, first: int = 0, second: int = 0, text: Sequence[str] = (), data: bytes = b""
) -> bytes:
    encoded = "\0".join(field.replace("\0", "") for field in text).encode(errors="backslashreplace")
    return HEADER.pack(kind, len(encoded), session, first, second) + encoded + data


class Message:
    """Raises ValueError for bytes that are not a message."""

    __slots__ = ("data", "first", "kind", "second", "session", "text")

    def __init__(self, packed: bytes) -> None:
        if not HEADER.size <= len(packed) <= MAX_MESSAGE:
            raise ValueError(f"a message must have {HEADER.size} to {MAX_MESSAGE} bytes")
        self.kind: int
        self.session: int
        self.first: int
        self.second: int
        self.kind, length, self.session, self.first, self.second = HEADER.unpack_from(packed)
        end = HEADER.size + length
        if end > len(packed) or (len(packed) - end) % 8:
            raise ValueError("a message's parts do not add up to its length")
        self.text = packed[HEADER.size : end].decode(errors="replace").split("\0")
        self.data = packed[end:]
