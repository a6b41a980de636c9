"""A process's folder in /proc, held open so that a reused pid cannot stand in for it."""

import contextlib
import errno
import os
import re
import resource
import time

from stackreel.sampler.linux.memory import Memory

ENDED = (FileNotFoundError, ProcessLookupError)
_SPARE_DESCRIPTORS = 64  # that no thread may keep, so that further processes fit
_LAST_DESCRIPTORS = 4  # that no process may keep, since reading any of them takes some
_SWITCHES = re.compile(rb"ctxt_switches:\s+(\d+)")
_NAMESPACE_IDS = re.compile(rb"^NSpid:(.*)", re.MULTILINE)


def is_plentiful(fd: int) -> bool:
    """Whether a new descriptor may be kept just to save time. The lowest free number is always given."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return fd < min(limit // 2, limit - _SPARE_DESCRIPTORS)


def living_thread(pid: int) -> int:
    """The id under which a process's memory and files can be reached: its main thread may have exited."""
    try:
        os.readlink(f"/proc/{pid}/exe")
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            return next((tid for tid in map(int, os.listdir(f"/proc/{pid}/task")) if tid != pid), pid)
    except OSError:
        pass
    return pid


class Process:
    """Methods raise one of ENDED once the process or thread is gone."""

    def __init__(self, pid: int, start_time: int) -> None:
        self.pid = pid
        self._tasks = os.open(f"/proc/{pid}/task", os.O_RDONLY | os.O_DIRECTORY)
        try:
            self.memory = Memory(living_thread(pid))
        except OSError:
            os.close(self._tasks)
            raise
        try:
            if self.memory.fd >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _LAST_DESCRIPTORS:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if int(self._stat(pid)[19]) != start_time or not self.is_reachable():
                raise ProcessLookupError
            self.in_other_namespace = len(self._namespace_ids(pid)) > 1
        except OSError:
            self.close()
            raise
        # What clock_getcpuclockid computes. The clock leaves out what a thread that is on a CPU right now
        # has used since the scheduler's last tick, up to 10 ms.
        self.cpu_clock = ~pid << 3 | 2

    def cpu_time(self) -> int:
        return time.clock_gettime_ns(self.cpu_clock)

    def owner(self) -> int:
        """The kernel gives the files of a setuid or non-dumpable process to root."""
        return os.stat(f"{self.memory.pid}/mem", dir_fd=self._tasks).st_uid

    def thread_count(self) -> int:
        return os.fstat(self._tasks).st_nlink - 2

    def thread_ids(self) -> set[int]:
        return set(map(int, os.listdir(self._tasks)))

    def keep_open(self, tid: int, name: str) -> int:
        """A descriptor for a thread's file, or -1 if descriptors are scarce: `read` always works."""
        fd = os.open(f"{tid}/{name}", os.O_RDONLY, dir_fd=self._tasks)
        if is_plentiful(fd):
            return fd
        os.close(fd)
        return -1

    def read(self, tid: int, name: str) -> bytes:
        fd = os.open(f"{tid}/{name}", os.O_RDONLY, dir_fd=self._tasks)
        try:
            return os.read(fd, 1 << 14)
        finally:
            os.close(fd)

    def thread_name(self, tid: int) -> str:
        return self.read(tid, "comm").removesuffix(b"\n").decode(errors="backslashreplace")

    def own_id(self, tid: int) -> int:
        """The id by which a thread knows itself."""
        return int(self._namespace_ids(tid)[-1]) if self.in_other_namespace else tid

    def is_reachable(self) -> bool:
        """Vectored reads go by the id of one thread, and fail once that has exited."""
        try:
            return self._stat(self.memory.pid)[0] not in b"ZX" and self.memory.is_alive()
        except ENDED:
            return False

    def is_stopped(self, tid: int) -> bool:
        """False for a thread that has ended."""
        with contextlib.suppress(*ENDED):
            return self._stat(tid)[0] in (b"T", b"t")
        return False

    def is_on_cpu(self, tid: int) -> bool:
        """ "Running" also means queued. A thread on a CPU was put there once more than it was taken off."""
        with contextlib.suppress(*ENDED):
            left = sum(map(int, _SWITCHES.findall(self.read(tid, "status"))))
            return int(self.read(tid, "schedstat").split()[2]) > left
        return False

    def close(self) -> None:
        self.memory.close()
        os.close(self._tasks)

    def _stat(self, tid: int) -> list[bytes]:
        return self.read(tid, "stat").rpartition(b")")[2].split()

    def _namespace_ids(self, tid: int) -> list[bytes]:
        found = _NAMESPACE_IDS.search(self.read(tid, "status"))
        return found[1].split() if found else [b"%d" % tid]
