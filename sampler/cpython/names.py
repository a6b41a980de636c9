"""The names of a process's threads, from `threading._active`."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from stackreel.sampler.cpython.objects import Entries, Objects, word_at
from stackreel.sampler.linux.memory import Unreadable

# Threads checked for a new name in one call, and threads read in full. The others wait their turn.
MAX_CHECKED = 64
MAX_NAMED = 128


class _Named(NamedTuple):
    thread: int
    ranges: list[tuple[int, int]]  # the attribute, and the str that it points to
    seen: list[bytes | None]


class ThreadNames:
    def __init__(self, objects: Objects, interpreter_address: int) -> None:
        self._objects = objects
        self._interpreter = interpreter_address
        self._module_count = 0
        self._active = 0
        self._entries: Entries | None = None
        self._threads: dict[int, int] = {}
        self._named: dict[int, _Named] = {}  # the one checked longest ago comes first
        self._names: dict[int, str] = {}
        self.is_behind = False  # the last call left threads unnamed for lack of time

    def read(self, new: Iterable[int] = ()) -> dict[int, str]:
        """Names by pthread id; the same dict each time. Never raises.

        `new` lists threads that have just started: one may have the id and the address of one that ended.
        """
        self.is_behind = False
        try:
            if self._active or self._find_active():
                self._list_threads()
                for ident in (*new, *self._changed()):
                    self._named.pop(ident, None)
                if (count := len(self._named)) < len(self._threads):
                    unnamed = self._threads.keys() - self._named.keys()
                    for ident in itertools.islice(unnamed, MAX_NAMED):
                        self._name(ident)
                    self.is_behind = len(unnamed) > MAX_NAMED and len(self._named) > count
        except Unreadable:
            self._active = self._module_count = 0
        return self._names

    def _find_active(self) -> bool:
        objects = self._objects
        modules = objects.memory.word(self._interpreter + objects.layout.interp_modules)
        count = objects.memory.word(modules + objects.layout.dict_used)
        if count != self._module_count:
            if threading := objects.module(self._interpreter, "threading"):
                self._active = objects.lookup(threading, "_active")
            else:
                self._module_count = count
        return bool(self._active)

    def _list_threads(self) -> None:
        entries = self._objects.entries(self._active)
        if entries == self._entries:
            return
        self._entries = entries
        # A pthread id is its own hash.
        self._threads = {
            i: thread for i, thread in zip(entries.hashes, entries.values, strict=False) if thread
        }
        self._named = {i: named for i, named in self._named.items() if self._threads.get(i) == named.thread}
        for ident in self._names.keys() - self._named.keys():
            del self._names[ident]

    def _changed(self) -> list[int]:
        turn = list(itertools.islice(self._named.items(), MAX_CHECKED))
        if len(self._named) > MAX_CHECKED:
            for ident, _ in turn:
                self._named[ident] = self._named.pop(ident)
        now = self._objects.memory.gather([place for _, named in turn for place in named.ranges])
        return [ident for n, (ident, named) in enumerate(turn) if now[2 * n : 2 * n + 2] != named.seen]

    def _name(self, ident: int) -> None:
        objects, thread = self._objects, self._threads[ident]
        try:
            if not (place := objects.places(thread).get("_name")):
                return
            pointer = objects.memory.read(place, 8)
            text = word_at(pointer, 0)
            name = objects.text(text)
            # A new name often gets the address of the last but one, so the text is compared as well.
            size = (
                objects.layout.str_ascii_data + len(name)
                if name.isascii()
                else objects.layout.str_compact_data + len(name)
            )
            seen = objects.memory.read(text, size)
            if objects.text(text) != name:
                return
        except Unreadable:
            return
        self._names[ident] = name
        self._named[ident] = _Named(thread, [(place, 8), (text, size)], [pointer, seen])
