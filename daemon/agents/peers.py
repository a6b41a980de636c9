"""The agents' socket. The kernel says which process is at the other end, and no message can say otherwise."""

import asyncio
import contextlib
import os
import resource
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from stackreel.daemon import procfs
from stackreel.daemon.access import identify_caller
from stackreel.daemon.agents import wire
from stackreel.daemon.allowance import Allowance
from stackreel.daemon.recorder import Watched
from stackreel.daemon.store.closing import remove
from stackreel.sampler.linux.process import Process

MAX_AGENTS = 4096  # or a quarter of the limit on open files; a user other than root gets half
_IN_A_ROW = 8  # messages from one agent, before the loop does something else
_FLOOD = 32 << 10  # bytes at once
_FLOOD_REST = 0.002  # seconds
_ENDED_THREAD = 1 << 22  # added to the id of a thread that ended before its id on the host was found


def host_thread_ids(pid: int, start_time: int, known: Iterable[int] = ()) -> dict[int, int]:
    """By the id under which each thread knows itself. Threads that have ended are missing."""
    found = {}
    with contextlib.suppress(OSError), contextlib.closing(Process(pid, start_time)) as process:
        for tid in process.thread_ids().difference(known):
            with contextlib.suppress(OSError):
                found[process.own_id(tid)] = tid
    return found


class Peer:
    """One agent."""

    def __init__(self, peers: "Peers", connection: socket.socket, uid: int, stat: procfs.Stat) -> None:
        self.uid, self.pid, self.start_time = uid, stat.pid, stat.start_time
        self.version = 0  # until it has said hello
        self._peers = peers
        self._socket = connection
        self._last = b""
        self._pauses: set[str] = set()
        self._host_tids: dict[int, int] | None = None  # only if it has a PID namespace of its own
        self._lookups = Allowance(burst=200, per_second=50)
        asyncio.get_running_loop().add_reader(connection, self._read)

    def speaks_for(self, watched: Watched) -> bool:
        """A connection can outlive an exec of a setuid program, so the user must still match too."""
        try:
            same_user = self.uid in (0, os.stat(f"/proc/{self.pid}").st_uid)
        except OSError:
            return False
        return same_user and self.start_time == watched.start_time

    def send(self, message: bytes) -> None:
        # One that has stopped reading still ends its sessions at their deadlines.
        with contextlib.suppress(OSError):
            self._socket.send(message, socket.MSG_NOSIGNAL)

    def pause(self, reason: str, paused: bool) -> None:
        """While there is any reason, the socket fills up, and then the agent drops and counts."""
        before = bool(self._pauses)
        (self._pauses.add if paused else self._pauses.discard)(reason)
        if self._socket.fileno() >= 0 and before != bool(self._pauses):
            loop = asyncio.get_running_loop()
            if paused:
                loop.remove_reader(self._socket)
            else:
                loop.add_reader(self._socket, self._read)

    def host_tid(self, tid: int) -> int:
        tids = self._host_tids
        if tids is None:
            return tid
        if tid not in tids and self._lookups.take():
            if len(tids) > 20_000:
                tids.clear()
            tids |= host_thread_ids(self.pid, self.start_time, known=tids.values())
            tids.setdefault(tid, tid + _ENDED_THREAD)
        return tids.get(tid, tid + _ENDED_THREAD)

    def close(self, problem: str) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._peers.forget(self, problem)

    def _read(self) -> None:
        received = self._read_some()
        # The kernel tends to run a reader on the CPU of the thread that woke it, at the program's expense.
        # In a flood, a timer wakes the daemon instead.
        if received >= _FLOOD:
            self._rest("flood", _FLOOD_REST)

    def _rest(self, reason: str, seconds: float) -> None:
        self.pause(reason, True)
        asyncio.get_running_loop().call_later(seconds, self.pause, reason, False)

    def _read_some(self) -> int:
        received = 0
        for _ in range(_IN_A_ROW):
            try:
                packed = self._socket.recv(wire.MAX_MESSAGE + 1)
                if not packed:
                    raise ConnectionResetError
                if packed != self._last:
                    self._handle(wire.Message(packed))
            except BlockingIOError:
                break
            except OSError:
                self.close("its agent went away without a last report, so the end may be missing")
                break
            except ValueError as error:
                self.close(f"its agent was cut off because {error}")
                break
            self._last = packed
            received += len(packed)
            if delay := self._peers.allowances[self.uid].reserve():
                self._rest("rate", delay + 0.005)
            if self._pauses:
                break
        return received

    def _handle(self, message: wire.Message) -> None:
        if not self.version and message.kind == wire.HELLO and message.first:
            self.version = message.first
            self._host_tids = None if message.second == self.pid else {}
        elif self.version != wire.VERSION:
            raise ValueError("it did not say hello")
        self._peers.on_message(self, message)


class Peers:
    def __init__(
        self, on_message: Callable[[Peer, wire.Message], None], on_closed: Callable[[Peer, str], None]
    ) -> None:
        self.by_pid: dict[int, Peer] = {}
        self.path = ""
        self.problem = ""
        self.on_message = on_message
        # Messages and connections, for each user. A flood of calls is about 500 messages a second.
        self.allowances = defaultdict[int, Allowance](lambda: Allowance(burst=4000, per_second=2000))
        self._on_closed = on_closed
        self._counts: Counter[int] = Counter()
        self._most = min(MAX_AGENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._accepts = Allowance(burst=1000, per_second=500)
        self._listener: socket.socket | None = None

    def listen(self, beside: str) -> None:
        """The daemon has claimed the socket `beside`, so whatever is at this path is left over."""
        self.path = beside + wire.SOCKET_SUFFIX
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        try:
            # A folder of its own, which systemd can give to the daemon while the parent stays root's.
            if not os.path.isdir(folder := os.path.dirname(self.path)):
                os.mkdir(folder)
                os.chmod(folder, 0o755)
            remove(self.path)
            listener.bind(self.path)
            os.chmod(self.path, 0o666)
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            listener.close()
            self.problem = f"the daemon cannot listen for agents on {self.path}: {error.strerror or error}"
        else:
            self._listener = listener
            self._resume()

    def forget(self, peer: Peer, problem: str) -> None:
        del self.by_pid[peer.pid]
        self._counts[peer.uid] -= 1
        self._on_closed(peer, problem)

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
            with contextlib.suppress(OSError):
                os.unlink(self.path)
                os.rmdir(os.path.dirname(self.path))
        for peer in list(self.by_pid.values()):
            peer.close("the daemon stopped before the agent's last report")

    def _resume(self) -> None:
        if self._listener:
            asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        assert self._listener
        delay = self._accepts.reserve()
        try:
            self._admit(self._listener.accept()[0])
        except BlockingIOError:
            pass
        except OSError:  # out of descriptors
            delay = wire.RETRY_SECONDS
        if delay:
            asyncio.get_running_loop().remove_reader(self._listener)
            asyncio.get_running_loop().call_later(delay, self._resume)

    def _admit(self, connection: socket.socket) -> None:
        caller = identify_caller(connection, None)
        # The pid is 0 for a process outside the daemon's PID namespace.
        stat = procfs.read_stat(caller.pid) if caller.pid else None
        if stat and (earlier := self.by_pid.get(stat.pid)):
            earlier.close("it ran another program, or its agent connected anew")
        room = len(self.by_pid) < self._most and (caller.admin or self._counts[caller.uid] < self._most // 2)
        if stat and room:
            connection.setblocking(False)
            self._counts[caller.uid] += 1
            self.by_pid[stat.pid] = Peer(self, connection, caller.uid, stat)
        else:
            connection.close()
