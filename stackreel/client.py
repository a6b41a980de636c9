"""A blocking client for the daemon's socket. docs/protocol.md describes the methods."""

import socket
from collections.abc import Callable, Mapping
from typing import Any, Self

import msgpack

from stackreel.config.errors import StackreelError
from stackreel.config.places import find_socket

Progress = Callable[[int, int], None]


class Client:
    def __init__(self, path: str | None = None) -> None:
        self.path = path or find_socket()
        self._socket = socket.socket(socket.AF_UNIX)
        self._messages = msgpack.Unpacker(max_buffer_size=0, strict_map_key=False)
        try:
            self._socket.connect(self.path)
        except OSError:
            self.close()
            raise StackreelError(
                f"no daemon listens on {self.path}; start one with `stackreel daemon --detach`"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def query(
        self,
        name: str,
        selection: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> Any:
        request = {"name": name, "selection": selection or {}, "options": options or {}}
        return self.call("query", request | {"progress": progress is not None}, progress)

    def call(self, method: str, arguments: Mapping[str, Any] = {}, progress: Progress | None = None) -> Any:
        self._socket.sendall(msgpack.packb([0, 1, method, [arguments]]))
        while data := self._socket.recv(1 << 20):
            self._messages.feed(data)
            for message in self._messages:
                if message[0] == 1:
                    if message[2] is not None:
                        raise StackreelError(message[2])
                    return message[3]
                if progress:
                    progress(*message[2][1:])
        raise StackreelError("the daemon closed the connection; its log says why")
