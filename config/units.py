"""Quantities as people write them: `30s`, `1h 30min`, `1GiB`, `2%`. Each prints as it can be read back."""

import re
from typing import Self

MAX_RATE = 10_000

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)\s*"
_SECONDS = {
    name: seconds
    for seconds, names in {
        1e-6: "us µs",
        1e-3: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
# A bare K, M, G or T is a power of 1024, as it is for systemd and du.
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_LARGEST_DURATION = 100 * 365 * 86400


def _refuse(expected: str, value: object) -> ValueError:
    shown = f'"{value}"' if isinstance(value, str) else str(value).lower()
    return ValueError(f"expected {expected}, got {shown}")


def parse_rate(value: object) -> float:
    match = re.fullmatch(_NUMBER + "(k?)(?:hz)?", str(value).strip().lower())
    if match and 1 <= (rate := float(match[1]) * (1000 if match[2] else 1)) <= MAX_RATE:
        return rate
    raise _refuse(f"ticks a second, from 1 to {MAX_RATE}", value)


class Duration(float):
    """Seconds."""

    @classmethod
    def parse(cls, value: object) -> Self:
        # A capital M is months to systemd and minutes to others.
        text = value.strip().lower() if isinstance(value, str) and not re.search(r"M\b", value) else ""
        parts = re.findall(_NUMBER + r"([a-zµ]+)\s*", text)
        if re.fullmatch(rf"(?:{_NUMBER}[a-zµ]+\s*)+", text) and all(unit in _SECONDS for _, unit in parts):
            seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
            if 0 < seconds <= _LARGEST_DURATION:
                return cls(seconds)
        raise _refuse('a duration above zero with its unit, such as "30s", "10m" or "7d"', value)

    def __str__(self) -> str:
        for unit in "dhms":
            if self >= _SECONDS[unit] and self % _SECONDS[unit] == 0:
                return f"{self / _SECONDS[unit]:.0f}{unit}"
        return f"{self:.12g}s" if self >= 1 else f"{self * 1000:.12g}ms"


class Size(int):
    """Bytes."""

    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(_NUMBER + "([a-z]+)", value.strip().lower()) if isinstance(value, str) else None
        if match and match[2] in _BYTES and 1 <= (size := float(match[1]) * _BYTES[match[2]]) < 1 << 63:
            return cls(size)
        raise _refuse('a size above zero with its unit, such as "500MB" or "1GiB"', value)

    def __str__(self) -> str:
        units = ("TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB", "KB", "B")
        unit = next(unit for unit in units if self % _BYTES[unit.lower()] == 0)
        return f"{self // _BYTES[unit.lower()]}{unit}"


class Share(float):
    """A part of one core: 0.02 for 2%."""

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, str) and (match := re.fullmatch(_NUMBER + "%", value.strip())):
            return cls(float(match[1]) / 100)
        raise _refuse('a percentage such as "2%"', value)

    def __str__(self) -> str:
        return f"{self * 100:.12g}%"
