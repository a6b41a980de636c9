"""Runs queries and makes summaries in a process of their own, so that neither can delay recording.

The daemon imports this module and calls `run_query` and `summarize`. The process is `query/serve.py`:
one msgpack request on its input, then messages on its output until the answer.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgpack

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.wire import ANSWER, ERROR, HEADER, SUMMARIZE


async def run_query(
    name: str,
    paths: Sequence[str],
    selection: Mapping[str, Any],
    options: Mapping[str, Any],
    on_progress: Callable[[int, int], None] | None = None,
) -> bytes:
    """The answer, packed with msgpack. `paths` are owners' folders. Cancelling kills the process."""
    return await _ask(["query", name, list(paths), dict(selection), dict(options)], on_progress)


async def summarize(folder: str) -> None:
    """Makes the summaries that one owner's closed chunks lack."""
    await _ask([SUMMARIZE, folder], None)


async def _ask(request: list[Any], on_progress: Callable[[int, int], None] | None) -> bytes:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "stackreel.daemon.query.serve", stdin=pipe, stdout=pipe
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(msgpack.packb(request))
        process.stdin.close()
        while True:
            kind, first, second = HEADER.unpack(await process.stdout.readexactly(HEADER.size))
            if kind == ANSWER:
                return await process.stdout.readexactly(first)
            if kind == ERROR:
                raise StackreelError((await process.stdout.readexactly(first)).decode())
            if on_progress:
                on_progress(first, second)
    except asyncio.IncompleteReadError:
        raise StackreelError(
            "the query's process ended without an answer; the daemon's log may say why"
        ) from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await asyncio.shield(process.wait())
