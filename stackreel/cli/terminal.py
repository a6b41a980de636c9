"""Text for a terminal or a pipe. Names from a target pass through `clean`, so they stay text."""

import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import click

from stackreel.config.errors import printable
from stackreel.daemon.query.places import short_path
from stackreel.daemon.query.selection import SECOND

clean = printable

BY_DESIGN = "Outside any known request, so perhaps by design:"
_GAPS_SHOWN = 3
_DOING = {
    "python": "running",
    "native": "running native code",
    "gc": "collecting garbage",
    "runnable": "waiting for a CPU",
    "gil": "waiting for the GIL",
    "lock": "waiting on a lock or condition",
    "io": "in I/O",
    "sleep": "asleep",
    "skipped": "not visited",
}


def print_lines(lines: Iterable[str]) -> None:
    text = "".join(clean(line).rstrip() + "\n" for line in lines)
    encoding = sys.stdout.encoding
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), nl=False)


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def screen_width() -> int | None:
    """None in a pipe, where nothing is shortened."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def shorten(text: str, width: int) -> str:
    """Keeps the end, which has a function's own name and a file's name and line."""
    if width_of(text) <= width:
        return text
    text = text[-width:]
    while text and width_of(text) >= width:
        text = text[1:]
    return "…" + text


def table(
    rows: Iterable[Sequence[str]], align: str, header: Sequence[str] = (), fit: bool = True
) -> list[str]:
    """`align` has `>` or `<` for each column. On a terminal, the widest `<` columns shrink to fit."""
    cells = [[clean(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max((width_of(row[index]) for row in cells), default=0) for index in range(len(align))]
    used = [index for index, width in enumerate(widths) if width]
    if fit and (room := screen_width()):
        flexible = [index for index in used if align[index] == "<"]
        for index in flexible:
            widths[index] = min(widths[index], room)
        for _ in range(sum(widths) + 2 * len(used) - 2 - room if flexible else 0):
            widest = max(flexible, key=widths.__getitem__)
            widths[widest] -= widths[widest] > 12

    def pad(row: list[str], index: int) -> str:
        text = shorten(row[index], widths[index])
        padding = " " * (widths[index] - width_of(text))
        return padding + text if align[index] == ">" else text + padding

    return ["  ".join(pad(row, index) for index in used).rstrip() for row in cells]


def wrapped_table(rows: Sequence[Sequence[str]], align: str) -> list[list[str]]:
    """Each row's lines. Rows have one more column than `align`: words, which wrap on a terminal."""
    width = screen_width()
    made = []
    for start, row in zip(table([(*row[:-1], "|") for row in rows], align + ">"), rows, strict=True):
        start, text = start[:-1], clean(row[-1])
        room = max(20, (width or 0) - width_of(start)) // (2 if width_of(text) > len(text) else 1)
        first, *rest = (textwrap.wrap(text, room, break_on_hyphens=False) if width else []) or [text]
        made.append([start + first, *(" " * width_of(start) + line for line in rest)])
    return made


def duration(microseconds: float) -> str:
    """Two or three figures: `40 µs`, `600 ms`, `1.1 s`, `12 min`."""
    for unit, size, limit in (("µs", 1, 999.5), ("ms", 1e3, 999.5), ("s", 1e6, 600), ("min", 6e7, 600)):
        if (value := microseconds / size) < limit:
            return f"{value:.1f} {unit}" if value < 99.95 and unit in ("s", "min") else f"{value:.0f} {unit}"
    return f"{microseconds / 36e8:.1f} h"


def estimate(microseconds: int, error: int) -> str:
    """`200 ±20 ms`"""
    if microseconds + error < SECOND:
        return f"{microseconds / 1000:.0f} ±{max(1, error / 1000):.0f} ms"
    places = 2 if microseconds < 10 * SECOND else 1
    return f"{microseconds / SECOND:.{places}f} ±{max(10**-places, error / SECOND):.{places}f} s"


def clock(time: int, tenths: bool = False) -> str:
    """A form that --at takes back. The date is there unless it is today's."""
    moment = datetime.fromtimestamp(time / SECOND)
    day = "" if moment.date() == datetime.now().date() else f"{moment:%Y-%m-%d}T"
    return f"{day}{moment:%H:%M:%S}" + (f".{moment.microsecond // 100_000}" if tenths else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def location(file: str, line: int = 0) -> str:
    return short_path(file) + (f":{line}" if line else "")


def doing(activity: str, call: str = "") -> str:
    return _DOING.get(activity, activity) + (f" ({call})" if call and call != "futex" else "")


def culprit(place: Mapping[str, Any]) -> str:
    """`caller > function  file.py:46`, from what `places.describe` returns."""
    return f"{call_chain(place)}  {location(place['file'], place['line'])}".rstrip()


def call_chain(place: Mapping[str, Any]) -> str:
    """`caller > function`. What is defined inside its caller does not repeat the caller's name."""
    via, function = place["via"], place["function"]
    return f"{via} > {function.removeprefix(f'{via}.<locals>.')}" if via else str(function)


def heading(coverage: Mapping[str, Any]) -> Iterator[str]:
    """What an answer is about, how much of that was recorded, and the longest gaps."""
    services = coverage["services"]
    who = ", ".join(services) if len(services) <= 3 else count(len(services), "service")
    processes = count(coverage["processes"], "process")
    if coverage["exited"] and coverage["processes"] > 1:
        processes += f" ({coverage['exited']} ended)"
    first, last = clock(coverage["first"]), clock(coverage["last"])
    span = f"{first} to {last[-8:] if first[:-8] == last[:-8] else last}"
    yield f"{who}: {processes}, {span}, {int(coverage['share'] * 100 + 0.05)}% covered"
    yield from gap_lines(coverage)


def gap_lines(coverage: Mapping[str, Any]) -> Iterator[str]:
    for gap in sorted(coverage["gaps"][:_GAPS_SHOWN], key=lambda gap: gap["start"]):
        length = f" of {duration(gap['end'] - gap['start'])}" if gap["end"] > gap["start"] else ""
        yield f"gap{length} at {clock(gap['start'])}: {gap['reason']}"
    if (more := coverage["gap_count"] - _GAPS_SHOWN) > 0:
        damaged = ", and the recording is damaged" if coverage["damaged"] else ""
        yield f"{count(more, 'shorter gap')}{damaged}; --json lists them"
