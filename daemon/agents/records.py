"""The records of exact traces. They are laid out like those in sampler/records.py.

A session is one trace's calls, or its locks, in one process. It is named by the monotonic microsecond at
which the daemon asked for it. Each chunk restates a session's state, methods and threads.
"""

from enum import StrEnum
from typing import NamedTuple

from stackreel.daemon.agents import wire


class ExactKind(StrEnum):
    SESSION = "exact_session"
    METHODS = "exact_methods"
    MUTED = "exact_muted"
    BATCH = "exact_batch"


class SessionState(NamedTuple):
    """The last one counts."""

    process: int
    session: int
    trace: str
    mode: str
    filters: list[str]
    threshold: int
    shift: int  # add it to the agent's times; not 0 only if the process has a time namespace of its own
    start: int
    until: int  # everything from before this time has been written, or counted as dropped
    dropped: int = 0
    ended: bool = False
    problem: str = ""


class Methods(NamedTuple):
    process: int
    session: int
    first: int
    rows: list[tuple[str, str, int, str]]  # name, file, line, and a function's module or a lock's name


class Muted(NamedTuple):
    """Calls of these methods are not seen from this time on."""

    process: int
    session: int
    time: int
    methods: list[int]


class ExactBatch(NamedTuple):
    """One thread's doubles, as the agent sent them, in a zstd frame. Whoever reads them must check them."""

    process: int
    session: int
    tid: int
    sequence: int
    data: bytes


def squeeze(doubles: bytes) -> bytes:
    """Done as they arrive: it takes a third of the room, and closing a chunk then has little left to try."""
    import zstandard

    return zstandard.compress(doubles, 1)


def unsqueeze(data: bytes) -> list[float]:
    """Raises ValueError for anything that `squeeze` did not make."""
    import zstandard

    try:
        size = zstandard.frame_content_size(data)
        if not 0 <= size <= wire.MAX_MESSAGE or size % 8:
            raise ValueError("a batch has an impossible size")
        return wire.unpack_values(zstandard.decompress(data))
    except zstandard.ZstdError as error:
        raise ValueError(error) from None
