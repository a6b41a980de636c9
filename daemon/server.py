"""MessagePack-RPC on the Unix socket, with limits that keep any client from disturbing the recording."""

import asyncio
import contextlib
import logging
import select
import socket
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, cast

import msgpack

from stackreel.config.errors import StackreelError
from stackreel.daemon.access import Caller, identify_caller
from stackreel.daemon.allowance import Allowance

log = logging.getLogger(__name__)

REQUEST, RESPONSE, NOTIFICATION = 0, 1, 2

MAX_MESSAGE = 64 << 10
MAX_WAITING = 64  # requests on one connection
MAX_CONNECTIONS = 128  # for each user
MAX_USER_CONNECTIONS = 512  # for all who are not admins
PATIENCE = 10  # seconds for the rest of a message to come, or for more of an answer to be read
_PIECE = 256 << 10
_MAX_ERROR = 1000
_SHAPE = "expected a MessagePack-RPC request, [0, id, method, [arguments]]; see docs/protocol.md"


class Packed(bytes):
    """A result that is msgpack already."""


class Request(NamedTuple):
    caller: Caller
    method: str
    arguments: Any
    notify: Callable[[str, list[Any]], None]  # the request's id goes before the parameters
    until_sent: contextlib.AsyncExitStack  # closed once the client has taken the answer


class Server:
    def __init__(self, answer: Callable[[Request], Awaitable[Any]], spare_files: int) -> None:
        self.answer = answer
        self.admin_gid: int | None = None
        self.connections: set[Connection] = set()
        self.allowances: defaultdict[int, Allowance] = defaultdict(
            lambda: Allowance(burst=500, per_second=50)
        )
        self._spare_files = spare_files
        self._listener: socket.socket | None = None
        self._counts: Counter[int | None] = Counter()  # by uid, with None for all who are not admins
        self._opening: set[asyncio.Task[Any]] = set()

    def start(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        self._listen()

    def stop_listening(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener = None

    def count(self, caller: Caller, change: int) -> None:
        self._counts[caller.uid] += change
        self._counts[None] += 0 if caller.admin else change

    def _listen(self) -> None:
        if self._listener:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            peer, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # out of descriptors; the client waits in the backlog
            loop.remove_reader(listener.fileno())
            loop.call_later(0.2, self._listen)
            return
        caller = identify_caller(peer, self.admin_gid)
        if refusal := self._refusal(caller):
            with peer, contextlib.suppress(OSError):
                peer.send(msgpack.packb((RESPONSE, 0, refusal, None)), socket.MSG_DONTWAIT)
            return
        self.count(caller, 1)
        task = loop.create_task(loop.connect_accepted_socket(lambda: Connection(self, caller), peer))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    def _refusal(self, caller: Caller) -> str:
        limit = min(MAX_CONNECTIONS, self._spare_files // 2)
        if self._counts[caller.uid] >= limit:
            return f"you have {limit} connections to the daemon, which is the limit; close some"
        if not caller.admin and self._counts[None] >= min(MAX_USER_CONNECTIONS, self._spare_files // 2):
            return "the daemon has too many connections; try again later"
        return ""


class Connection(asyncio.Protocol):
    """Answers requests one by one, in order. Goes on reading meanwhile, to see the client leave."""

    def __init__(self, server: Server, caller: Caller) -> None:
        self._server = server
        self._caller = caller
        self._messages = msgpack.Unpacker(read_size=1024, max_buffer_size=2 * MAX_MESSAGE)
        self._received = self._parsed = 0
        self._waiting: deque[list[Any]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._at_end = self._sending = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._server.count(self._caller, -1)
        self._set_timer(None)
        if self._worker:
            self._worker.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def eof_received(self) -> bool:
        """A client may close only its sending half and still want its answers."""
        self._at_end = True
        self._watch_for_hangup()
        return True

    def data_received(self, data: bytes) -> None:
        parsed = self._parsed
        try:
            for start in range(0, len(data), MAX_MESSAGE):
                self._parse(data[start : start + MAX_MESSAGE])
        except StackreelError as error:
            return self._refuse(str(error))
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
            return self._refuse(f"a message is malformed, or over {MAX_MESSAGE >> 10} KiB; {_SHAPE}")
        if self._received == self._parsed:
            self._set_timer(None)
        elif not self._timer or parsed != self._parsed:
            self._set_timer(
                PATIENCE, self._refuse, f"a message took over {PATIENCE} s to arrive; send it whole"
            )
        if self._waiting and not self._worker:
            self._worker = asyncio.create_task(self._work())
        return None

    def _parse(self, data: bytes) -> None:
        self._messages.feed(data)
        self._received += len(data)
        for message in self._messages:
            if self._messages.tell() - self._parsed > MAX_MESSAGE:
                break
            self._parsed = self._messages.tell()
            match message:
                case [0, int(), str(), list() | dict()] if len(self._waiting) < MAX_WAITING:
                    self._waiting.append(message)
                case [0, int(), str(), list() | dict()]:
                    raise StackreelError(f"over {MAX_WAITING} requests are waiting; read the answers first")
                case [2, _, _]:
                    pass  # some libraries announce themselves, and a notification takes no answer
                case _:
                    raise StackreelError(_SHAPE)
        if self._received - self._parsed > MAX_MESSAGE:
            raise StackreelError(f"a message may have {MAX_MESSAGE >> 10} KiB at most; send less")

    async def _work(self) -> None:
        try:
            while self._waiting:
                _, number, method, parameters = self._waiting.popleft()
                await asyncio.sleep(
                    0 if self._caller.admin else self._server.allowances[self._caller.uid].reserve()
                )
                async with contextlib.AsyncExitStack() as until_sent:
                    await self._send(await self._answer(number, method, parameters, until_sent))
        except (TimeoutError, ConnectionError):
            self.transport.abort()
        self._worker = None
        if self._at_end:
            self._close()

    async def _answer(
        self, number: int, method: str, parameters: Any, until_sent: contextlib.AsyncExitStack
    ) -> bytes:
        def notify(name: str, values: list[Any]) -> None:
            if self._writable.is_set() and not self.transport.is_closing():
                self.transport.write(msgpack.packb((NOTIFICATION, name, [number, *values])))

        arguments = parameters[0] if isinstance(parameters, list) and len(parameters) == 1 else parameters
        try:
            result = await self._server.answer(
                Request(self._caller, method, arguments or {}, notify, until_sent)
            )
            if isinstance(result, Packed):
                return msgpack.packb((RESPONSE, number, None, None))[:-1] + result
            return msgpack.packb((RESPONSE, number, None, result), unicode_errors="replace")
        except StackreelError as error:
            problem = str(error)
        except OSError as error:
            problem = f"the daemon cannot do that now: {error.strerror}; try again, and check its limits"
        except Exception:
            log.exception("a request failed")
            problem = "the daemon failed to answer; report the error in its log"
        return msgpack.packb((RESPONSE, number, problem[:_MAX_ERROR], None), unicode_errors="replace")

    async def _send(self, message: bytes) -> None:
        self._sending = True
        for start in range(0, len(message), _PIECE):
            if self.transport.is_closing():
                raise ConnectionError
            self.transport.write(message[start : start + _PIECE])
            if not self._writable.is_set():
                await asyncio.wait_for(self._writable.wait(), PATIENCE)
        self._sending = False

    def _refuse(self, reason: str) -> None:
        """The stream cannot be followed any further, so the answer has the id 0 and is the last."""
        if self._worker:
            self._worker.cancel()
        if not (self._sending or self.transport.is_closing()):
            self.transport.write(msgpack.packb((RESPONSE, 0, reason, None)))
        self._close()

    def _close(self) -> None:
        self.transport.close()
        self._set_timer(PATIENCE, self.transport.abort)

    def _watch_for_hangup(self) -> None:
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLHUP)
        if poll.poll(0):
            self.transport.abort()
        elif self._worker:
            self._set_timer(0.2, self._watch_for_hangup)
        else:
            self._close()

    def _set_timer(self, seconds: float | None, *call: Any) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, *call)
