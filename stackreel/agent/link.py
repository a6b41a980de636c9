"""The connection to the daemon. Nothing here waits for the daemon, except briefly at exit."""

from __future__ import annotations

import _socket
import fcntl
import os
import select
from collections import deque

from . import wire
from .unpatched import close, poll, thread_module

MAX_QUEUED = 16 << 20  # bytes; past this, batches are dropped and counted
# Each send lets go of the GIL, and passing that around costs a threaded program more than the sending.
WORTH_SENDING = 3 << 20
HIGH_DESCRIPTOR = 700  # out of the way of a program that counts on getting the lowest numbers
SYSTEM_SOCKET = "/run/stackreel/stackreel.sock"


def socket_paths(chosen: str) -> list[str]:
    """The places where clients look, in their order."""
    if chosen:
        return [chosen]
    if os.geteuid() == 0:
        return [SYSTEM_SOCKET]
    folder = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = folder if os.path.isabs(folder) else os.path.expanduser("~/.cache")
    return [f"{folder}/stackreel/stackreel.sock", SYSTEM_SOCKET]


class Descriptor:
    """A file descriptor that the program may close at any time, and then reuse for a file of its own."""

    def __init__(self, number: int) -> None:
        try:
            self.number = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR)
        except OSError:
            self.number = number
        else:
            close(number)
        self._identity = os.fstat(self.number)

    def is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), self._identity)
        except OSError as error:
            if error.errno is None:
                raise  # a TimeoutError from the program's signal handler
            return False

    def close(self) -> None:
        if self.is_ours():
            close(self.number)


class Link:
    """One attempt at a connection, and its life. Methods raise OSError once it is broken."""

    def __init__(self) -> None:
        # Held to empty a buffer or to send. Never taken for a single event.
        self.lock = thread_module.RLock()
        self.connected = False
        self._queue: deque[bytes] = deque()
        self._queued = 0
        self._connection = Descriptor(_socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET).detach())
        self._socket = _socket.socket(fileno=self._connection.number)
        self._socket.setblocking(False)
        self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 4 << 20)
        self._bell: list[Descriptor] = []

    def connect(self, paths: list[str]) -> None:
        self._check()
        for path in paths:
            if self._socket.connect_ex(path + wire.SOCKET_SUFFIX) == 0:
                self._bell = [Descriptor(end) for end in os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)]
                self.connected = True
                self.post(wire.pack(wire.HELLO, first=wire.VERSION, second=os.getpid()))
                self.pump()
                return

    def has_room(self) -> bool:
        return self._queued < MAX_QUEUED

    def post(self, message: bytes) -> None:
        self._queued += len(message)
        self._queue.append(message)

    def pump_if_much(self) -> None:
        """For the program's threads. Less can wait for the agent's."""
        if self._queued >= WORTH_SENDING:
            self.pump()

    def pump(self) -> None:
        """Sends what the socket will take now."""
        if self._queue:
            self._check(bell=False)
        while self._queue:
            try:
                self._socket.send(self._queue[0], _socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            # An exception from a signal handler can come between the two; the daemon skips a repeat.
            self._queued -= len(self._queue.popleft())
        self._queued = 0

    def wait(self, seconds: float | None) -> bool:
        """Until there is something to read or to send, or the bell rings. False if nothing happened."""
        self._check()
        waiting = poll()
        waiting.register(self._connection.number, select.POLLIN | (select.POLLOUT if self._queue else 0))
        waiting.register(self._bell[0].number, select.POLLIN)
        ready = dict(waiting.poll(None if seconds is None else max(0.0, seconds) * 1000))
        self._check()
        if self._bell[0].number in ready:
            os.read(self._bell[0].number, 64)
        return bool(ready)

    def ring(self) -> None:
        """Ends `wait` in the agent's thread."""
        for end in self._bell[1:]:
            if end.is_ours():
                os.write(end.number, b"\0")

    def receive(self) -> wire.Message | None:
        try:
            packed = self._socket.recv(wire.MAX_MESSAGE)
        except BlockingIOError:
            return None
        if not packed:
            raise ConnectionResetError
        return wire.Message(packed)

    def finish(self, patience: float) -> None:
        """Sends the rest, for as long as the daemon keeps reading."""
        self.pump()
        waiting = poll()
        waiting.register(self._connection.number, select.POLLOUT)
        while self._queue and waiting.poll(patience * 1000):
            self.pump()

    def close(self) -> None:
        self.connected = False
        self._socket.detach()
        self._queue.clear()
        for descriptor in (self._connection, *self._bell):
            descriptor.close()

    def _check(self, bell: bool = True) -> None:
        if not all(descriptor.is_ours() for descriptor in (self._connection, *(self._bell if bell else ()))):
            raise ConnectionAbortedError("the program closed the agent's descriptors")
