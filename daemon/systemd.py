"""The service manager's protocols: sd_notify(3), sd_watchdog_enabled(3) and sd_listen_fds(3)."""

import contextlib
import os
import socket

from stackreel.config.errors import StackreelError

_FIRST_PASSED_FD = 3


class Manager:
    """Does nothing outside systemd. Takes its variables out of the environment, away from children."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) if address else None
        )
        me = str(os.getpid())
        watchdog = int(os.environ.pop("WATCHDOG_USEC", 0))
        self.ping_seconds = watchdog / 2e6 if os.environ.pop("WATCHDOG_PID", me) == me else 0
        passed = int(os.environ.pop("LISTEN_FDS", 0))
        self._passed = passed if os.environ.pop("LISTEN_PID", "") == me else 0

    def notify(self, *lines: str) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.sendto("\n".join(lines).encode(errors="replace"), self._address)

    def passed_socket(self) -> socket.socket | None:
        if not self._passed:
            return None
        listener = socket.socket(fileno=_FIRST_PASSED_FD)
        if self._passed > 1 or (listener.family, listener.type) != (socket.AF_UNIX, socket.SOCK_STREAM):
            raise StackreelError(
                "expected one Unix stream socket from systemd; check ListenStream= in the unit"
            )
        listener.set_inheritable(False)
        return listener
