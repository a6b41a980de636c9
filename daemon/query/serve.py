"""The worker's process. It parses what targets and agents wrote, so it first gives up every privilege."""

import gc
import os
import resource
import signal
import sys
import time
from typing import Any

import msgpack

from stackreel.config.errors import StackreelError
from stackreel.daemon.query import table
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.query.wire import ANSWER, ERROR, HEADER, PROGRESS, SUMMARIZE
from stackreel.sampler.linux.privileges import drop_capabilities, lower_limit

MAX_MEMORY = 2 << 30
MAX_ANSWER = 256 << 20  # it passes through the daemon's memory
_PROGRESS_EVERY = 0.2


def drop_privileges(niceness: int) -> None:
    """Keeps the user id, which owns the store."""
    drop_capabilities()
    os.nice(niceness)
    lower_limit(resource.RLIMIT_DATA, MAX_MEMORY)


def _send(kind: bytes, first: int, second: int = 0, body: bytes = b"") -> None:
    sys.stdout.buffer.write(HEADER.pack(kind, first, second))
    sys.stdout.buffer.write(body)
    sys.stdout.buffer.flush()


def _answer(request: list[Any]) -> Any:
    if request[0] == SUMMARIZE:
        summarize = table.load("query.summarize:summarize_folder")
        drop_privileges(19)
        return summarize(request[1])
    _, name, paths, selection, options = request
    table.find_query(name)  # imported while files that only root may read are still in reach
    drop_privileges(5)  # no lower: people ask when the host is saturated, and must not starve then
    due = time.monotonic() + _PROGRESS_EVERY

    def progress(done: int, total: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _PROGRESS_EVERY
            _send(PROGRESS, done, total)

    return table.execute(name, paths, Selection.from_wire(selection), options, progress)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(200_000)  # queries make many tuples and few cycles
    try:
        kind, body = ANSWER, msgpack.packb(_answer(msgpack.unpackb(sys.stdin.buffer.read())))
        if len(body) > MAX_ANSWER:
            raise StackreelError(
                f"the answer is over {MAX_ANSWER >> 20} MiB; select less time or one service"
            )
    except StackreelError as error:
        kind, body = ERROR, str(error).encode(errors="replace")
    except MemoryError:
        kind, body = (
            ERROR,
            b"the query needs over %d GiB; select less time or one service" % (MAX_MEMORY >> 30),
        )
    except OSError as error:
        kind, body = ERROR, f"the store cannot be used: {error.strerror}; see `stackreel status`".encode()
    _send(kind, len(body), body=body)
    os._exit(0)  # freeing a large profile object by object takes longer than some queries


if __name__ == "__main__":
    main()
