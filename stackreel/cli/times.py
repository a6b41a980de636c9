"""Moments as people type them, in the local time zone unless they name another."""

import re
from datetime import datetime, time, timedelta
from typing import NamedTuple

from stackreel.config.units import Duration
from stackreel.daemon.query.selection import END_OF_TIME, SECOND

_OF_DAY = re.compile(
    r"(?:(today|yesterday)\s*)?(\d{1,2})(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?)?\s*(am|pm)?\s*(z|[+-]\d\d:?\d\d)?"
)
_EPOCH = re.compile(r"@?(\d{10}(?:\.\d+)?|\d{13}|\d{16})")


class Moment(NamedTuple):
    time: int  # microseconds since 1970
    whole_minute: bool = False  # it named a minute, not an instant


def parse_moment(text: str, now: int) -> Moment:
    """`5m` counts back from `now`, and `03:07` is the latest such time that is not after it."""
    try:
        moment = _parse(text.strip(), now)
        if 0 <= moment.time <= END_OF_TIME:
            return moment
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"expected a time such as 5m, 03:07, 03:07:15 or 2025-01-31T03:07, got {text!r}")


def _parse(text: str, now: int) -> Moment:
    lower = re.sub(r"\s*utc$", "z", text.lower())
    if lower == "now":
        return Moment(now)
    if epoch := _EPOCH.fullmatch(lower):
        return Moment(round(float(epoch[1]) * {13: 1000, 16: 1}.get(len(epoch[1].partition(".")[0]), SECOND)))
    if lower in ("today", "yesterday"):
        lower += " 0:00"
    if (match := _OF_DAY.fullmatch(lower)) and (match[3] or match[5]):
        day, hour, minute, second, half, zone = match.groups()
        if half and not 1 <= int(hour) <= 12:
            raise ValueError
        hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
        clock = time.fromisoformat(f"{hours:02}:{minute or '00'}:{second or '00'}{(zone or '').upper()}")
        moment = datetime.combine(datetime.fromtimestamp(now / SECOND, clock.tzinfo), clock)
        # A clock on the wall may be a little ahead, and `--until` may name the end of this minute.
        if day == "yesterday" or (not day and _microseconds(moment) > now + 600 * SECOND):
            moment -= timedelta(days=1)
        return Moment(_microseconds(moment), not second)
    if re.match(r"\d{4}-?\d\d-?\d\d", lower):
        moment = datetime.fromisoformat(re.sub(r"\s+(?=[+-])", "", lower.upper()))
        return Moment(_microseconds(moment), bool(re.search(r"\d[t ]\d\d:\d\d(?!:)", lower)))
    return Moment(now - round(Duration.parse(re.sub(r"^(now\s*)?-|\s*ago$", "", text)) * SECOND))


def _microseconds(moment: datetime) -> int:
    return round(moment.timestamp() * SECOND)
