"""Starting the command of `record` below the sampler.

Yama, which is on in Ubuntu and others, lets an ordinary user read only descendants. So the sampler's
process forks a keeper before it runs, and the keeper starts the command. The keeper also adopts the
command's orphans, which thus stay in the tree that is followed.
"""

import contextlib
import ctypes
import errno
import glob
import os
import resource
import shutil
import signal
import socket
import struct
import sys
from typing import NoReturn

from stackreel.daemon.naming import looks_like_python

_PR_SET_CHILD_SUBREAPER = 36
_SMALLEST_INTERPRETER = 1 << 20
_NUMBER = struct.Struct("i")


class Launcher:
    """The keeper sends its own pid, waits for a byte, then sends the command's pid and its wait status."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.channel, self._keepers_end = socket.socketpair()
        # The command gets every descriptor that this process was given, as it would from a shell.
        self._standard = [os.dup(0), os.dup(1)]

    def fork_keeper(self) -> None:
        """Runs in the sampler's process, just before its exec."""
        if os.fork() == 0:
            try:
                self._keep()
            finally:
                os._exit(0)

    def keeper_pid(self) -> int:
        self._keepers_end.close()
        for descriptor in self._standard:
            os.close(descriptor)
        return self.receive() or 0

    def go(self) -> int:
        """The command's pid."""
        self.channel.send(b"g")
        if (pid := self.receive() or -errno.ECHILD) < 0:
            raise OSError(-pid, os.strerror(-pid), self.command[0])
        return pid

    def receive(self) -> int | None:
        data = self.channel.recv(_NUMBER.size, socket.MSG_WAITALL)
        return _NUMBER.unpack(data)[0] if data else None

    def _keep(self) -> NoReturn:
        channel = self._keepers_end
        for number, descriptor in enumerate(self._standard):
            os.dup2(descriptor, number)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if descriptor != channel.fileno() and (
                    not os.get_inheritable(descriptor) or _is_memfd(descriptor)
                ):
                    os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGCHLD})
        channel.send(_NUMBER.pack(os.getpid()))
        if channel.recv(1):
            try:
                pid = os.posix_spawnp(self.command[0], self.command, os.environ, setsigmask=blocked)
            except OSError as error:
                channel.send(_NUMBER.pack(-(error.errno or errno.ENOEXEC)))
            else:
                channel.send(_NUMBER.pack(pid))
                while (ended := os.wait())[0] != pid:
                    pass
                channel.send(_NUMBER.pack(ended[1]))
        os._exit(0)


def likely_interpreter(command: list[str]) -> list[str]:
    """The executable, and its library if it has one, of the Python that a command will probably run."""
    words = command[:8]
    with contextlib.suppress(OSError), open(shutil.which(command[0]) or "", "rb") as file:
        if file.read(2) == b"#!":
            words = os.fsdecode(file.readline(256)).split()
    found = (shutil.which(word) for word in words if looks_like_python([word]))
    path = os.path.realpath(next(filter(None, found), sys.executable))
    if os.path.getsize(path) > _SMALLEST_INTERPRETER:
        return [path]
    folder, name = map(glob.escape, os.path.split(path))
    return [path, *glob.glob(f"{folder}/../lib*/lib{name}.so.1.0")[:1]]


def _is_memfd(descriptor: int) -> bool:
    return os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:current-target")
