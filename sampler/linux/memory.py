"""Reading another process's memory."""

import ctypes
import itertools
import mmap
import os
import sys
from array import array
from collections.abc import Callable, Sequence

# No structure of an interpreter is this large; a longer read comes from a garbage length.
MAX_READ = 4 << 20
_MAX_RANGES = 1024  # the kernel's limit for one call
_ADDRESS_LIMIT = 1 << 63

Range = tuple[int, int]  # address, size

# Every vectored read lands here, so one thread alone may make them. One buffer stays in the CPU's
# cache, and only the pages that were touched take memory.
LANDING = mmap.mmap(-1, MAX_READ, flags=mmap.MAP_PRIVATE)
_LANDING_VECTOR = array("Q", [ctypes.addressof(ctypes.c_char.from_buffer(LANDING)), MAX_READ]).tobytes()
# PyDLL keeps our own GIL across the call, which is cheaper than letting go of it.
_process_vm_readv: Callable[..., int] = ctypes.PyDLL(None).process_vm_readv


def pack_ranges(ranges: Sequence[Range]) -> bytes:
    """An array of struct iovec. Such arrays can be joined."""
    return array("Q", itertools.chain.from_iterable(ranges)).tobytes()


def read_packed(pid: int, vector: bytes) -> int:
    """Copies the ranges, in a row, to the start of LANDING in one system call.

    Returns how many bytes it copied, or -1: it stops at the first range that is not mapped.
    """
    return _process_vm_readv(pid, _LANDING_VECTOR, 1, vector, len(vector) >> 4, 0)


class Unreadable(Exception):
    """Memory is unmapped, or does not hold what it should. Usual, since the target keeps running."""


class Memory:
    """The address space that a process had when this was opened.

    The kernel ties an open `mem` file to the address space, not to the pid. After an exec or an exit
    every read comes back empty, so no read can land in another program.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)

    def read(self, address: int, size: int) -> bytes:
        if not 0 <= size <= MAX_READ:
            raise Unreadable(f"{size} bytes is not a plausible length")
        try:
            data = os.pread(self.fd, size, address)
        except (OSError, OverflowError):
            raise Unreadable(f"nothing is mapped at {address:#x}") from None
        if len(data) != size:
            raise Unreadable(f"{size} bytes at {address:#x} are not all mapped")
        return data

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), sys.byteorder)

    def integer(self, address: int, size: int = 4) -> int:
        return int.from_bytes(self.read(address, size), sys.byteorder, signed=True)

    def gather(self, ranges: Sequence[Range]) -> list[bytes | None]:
        """Many ranges in few system calls, with None for each that cannot be read."""
        found: list[bytes | None] = []
        while len(found) < len(ranges):
            batch, total = [], 0
            for address, size in ranges[len(found) : len(found) + _MAX_RANGES]:
                total += size
                if size < 0 or total > MAX_READ or not 0 <= address < _ADDRESS_LIMIT:
                    break
                batch.append((address, size))
            copied = read_packed(self.pid, pack_ranges(batch)) if batch else -1
            at = 0
            for _, size in batch:
                if at + size > copied:
                    found.append(None)
                    break
                found.append(LANDING[at : at + size])
                at += size
            if not batch:
                found.append(None)
        # A vectored read goes by pid, which may have come to mean another program.
        return found if not ranges or self.is_alive() else [None] * len(ranges)

    def is_alive(self) -> bool:
        """Whether the address space still exists: only then does reading the null page fail."""
        try:
            return bool(os.pread(self.fd, 1, 0))
        except OSError:
            return True

    def close(self) -> None:
        os.close(self.fd)
        self.fd = -1  # its number may soon be another process's
