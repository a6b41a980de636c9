"""What a query is about: SELECT as data. The daemon imports this, so it stays light."""

import time
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from stackreel.config.errors import StackreelError

SECOND = 1_000_000
DEFAULT_SPAN = 300 * SECOND
AROUND = 30 * SECOND  # on each side of `at`
END_OF_TIME = 253_402_000_000 * SECOND  # late in the year 9999, the last that `datetime` can show
MODES = ("cpu", "wall", "gil")


class Selection(NamedTuple):
    """Times are microseconds since 1970. An empty field selects everything."""

    service: str = ""  # a name or a shell pattern
    pids: tuple[int, ...] = ()
    thread: str = ""  # a name, a shell pattern or a kernel id
    since: int | None = None
    until: int | None = None
    at: int | None = None
    trace: str = ""  # the daemon turns it into `since`, `until` and `pids`
    mode: str = "cpu"

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> "Selection":
        """Checks a selection that a client sent."""
        given = {key: value for key, value in fields.items() if value is not None}
        for key, value in given.items():
            if key not in cls._fields:
                raise StackreelError(f"a selection has no field {key!r}; it has {', '.join(cls._fields)}")
            if key in ("since", "until", "at"):
                valid, expected = type(value) is int and 0 <= value <= END_OF_TIME, "microseconds since 1970"
            elif key == "pids":
                valid = isinstance(value, list | tuple) and all(type(pid) is int for pid in value)
                expected = "a list of process ids"
            elif key == "mode":
                valid, expected = value in MODES, "cpu, wall or gil"
            else:
                valid, expected = isinstance(value, str), "text"
            if not valid:
                raise StackreelError(f"the selection's {key} must be {expected}")
        return cls(**given)._replace(pids=tuple(given.get("pids", ())))

    def to_wire(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value or value == 0}

    def with_defaults(self, whole: bool) -> "Selection":
        """Fills in the range: around `at`, else the last five minutes, or everything if `whole`."""
        since, until = self.since, self.until
        if self.at is not None:
            since = max(0, self.at - AROUND) if since is None else since
            until = self.at + AROUND if until is None else until
        elif since is None and not whole:
            since = max(0, (time.time_ns() // 1000 if until is None else until) - DEFAULT_SPAN)
        return self._replace(since=since, until=until)

    @property
    def span(self) -> tuple[int, int]:
        """From `since` up to, and not including, `until`."""
        return self.since or 0, END_OF_TIME if self.until is None else self.until

    def overlaps(self, start: int, end: int) -> bool:
        since, until = self.span
        return start < until and (end > since or start >= since)

    def has_process(self, pid: int, service: str) -> bool:
        return (not self.pids or pid in self.pids) and _matches(service, self.service)

    def has_thread(self, tid: int, name: str) -> bool:
        return _matches(name, self.thread) or str(tid) == self.thread


def _matches(name: str, pattern: str) -> bool:
    return not pattern or name == pattern or fnmatchcase(name, pattern)
