"""Deleting whole chunks by age and by size. These functions block."""

import contextlib
import os
import re
from collections import defaultdict, deque
from typing import NamedTuple

from stackreel.daemon.store.closing import remove
from stackreel.daemon.store.paths import list_names, list_owners, owner_folder, parse_name


class _Group(NamedTuple):
    """A closed chunk, and the summaries that begin with it. They share the START in their names."""

    paths: list[str]
    size: int
    end: int


def enforce(directory: str, oldest: int, max_size: int) -> dict[int, int]:
    """Deletes closed chunks that ended before `oldest`, then more until the store fits in `max_size`.

    The owner who uses most space loses a chunk first, so nobody can push out a smaller history.
    Returns the bytes that each owner still uses.
    """
    used: dict[int, int] = {}
    closed: dict[int, deque[_Group]] = {}
    for owner in list_owners(directory):
        open_size, groups = _survey(owner_folder(directory, owner))
        closed[owner] = deque(group for group in groups if group.end >= oldest)
        used[owner] = open_size + sum(group.size for group in closed[owner])
        for group in groups:
            if group.end < oldest:
                _delete(group)
    while sum(used.values()) > max_size and any(closed.values()):
        owner = max((owner for owner in closed if closed[owner]), key=used.__getitem__)
        group = closed[owner].popleft()
        _delete(group)
        used[owner] -= group.size
    return used


def _survey(folder: str) -> tuple[int, list[_Group]]:
    """The size of the open chunks, and the closed ones from the oldest. A stray summary ends at 0."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name in list_names(folder):
        if match := re.match(r"[0-9]+(?=-.*\.(reel|summary)|\.open$)", name):
            names[int(match[0])].append(name)
    open_size, groups = 0, []
    for start in sorted(names):
        ends = [chunk.end for name in names[start] if (chunk := parse_name(folder, name))]
        paths = [f"{folder}/{name}" for name in sorted(names[start], key=lambda name: name.endswith(".reel"))]
        size = sum(map(_size, paths))
        if None in ends:
            open_size += size
        else:
            groups.append(_Group(paths, size, max(filter(None, ends), default=0)))
    return open_size, groups


def _size(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_size
    return 0


def _delete(group: _Group) -> None:
    for path in group.paths:
        remove(path)
