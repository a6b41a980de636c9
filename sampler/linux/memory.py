"""Reading another process's memory."""

import os
import sys

# No structure of an interpreter is this large; a longer read comes from a garbage length.
MAX_READ = 4 << 20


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

    def close(self) -> None:
        os.close(self.fd)
