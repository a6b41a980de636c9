"""Exact counts and times of calls, for `top`."""

import os
from collections import defaultdict
from typing import Any

from stackreel.daemon.agents import wire
from stackreel.daemon.query.exact import CALL_MODES, Session, conclude, find_sessions, read_calls
from stackreel.daemon.query.places import is_own
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.sampler.records import Frame

_BOUNDS = wire.UNSTARTED | wire.UNFINISHED


def count_calls(recording: Recording, wanted: bool | None, sort: str, limit: int) -> dict[str, Any] | None:
    """Summaries know nothing of calls, so unless `wanted` they are looked for only in a trace or a file."""
    if wanted is None:
        in_store = any(isinstance(path, str) and os.path.isdir(path) for path in recording.paths)
        wanted = bool(recording.selection.trace) or not in_store
    if not wanted or not (sessions := find_sessions(recording, CALL_MODES)):
        return None
    # Calls, seconds in itself, seconds in all, the longest, and whether an end of one was not seen.
    sums: dict[Session, defaultdict[float, list[float]]] = {
        session: defaultdict(lambda: [0, 0.0, 0.0, 0.0, 0]) for session in sessions
    }
    for session, _, calls in read_calls(recording, sessions, clip=True):
        low, high = map(session.seconds, recording.selection.span)
        by_method = sums[session]
        for method, flags, start, end, inner in calls:
            row, length = by_method[method], end - start
            row[1] += length - inner
            if length > row[3]:
                row[3] = length
            if not flags and low < start < high:
                row[0] += 1
                row[2] += length
            else:
                row[0] += low < start < high and not flags & wire.UNSTARTED
                row[2] += 0 if flags & wire.NESTED else length
                row[4] = row[4] or (length > 0 and flags & _BOUNDS)

    # Without the short calls that a long one made, its own time is unknown.
    has_self = all(session.state.mode != wire.LONG for session in sessions)
    merged: dict[Frame, dict[str, Any]] = {}
    for session, by_method in sums.items():
        for method, (count, own, total, longest, at_least) in by_method.items():
            if count or total:
                frame = session.frame(method)
                found = merged.setdefault(frame, _empty_row(frame))
                found["calls"] += int(count)
                found["self"] = found["self"] + round(max(0, own) * SECOND) if has_self else None
                found["total"] += round(total * SECOND)
                found["longest"] = max(found["longest"], round(longest * SECOND))
                found["at_least"] |= bool(at_least)
    order = "self" if has_self and sort != "total" else "total"
    rows = sorted(merged.values(), key=lambda row: (-row[order], row["name"]))
    shown = rows[: limit or None]
    if sort == "own":
        # Own code gets at least half of the room.
        mine, others = [row for row in rows if row["own"]], [row for row in rows if not row["own"]]
        others = others[: limit - min(len(mine), (limit + 1) // 2) if limit else None]
        shown = mine[: limit - len(others) if limit else None] + others
    return {
        "sessions": conclude(recording, sessions),
        "calls": sum(row["calls"] for row in rows),
        "rows": shown,
        "more": len(rows) - len(shown),
    }


def _empty_row(frame: Frame) -> dict[str, Any]:
    named = {"name": frame.name, "file": frame.file, "line": frame.line, "own": is_own(frame)}
    return named | {"calls": 0, "self": 0, "total": 0, "longest": 0, "at_least": False}
