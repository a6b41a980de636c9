"""The files that a process has mapped."""

import os
import re
from typing import NamedTuple

_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) (.{4}) (\w+) (\S+) ([1-9]\d*) +(.*)$", re.MULTILINE)
# A process may have made tens of thousands of mappings, with long names.
_MAX_LISTING = 8 << 20


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    writable: bool
    executable: bool


class Image(NamedTuple):
    """One loaded copy of a program or library."""

    path: str  # as the kernel shows it, so it may end in " (deleted)"
    device: str
    inode: int
    mappings: list[Mapping]  # by address; the first holds the file's beginning


def read_images(pid: int) -> list[Image]:
    with open(f"/proc/{pid}/maps", "rb") as file:
        listing = b"".join(file.readlines(_MAX_LISTING))
    images = []
    latest: dict[tuple[bytes, bytes], Image] = {}
    for start, end, access, offset, device, inode, path in _FILE_MAPPING.findall(listing):
        mapping = Mapping(int(start, 16), int(end, 16), int(offset, 16), b"w" in access, b"x" in access)
        if not mapping.offset:
            latest[device, inode] = Image(os.fsdecode(path), device.decode(), int(inode), [])
            images.append(latest[device, inode])
        if image := latest.get((device, inode)):
            image.mappings.append(mapping)
    return images
