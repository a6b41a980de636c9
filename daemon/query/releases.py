"""Tells which files are the same source file in different release folders."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from stackreel.daemon.query.places import library_path

_VERSION = re.compile(r"[0-9a-f]{7,}|\d+")


def match_files(functions: Iterable[tuple[str, str]], sides: Sequence[list[list[str]]]) -> dict[str, str]:
    """From each file to the first of its kind. `sides` has, for each process of each side, its own files.

    A library's file is known by its path below site-packages. Own files match if they share their name
    and a function, and the folders in which their paths differ are releases (see `are_releases`).
    """
    processes = {frozenset(files) for side in sides for files in side}
    everywhere = set.intersection(*({file for files in side for file in files} for side in sides))

    @functools.cache
    def are_releases(one: str, other: str, share_package: bool) -> bool:
        """No process ran code from both, and they differ in a version or hold a package or a program."""
        inner_first = sorted((one, other), key=len, reverse=True)
        used = {
            frozenset(next(filter(file.startswith, inner_first), None) for file in files)
            for files in processes
        }
        if any({one, other} <= folders for folders in used):
            return False
        whole = frozenset([one]) in used and frozenset([other]) in used
        return whole or share_package or _VERSION.sub("0", one) == _VERSION.sub("0", other)

    matches: dict[str, str] = {}
    libraries: dict[str, str] = {}
    namesakes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, file in functions:
        if path := library_path(file):
            matches[file] = libraries.setdefault(path, file)
        elif file and file not in matches:
            earlier = namesakes[name, file.rpartition("/")[2]]
            for other in earlier:
                apart = file == other or {file, other} <= everywhere
                if not apart and are_releases(*_split(file, other)):
                    matches[file] = other
                    break
            else:
                earlier.append(file)
    for file, other in matches.items():
        while matches.get(other, other) != other:
            other = matches[file] = matches[other]
    return matches


def _split(*files: str) -> tuple[str, str, bool]:
    """The folders in which two paths differ, and whether they share more than the file's name."""
    paths = [file.split("/") for file in files]
    ends = zip(*map(reversed, paths), strict=False)
    shared = len(list(takewhile(lambda parts: parts[0] == parts[1], ends)))
    one, other = ("".join(f"{part}/" for part in path[:-shared]) for path in paths)
    return one, other, shared > 1
