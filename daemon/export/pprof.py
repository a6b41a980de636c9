"""pprof: gzipped protocol buffers, as profile.proto of github.com/google/pprof defines them."""

import functools
import gzip
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from stackreel.config.errors import printable
from stackreel.daemon.query.profile import read_rows
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import MODES
from stackreel.daemon.store.chunks import Memo
from stackreel.daemon.store.stacks import Stacks

Labels = tuple[tuple[str, str], ...]


@functools.lru_cache(maxsize=1 << 16)
def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _message(*values: int | bytes | None) -> bytes:
    """The fields numbered 1, 2 and so on."""
    return b"".join(_field(number, value) for number, value in enumerate(values, 1) if value)


class Profile:
    """Times are given in microseconds and written in nanoseconds."""

    def __init__(self, stacks: Stacks, modes: Sequence[str], start: int, end: int, interval: int) -> None:
        """Each sample has a time for each of `modes`. The last of them is what readers show first."""
        self.samples = 0
        self._stacks = stacks
        self._data = bytearray(_field(6, b""))
        self._strings = Memo(self._add_string)
        self._strings[""] = 0
        self._functions = Memo(self._add_function)
        self._locations = Memo(self._add_location)
        self._labels = Memo(self._pack_labels)
        types = [_message(self._strings[mode], self._strings["nanoseconds"]) for mode in modes]
        # The one mapping says that functions, files and lines are known, so pprof looks for no binary.
        mapping = _message(1, None, None, None, self._strings["python"], None, 1, 1, 1)
        self._data += b"".join(_field(1, each) for each in types) + _field(3, mapping)
        self._data += _field(9, start * 1000) + _field(10, (end - start) * 1000)
        self._data += _field(11, types[-1]) + _field(12, interval * 1000)

    @property
    def size(self) -> int:
        """Before compression."""
        return len(self._data)

    def add(self, stack: int, times: Iterable[int], labels: Labels = ()) -> None:
        leaves = self._stacks.leaves
        locations = b"".join([self._locations[leaves[node]] for node in reversed(self._stacks.path(stack))])
        values = b"".join([_varint(time * 1000) for time in times])
        sample = _message(locations, values) + self._labels[labels]
        self._data += _field(2, sample)
        self.samples += 1

    def comment(self, text: str) -> None:
        number = self._strings[text]
        self._data += _field(13, number)

    def compress(self) -> bytes:
        return gzip.compress(self._data, 6, mtime=0)

    def _add_string(self, text: str) -> int:
        # pprof prints names to a terminal as they are.
        self._data += _field(6, printable(text).encode())
        return len(self._strings)

    def _add_function(self, function: tuple[str, str, int]) -> int:
        name, file, first_line = function
        number = len(self._functions) + 1
        # No system name: pprof would demangle it, and take `<module>` for C++ template arguments.
        message = _message(number, self._strings[name], None, self._strings[file], first_line)
        self._data += _field(5, message)
        return number

    def _add_location(self, frame_number: int) -> bytes:
        name, file, line, first_line = self._stacks.frame_table[frame_number]
        number = len(self._locations) + 1
        message = _message(number, 1, None, _message(self._functions[name, file, first_line], line))
        self._data += _field(4, message)
        return _varint(number)

    def _pack_labels(self, labels: Labels) -> bytes:
        strings = self._strings
        return b"".join(_field(3, _message(strings[key], strings[value])) for key, value in labels if value)


def pprof(recording: Recording) -> dict[str, Any]:
    """The `pprof` query: CPU, wall and GIL time in one file, with labels for `-tagfocus`."""
    modes = sorted(MODES, key=lambda mode: mode == recording.selection.mode)
    samples: defaultdict[tuple[int, Labels], list[int]] = defaultdict(lambda: [0] * len(modes))
    for row in read_rows(recording, detailed=True):
        process, state = row.thread.process, row.state
        labels = (
            ("service", process.service),
            ("pid", str(process.pid)),
            ("thread", row.thread.label),
            ("state", state.activity.value),
            ("task", state.task),
        )
        times = samples[row.stack, labels]
        for index, mode in enumerate(modes):
            times[index] += row.weight(mode)
    if not recording.coverage().processes:
        return {}
    coverage = recording.coverage().report(recording.selection)
    profile = Profile(recording.stacks, modes, coverage["first"], coverage["last"], coverage["interval"])
    profile.comment(f"Recorded by Stackreel, {coverage['share']:.0%} covered")
    for (stack, sample_labels), times in samples.items():
        if any(times):
            profile.add(stack, times, sample_labels)
    return {"data": profile.compress()}
