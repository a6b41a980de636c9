"""The recordings that triggers save, as DIRECTORY/incidents/OWNER/NAME.reel. These functions block.

Like the chunks, they are closed to all but the daemon's user. Others get them through the socket.
"""

import contextlib
import os
from collections import Counter
from typing import NamedTuple

from stackreel.daemon.store.closing import remove, write_whole
from stackreel.daemon.store.paths import PARTIAL, list_names, list_owners, owner_folder


class Incident(NamedTuple):
    saved: int  # wall time
    name: str
    owner: int
    size: int
    path: str


def list_incidents(directory: str) -> list[Incident]:
    """Oldest first."""
    found = []
    for owner, name, path in _files(directory):
        if name.endswith(".reel"):
            with contextlib.suppress(FileNotFoundError):
                stat = os.stat(path)
                found.append(Incident(stat.st_mtime_ns // 1000, name[:-5], owner, stat.st_size, path))
    return sorted(found)


def save_incident(directory: str, owner: int, name: str, data: bytes, max_size: int) -> str:
    """Returns the path. Makes room first, at the cost of the owner who has most. One save at a time."""
    folder = owner_folder(f"{directory}/incidents", owner)
    for level in (os.path.dirname(folder), folder):
        os.makedirs(level, 0o700, exist_ok=True)
    for _, leftover, path in _files(directory):
        if leftover.endswith(PARTIAL):
            remove(path)
    path = f"{folder}/{name}.reel"
    others = [each for each in list_incidents(directory) if each.path != path]
    used = Counter({owner: len(data)})
    for each in others:
        used[each.owner] += each.size
    doomed = []
    while used.total() > max_size:
        largest = used.most_common(1)[0][0]
        if not (oldest := next((each for each in others if each.owner == largest), None)):
            raise NoRoom
        others.remove(oldest)
        doomed.append(oldest)
        used[largest] -= oldest.size
    for each in doomed:
        remove(each.path)
    write_whole(path, [data])
    return path


class NoRoom(Exception):
    """The recording is over the cap, or would push out an owner who uses less. Nothing was deleted."""


def _files(directory: str) -> list[tuple[int, str, str]]:
    top = f"{directory}/incidents"
    folders = ((owner, owner_folder(top, owner)) for owner in list_owners(top))
    return [(owner, name, f"{folder}/{name}") for owner, folder in folders for name in list_names(folder)]
