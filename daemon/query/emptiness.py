"""Says why a selection has no samples, and what to ask for instead."""

from datetime import datetime

from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.paths import list_chunks
from stackreel.daemon.store.sources import is_folder

_NAMED = 8


def explain_emptiness(recording: Recording) -> str:
    selection, coverage = recording.selection, recording.coverage()
    when = _span_text(selection.since, selection.until)
    if coverage.processes:
        return f"no thread is named {selection.thread!r}{when}; `stackreel top --by thread` lists them"
    if coverage.others:
        names = sorted(coverage.others)
        wanted = f"pid {', '.join(map(str, selection.pids[:_NAMED]))}" if selection.pids else ""
        if selection.service:
            wanted = f"service {selection.service!r}" + (wanted and f" with {wanted}")
        listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
        return f"no {wanted} was recorded{when}; choose from {listed}, or try another time with --since"
    reasons = sorted({reason for _, _, reason, _ in coverage.gaps})
    cause = f" ({'; '.join(reasons[:_NAMED])})" if reasons else ""
    if span := _recorded_span(recording):
        return f"nothing was recorded{when}{cause}; set --since and --until to a time{_span_text(*span)}"
    if recording.paths and not any(is_folder(path) for path in recording.paths):
        return f"the file holds no samples{cause}; record for longer, or a process that runs Python"
    return (
        f"nothing of yours has been recorded yet{cause}; `stackreel status` says which processes are covered"
    )


def _recorded_span(recording: Recording) -> tuple[int, int | None] | None:
    if folders := [str(path) for path in recording.paths if is_folder(path)]:
        chunks = [chunk for folder in folders for chunk in list_chunks(folder)]
        if not chunks:
            return None
        ends = [chunk.end for chunk in chunks if chunk.end]
        first, last = min(chunk.start for chunk in chunks), max(ends) if len(ends) == len(chunks) else None
        since, until = recording.selection.span
        return None if since <= first <= until and not ends else (first, last)
    everything = recording.within(service="", pids=(), thread="", since=None, until=None)
    present = everything.coverage().processes.values()
    return (min(each.first for each in present), max(each.last for each in present)) if present else None


def _span_text(since: int | None, until: int | None) -> str:
    if since is None:
        return "" if until is None else f" before {_moment(until)}"
    return f" since {_moment(since)}" if until is None else f" from {_moment(since)} to {_moment(until)}"


def _moment(time: int) -> str:
    moment = datetime.fromtimestamp(time // SECOND)
    return f"{moment:%H:%M:%S}" if moment.date() == datetime.now().date() else f"{moment:%Y-%m-%dT%H:%M:%S}"
