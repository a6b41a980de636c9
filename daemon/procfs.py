"""What discovery reads from /proc. A process can end between any two reads."""

import os
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from stackreel.sampler.linux.process import living_thread
from stackreel.sampler.protocol import ADMINS

_CLOCK_TICKS = os.sysconf("SC_CLK_TCK")
_KERNEL_THREAD = 0x00200000  # PF_KTHREAD
_MAX_COMMAND = 16 << 10
# Up to this many new ids are cheaper to try one by one than to find in a listing.
_FEW = 24
_LISTING_SECONDS = 60


class Stat(NamedTuple):
    pid: int
    parent: int
    start_time: int
    kernel: bool
    image: tuple[bytes, bytes, bytes]  # name, start of the code, start of the stack: an exec changes it
    size: bytes  # of the address space
    runnable: bool = False

    def same_program(self, later: "Stat | None") -> bool:
        return later is not None and (later.start_time, later.image[1:]) == (self.start_time, self.image[1:])

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_time / _CLOCK_TICKS


class Description(NamedTuple):
    arguments: list[str]  # for matching and naming only; never recorded
    cgroup: str
    user: int


def read(path: str, limit: int = 4096) -> bytes:
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, limit)
    finally:
        os.close(file)


def read_stat(pid: int) -> Stat | None:
    """None for a process that has ended, and for a thread."""
    try:
        name, _, rest = read(f"/proc/{pid}/stat").rpartition(b") ")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = rest.split(b" ", 36)
    if len(fields) < 36 or fields[35] == b"-1":
        return None
    # A main thread that has exited is a zombie, while the other threads go on.
    if fields[0] in b"ZX" and (fields[17] == b"1" or living_thread(pid) == pid):
        return None
    kernel = bool(int(fields[6]) & _KERNEL_THREAD)
    image = name, fields[23], fields[25]
    return Stat(pid, int(fields[1]), int(fields[19]), kernel, image, fields[20], fields[0] == b"R")


def executable(pid: int) -> str:
    """Empty if the process has ended or may not be read."""
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return ""


def describe(pid: int) -> Description:
    """Can block for as long as the process holds the lock on its memory map."""
    pid = living_thread(pid)
    command = read(f"/proc/{pid}/cmdline", _MAX_COMMAND).decode(errors="replace")
    return Description(command.rstrip("\0").split("\0"), cgroup_of(pid), os.stat(f"/proc/{pid}").st_uid)


def cgroup_of(pid: int) -> str:
    try:
        return cgroup_in(read(f"/proc/{pid}/cgroup").decode(errors="replace"))
    except FileNotFoundError:
        return "/"


def cgroup_in(listing: str) -> str:
    """Where a host has both versions of cgroups, a container's systemd may use only the second."""
    lines = (line.partition(":")[2].partition(":") for line in listing.splitlines())
    paths = {controllers: path for controllers, _, path in lines if path != "/"}
    return paths.get("name=systemd") or paths.get("", "/")


def owner_of(pid: int) -> int:
    """The kernel gives root the files of a process that is setuid or not dumpable."""
    try:
        return os.stat(f"/proc/{pid}/stat").st_uid
    except OSError:
        return ADMINS


def kilobytes(pid: int, file: str, field: bytes) -> int:
    try:
        return int(read(f"/proc/{pid}/{file}").partition(b"\n" + field + b":")[2].split(None, 1)[0])
    except (OSError, IndexError):
        return 0


class NewPids:
    """/proc/loadavg ends with the last id given out, so one read shows that nothing was started."""

    def __init__(self) -> None:
        try:
            self._loadavg = os.open("/proc/loadavg", os.O_RDONLY)
        except OSError:
            self._loadavg = -1
        self._settled = self._last = 0
        self._list_at = 0.0

    def find(self, known: Collection[int], now: float) -> Iterable[int]:
        """Ids that may be new, reused or gone since the last call."""
        last = int(os.pread(self._loadavg, 128, 0).rpartition(b" ")[2]) if self._loadavg >= 0 else 0
        # An id is given out before its process appears, so each one is tried at two calls.
        first, self._settled, self._last = self._settled, self._last, last
        if first and 0 <= last - first <= _FEW and now < self._list_at:
            return range(first + 1, last + 1)
        self.list_again()  # in case this listing fails
        listed = {int(name) for name in os.listdir("/proc") if name[0] <= "9"}
        self._list_at = now + _LISTING_SECONDS
        if first <= last:
            reused = {pid for pid in known if first < pid <= last}
        else:
            reused = {pid for pid in known if first < pid or pid <= last}
        return sorted(listed.symmetric_difference(known) | reused)

    def list_again(self) -> None:
        self._list_at = 0
