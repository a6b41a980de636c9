"""One life of the sampler's process: its pipes, and the target that it is working on."""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import msgpack

from stackreel.daemon import procfs
from stackreel.sampler.protocol import Command

_READ_SIZE = 64 << 10
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


class SamplerProcess:
    def __init__(self, before_exec: Callable[[], None] | None = None) -> None:
        """`before_exec` runs in the new process, and needs this one to have no other threads."""

        def prepare() -> None:
            if before_exec:
                before_exec()
            os.setpgid(0, 0)

        # Builds of Python made for an old C library, such as conda's, have no os.memfd_create.
        self._current: int = _libc.memfd_create(b"current-target", _MFD_CLOEXEC)
        if self._current < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            os.ftruncate(self._current, 8)
            # A process group of its own keeps Ctrl-C away, so that the last records can still be taken.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stackreel.sampler", str(self._current)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._current],
                preexec_fn=prepare if before_exec else None,
                process_group=None if before_exec else 0,
            )
        except OSError:
            os.close(self._current)
            raise
        assert self._process.stdin and self._process.stdout
        self.pid = self._process.pid
        self._input, self._output = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._input, False)
        self._unsent = bytearray()
        self._answers = msgpack.Unpacker(max_buffer_size=1 << 30, read_size=_READ_SIZE, use_list=False)
        self._pack = msgpack.Packer().pack

    def listen(self, on_answer: Callable[[Any], None], on_death: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._output, self._receive, on_answer, on_death)

    def send(self, command: Command, fields: tuple[Any, ...]) -> None:
        """Never waits: what a busy sampler has no room for is sent later."""
        waiting = bool(self._unsent)
        self._unsent += self._pack((command, *fields))
        if not waiting:
            self._write()
            if self._unsent:
                self._loop.add_writer(self._input, self._write_more)

    def cpu_seconds(self) -> float:
        try:
            return time.clock_gettime(~self.pid << 3 | 2)  # the kernel's MAKE_PROCESS_CPUCLOCK
        except OSError:
            return 0.0

    def is_runnable(self) -> bool:
        try:
            return bool((stat := procfs.read_stat(self.pid)) and stat.runnable)
        except OSError:
            return False

    def kill(self) -> int:
        """Frees any thread that it holds. Returns the key of the process that it was working on, or 0."""
        self._loop.remove_reader(self._output)
        self._loop.remove_writer(self._input)
        self._process.kill()
        key = int.from_bytes(os.pread(self._current, 8, 0), sys.byteorder)
        os.close(self._current)
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            pipe.close()
        self._reap(0.01)
        return key

    def wait(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return

    def _reap(self, pause: float) -> None:
        # A process that waits for a hung file system outlives SIGKILL.
        if self._process.poll() is None:
            self._loop.call_later(pause, self._reap, min(2 * pause, 60))

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._input, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # `_receive` reports the death
            self._unsent.clear()

    def _write_more(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._input)

    def _receive(self, on_answer: Callable[[Any], None], on_death: Callable[[], None]) -> None:
        if not (data := os.read(self._output, _READ_SIZE)):
            on_death()
            return
        self._answers.feed(data)
        for answer in self._answers:
            on_answer(answer)
