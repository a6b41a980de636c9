"""Having the kernel say when a sleeping thread next gets a CPU, so that nobody has to keep asking.

An alarm is a perf event that counts nothing and only notes context switches. It is on only while the
thread is known to sleep, so the thread pays for it once, when it wakes.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct

from stackreel.sampler.linux.process import is_plentiful

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}.get(os.uname().machine, -1)
_SOFTWARE, _DUMMY = 1, 9
_DISABLED, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR, _WATERMARK, _CONTEXT_SWITCH = (
    1,
    1 << 5,
    1 << 6,
    1 << 14,
    1 << 26,
)
_FLAGS = _DISABLED | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR | _WATERMARK | _CONTEXT_SWITCH
# struct perf_event_attr, whose last field here asks for a wake-up at the first byte of a note.
_ATTRIBUTES = struct.pack("IIQQQQQI12x", _SOFTWARE, 64, _DUMMY, 0, 0, 0, _FLAGS, 1)
_CLOSE_ON_EXEC = 8
_DATA_HEAD = 1024 // 8  # in the first page: how much the kernel has written
_ENABLE, _DISABLE = 0x2400, 0x2401

_syscall = ctypes.CDLL(None, use_errno=True).syscall


class Alarm:
    """`fd` becomes readable when the alarm goes off. Raises OSError where perf events are not allowed."""

    def __init__(self, tid: int) -> None:
        self.fd: int = _syscall(ctypes.c_long(_PERF_EVENT_OPEN), _ATTRIBUTES, tid, -1, -1, _CLOSE_ON_EXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), "perf_event_open")
        try:
            if not is_plentiful(self.fd):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            # Without a ring there is no wake-up. A read-only one overwrites itself and need not be read.
            self._ring = mmap.mmap(self.fd, 2 * mmap.PAGESIZE, prot=mmap.PROT_READ)
        except OSError:
            os.close(self.fd)
            raise
        self._header = memoryview(self._ring).cast("Q")
        self._written = 0

    def has_rung(self) -> bool:
        return self._header[_DATA_HEAD] != self._written

    def set(self) -> None:
        self._written = self._header[_DATA_HEAD]
        fcntl.ioctl(self.fd, _ENABLE, 0)

    def clear(self) -> None:
        fcntl.ioctl(self.fd, _DISABLE, 0)

    def close(self) -> None:
        self._header.release()
        self._ring.close()
        os.close(self.fd)
