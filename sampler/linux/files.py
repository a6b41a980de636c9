"""Opening a file that another process has mapped. The process controls every path involved."""

import ctypes
import os
import stat
import struct
from collections.abc import Callable

from stackreel.sampler.linux.maps import Image

_SYS_OPENAT2 = 437
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10

_libc = ctypes.CDLL(None, use_errno=True)


def open_image(pid: int, image: Image) -> int | None:
    """A descriptor of the regular file behind `image`, or None if that file cannot be reached any more."""
    first = image.mappings[0]
    ways: list[Callable[[], int]] = [
        lambda: os.open(f"/proc/{pid}/exe", os.O_PATH),
        lambda: _locate_in_root(pid, image.path),
        lambda: os.open(f"/proc/{pid}/map_files/{first.start:x}-{first.end:x}", os.O_PATH),
    ]
    for locate in ways:
        try:
            located = locate()  # O_PATH opens nothing yet, so a device or a FIFO in its place does no harm
        except OSError:
            continue
        try:
            # Devices cannot be compared: on overlayfs and btrfs, maps and stat give different ones.
            status = os.fstat(located)
            if stat.S_ISREG(status.st_mode) and status.st_ino == image.inode:
                return os.open(f"/proc/self/fd/{located}", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            continue
        finally:
            os.close(located)
    return None


def _locate_in_root(pid: int, path: str) -> int:
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    try:
        how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
        located: int = _libc.syscall(_SYS_OPENAT2, root, os.fsencode(path), how, ctypes.c_size_t(len(how)))
        if located < 0:
            raise OSError(ctypes.get_errno(), path)
        return located
    finally:
        os.close(root)
