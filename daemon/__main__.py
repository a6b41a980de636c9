"""The daemon's process: `python -m stackreel.daemon [--detached] [FILE]`, as `stackreel daemon` starts it.

It is a process of its own, so that nothing of the command line's stays in memory.
"""

import contextlib
import ctypes
import gc
import logging
import os
import sys

import uvloop

from stackreel.config.errors import StackreelError, explain, printable
from stackreel.config.loading import load_settings, settings_file
from stackreel.daemon.claims import claim_directory, claim_socket, raise_file_limit
from stackreel.daemon.logs import log_to_file, log_to_stderr
from stackreel.daemon.service import Daemon
from stackreel.daemon.systemd import Manager

_M_MMAP_THRESHOLD = -3


def return_large_blocks() -> None:
    """Left to adapt its threshold, glibc keeps the 10 MB that compressing a chunk takes."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def serve(given_file: str | None, detached: bool, starter: int) -> None:
    """`starter` is the first standard error. `--detach` reads it to its end, and takes a NUL for success."""
    manager = Manager()
    settings = load_settings(settings_file(given_file))
    raise_file_limit()
    return_large_blocks()
    os.umask(0o022)
    with contextlib.ExitStack() as claims:
        listener = manager.passed_socket() or claims.enter_context(claim_socket(settings.daemon.socket))
        claims.enter_context(claim_directory(settings.storage.directory))
        log_to_stderr()
        log = f"{settings.storage.directory}/daemon.log"
        if detached:
            log_to_file(log)
            os.chdir("/")

        def on_ready() -> None:
            if detached:
                ready = (
                    f"the daemon runs as pid {os.getpid()} on {settings.daemon.socket}, and logs to {log}\n"
                )
                os.write(starter, b"\0" + os.fsencode(ready))
            os.dup2(2, starter, inheritable=False)
            gc.freeze()  # what is loaded by now stays, so collections need not walk it

        async def run() -> None:
            await Daemon(settings, given_file, manager).run(listener, on_ready)

        # Not `uvloop.run`, which would wait for any thread that a dead disk or mount has hung.
        uvloop.new_event_loop().run_until_complete(run())


def main() -> None:
    files = [argument for argument in sys.argv[1:] if argument != "--detached"]
    status, starter = 1, os.dup(2)
    try:
        serve(settings_file(files[0]) if files else None, "--detached" in sys.argv, starter)
        status = 0
    except (StackreelError, OSError) as error:
        message = explain(error) if isinstance(error, OSError) else str(error)
        os.write(starter, f"stackreel: {printable(message)}\n".encode())
    logging.shutdown()
    os._exit(status)


if __name__ == "__main__":
    main()
