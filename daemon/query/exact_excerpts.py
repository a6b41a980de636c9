"""Copies the selected part of exact traces, for `export --format reel`. Batches are kept whole."""

from typing import Any

from stackreel.daemon.agents.records import SessionState
from stackreel.daemon.query.excerpt import Copy


def copy_definitions(fields: list[Any], copy: Copy) -> list[Any] | None:
    """A session's number is the time at which it began."""
    return fields if copy.overlaps(fields[1], copy.entry.written - copy.chunk.offset) else None


def copy_session(fields: list[Any], copy: Copy) -> list[Any] | None:
    state = SessionState(*fields)
    until = max(state.start, min(state.until, copy.selection.span[1] - copy.chunk.offset))
    return copy_definitions([*state._replace(until=until)], copy)


def copy_batch(fields: list[Any], copy: Copy) -> list[Any] | None:
    if not copy.has_thread(fields[2]) or not copy_definitions(fields, copy):
        return None
    copy.thread(fields[2])
    return fields
