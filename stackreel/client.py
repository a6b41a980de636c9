"""A blocking client for the daemon's socket. docs/protocol.md describes the methods.

    with Client() as client:
        client.start_trace(30, service="shop", name="checkout")
        print(client.query("top", {"trace": "checkout"}))

A client serves one thread at a time. Every failure is a StackreelError.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, cast

import msgpack

from stackreel.config.errors import StackreelError
from stackreel.config.places import find_socket
from stackreel.daemon.answers import ProcessInfo, Status, TraceInfo

__all__ = ["Client", "ProcessInfo", "Progress", "StackreelError", "Status", "TraceInfo"]

Progress = Callable[[int, int], None]  # bytes read so far, and in all


class Client:
    def __init__(self, path: str | os.PathLike[str] | None = None, timeout: float = 30) -> None:
        """`timeout` is in seconds. It does not apply to queries, which may rightly take longer."""
        self.path = os.fspath(path or find_socket())
        self._timeout = timeout
        self._number = 0
        self._messages = msgpack.Unpacker(max_buffer_size=0, strict_map_key=False)
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(timeout)
            self._socket.connect(self.path)
        except OSError as error:
            self.close()
            raise StackreelError(_unreachable(self.path, error)) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Also stops a query that is under way."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def status(self) -> Status:
        return cast(Status, self.call("status"))

    def ps(self) -> list[ProcessInfo]:
        return cast(list[ProcessInfo], self.call("ps"))

    def query(
        self,
        name: str,
        selection: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> Any:
        request = {"name": name, "selection": selection or {}, "options": options or {}}
        return self.call("query", request | {"progress": progress is not None}, progress)

    def start_trace(
        self,
        duration: float,
        *,
        service: str = "",
        pids: Iterable[int] = (),
        name: str = "",
        rate: float | None = None,
        exact: bool = False,
        **options: Any,
    ) -> TraceInfo:
        """`duration` is in seconds."""
        selection = {"service": service, "pids": list(pids)}
        request = {"duration": duration, "selection": selection, "name": name, "rate": rate, "exact": exact}
        return cast(TraceInfo, self.call("trace_start", request | options))

    def stop_trace(self, name: str) -> TraceInfo:
        return cast(TraceInfo, self.call("trace_stop", {"name": name}))

    def dump_trace(self, name: str) -> TraceInfo:
        return cast(TraceInfo, self.call("trace_dump", {"name": name}))

    def traces(self) -> list[TraceInfo]:
        return cast(list[TraceInfo], self.call("trace_list"))

    def stop(self) -> None:
        """Stops the daemon, and returns once it has written everything and ended."""
        self.call("stop")
        try:
            self._socket.recv(1)  # the connection ends with the daemon's process
        except TimeoutError:
            raise StackreelError("the daemon is still stopping; its log may say what it waits for") from None

    def call(
        self, method: str, arguments: Mapping[str, Any] | None = None, progress: Progress | None = None
    ) -> Any:
        self._number += 1
        request = msgpack.packb([0, self._number, method, [arguments or {}]], unicode_errors="replace")
        try:
            self._socket.settimeout(None if method == "query" else self._timeout)
            with contextlib.suppress(ConnectionError):  # a refusal may be waiting to be read
                self._socket.sendall(request)
            return self._answer(progress)
        except TimeoutError:
            raise StackreelError(
                f"the daemon on {self.path} did not answer in {self._timeout:g} s; see whether it is stopped"
            ) from None
        except OSError:
            raise StackreelError("the daemon closed the connection; its log may say why") from None
        except (ValueError, TypeError, msgpack.UnpackException):
            raise StackreelError(f"what listens on {self.path} is not Stackreel; check --socket") from None

    def _answer(self, progress: Progress | None) -> Any:
        while True:
            for message in self._messages:
                match message:
                    case [1, number, error, result] if number in (0, self._number):
                        if error is not None:
                            raise StackreelError(error)
                        return result
                    case [2, "progress", [self._number, done, total]] if progress:
                        progress(done, total)
                    case [1 | 2, *_]:
                        pass  # of a call that was interrupted
                    case _:
                        raise ValueError
            if not (data := self._socket.recv(256 << 10)):
                raise ConnectionError
            self._messages.feed(data)


def _unreachable(path: str, error: OSError) -> str:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return f"no daemon listens on {path}; start one with `stackreel daemon --detach`, or give --socket"
    if isinstance(error, PermissionError):
        return f"no permission to use {path}; try sudo, or start your own with `stackreel daemon --detach`"
    return f"cannot connect to {path}: {error.strerror or error}; check the daemon, and --socket"
