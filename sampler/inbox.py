"""The daemon's commands. A signal says when there are some, so that ticks need not ask."""

import contextlib
import fcntl
import os
import select
import signal
from typing import Any

import msgpack


class Inbox:
    def __init__(self, fd: int) -> None:
        self.has_news = True
        self.closed = False
        self._fd = fd
        self._unpacker = msgpack.Unpacker()
        signal.signal(signal.SIGIO, self._notice)
        fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC | os.O_NONBLOCK)

    def _notice(self, *_: object) -> None:
        self.has_news = True

    def wait(self, seconds: float | None) -> None:
        self.has_news |= bool(select.select([self._fd], (), (), seconds)[0])

    def receive(self) -> list[Any]:
        self.has_news = False
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._fd, 1 << 14):
                self._unpacker.feed(data)
            self.closed = True
        return list(self._unpacker)
