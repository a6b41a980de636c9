"""Which functions a trace of calls is about."""

from __future__ import annotations

import os

from . import wire


def matches(pattern: str, name: str) -> bool:
    """`*` stands for any text. This is all of fnmatch that is needed, without importing `re` for it."""
    head, *parts = pattern.split("*")
    if not parts:
        return name == pattern
    tail = parts.pop()
    position = len(head)
    for part in parts:
        if (position := name.find(part, position)) < 0:
            return False
        position += len(part)
    return name.startswith(head) and name.endswith(tail) and position <= len(name) - len(tail)


class Filter:
    def __init__(self, filters: list[str]) -> None:
        self._modules, self._functions, self._excluded = (
            [text[1:] for text in filters if text[0] == letter]
            for letter in (wire.MODULE, wire.FUNCTION, wire.EXCLUDE)
        )

    def wants(self, module: str, file: str, qualname: str) -> bool:
        """A module's name covers its submodules, and a function goes by its full or its last name."""
        parts = module.split(".")
        modules = [".".join(parts[: count + 1]) for count in range(len(parts))]
        if module in ("__main__", "__mp_main__"):
            modules.append(os.path.basename(file).removesuffix(".py"))
        functions = [qualname, qualname.rpartition(".")[2]]
        return (
            (not self._modules or _any_match(self._modules, modules))
            and (not self._functions or _any_match(self._functions, functions))
            and not _any_match(self._excluded, modules + functions)
        )


def _any_match(patterns: list[str], names: list[str]) -> bool:
    return any(matches(pattern, name) for pattern in patterns for name in names)
