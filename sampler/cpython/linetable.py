"""From instruction to line. The formats are in CPython's Objects/lnotab_notes.txt and locations.md."""

import re
from array import array
from collections.abc import Sequence

NO_LINE = 0
_MAX_LINE = (1 << 31) - 1
# Only an entry's first byte has its top bit set. The low three bits are its length less one, and the
# next four its form. Forms 13 and 14 go on with the change of line, as a signed varint.
_ENTRY = re.compile(rb"[\x80-\xe7\xf8-\xff]|[\xe8-\xf7][\x40-\x7f]{0,5}[\x00-\x3f]")


def decode_lines(
    table: bytes, first_line: int, version: tuple[int, int]
) -> tuple[Sequence[int], Sequence[int]]:
    """Code unit `n` is on `lines[bisect_right(starts, n) - 1]`, which is NO_LINE if it has none.

    `starts` begins with 0, whatever the table holds.
    """
    starts, lines = array("i"), array("i")
    try:
        (_locations if version >= (3, 11) else _pairs)(table, first_line, version, starts, lines)
    except OverflowError:
        del starts[len(lines) :]
    if not starts or starts[0]:
        starts.insert(0, 0)
        lines.insert(0, max(0, min(first_line, _MAX_LINE)))
    return starts, lines


def _locations(
    table: bytes, line: int, version: tuple[int, int], starts: "array[int]", lines: "array[int]"
) -> None:
    unit, last = 0, None
    for entry in _ENTRY.findall(table):
        head = entry[0]
        if head < 0xD8:
            shown = line
        elif head >= 0xF8:
            shown = NO_LINE
        elif head < 0xE8:
            shown = line = line + (head >> 3 & 15) - 10
        else:
            change = 0
            for byte in entry[:0:-1]:
                change = change << 6 | byte & 63
            shown = line = line - (change >> 1) if change & 1 else line + (change >> 1)
        if shown != last:
            starts.append(unit)
            lines.append(max(shown, NO_LINE))
            last = shown
        unit += (head & 7) + 1


def _pairs(
    table: bytes, line: int, version: tuple[int, int], starts: "array[int]", lines: "array[int]"
) -> None:
    """Before 3.11: pairs of a length in bytes and a change of line, which from 3.10 comes first."""
    offset = 0
    for length, change in zip(table[::2], array("b", table[1::2]), strict=False):
        if version < (3, 10):
            offset += length
            start, line = offset, line + change
            shown = line
        else:
            start, offset = offset, offset + length
            line += 0 if change == -128 else change
            shown = NO_LINE if change == -128 else line
        starts.append(start // 2)
        lines.append(max(shown, NO_LINE))
