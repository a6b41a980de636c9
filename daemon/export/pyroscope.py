"""The `pyroscope` query: CPU and wall profiles of each service, cut to what Pyroscope takes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from stackreel.daemon.export.pprof import Profile
from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.profile import rows_of
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND, Selection
from stackreel.daemon.query.totals import Totals
from stackreel.daemon.store.stacks import Stacks

MAX_SAMPLES = 16_000
# Pyroscope allows a profile 4 MiB, but its rate limiter never lets through more than its burst of 2 MiB.
MAX_SIZE = 2_000_000
_FULL = MAX_SIZE // 2
_ENOUGH = 2 << 20  # compressed bytes; they wait in the daemon's memory for as long as an outage lasts

Weights = Counter[tuple[int, str]]  # by stack and state


def pyroscope(
    recording: Recording,
    window: Annotated[int, msgspec.Meta(ge=SECOND)] = 15 * SECOND,
    services: tuple[str, ...] = ("*",),
) -> dict[str, Any]:
    """`profiles` has [start, service, mode, piece, pprof] in that order, for the time up to `until`.

    Windows begin at multiples of their length. A piece that is too large has None for its pprof.
    """
    since, until = recording.selection.span
    windows: defaultdict[int, Totals] = defaultdict(lambda: Totals(detailed=False))
    intervals: dict[str, int] = {}
    for chunk, batches in recording.scan(summaries=False):
        parts: defaultdict[int, list[Batch]] = defaultdict(list)
        for batch in batches:
            if any(Selection(pattern).has_process(0, batch.process.service) for pattern in services):
                intervals[batch.process.service] = batch.samples.interval
                for start in range(batch.start // window * window, batch.end, window):
                    parts[start] += filter(None, [batch.clip(start, start + window)])
        for start, clipped in parts.items():
            windows[start].add_chunk(recording, chunk, clipped)

    profiles: list[tuple[int, str, str, int, bytes | None]] = []
    size = 0
    for start, totals in sorted(windows.items()):
        if size >= _ENOUGH:
            return {"profiles": profiles, "until": start}
        span = max(start, since), min(start + window, until)
        for (service, mode), weights in sorted(_weigh(recording, totals).items()):
            for piece, data in enumerate(_pieces(recording.stacks, mode, weights, span, intervals[service])):
                profiles.append((span[0], service, mode, piece, data))
                size += len(data or b"")
    return {"profiles": profiles, "until": until}


def _weigh(recording: Recording, totals: Totals) -> dict[tuple[str, str], Weights]:
    weights: defaultdict[tuple[str, str], Weights] = defaultdict(Counter)
    for process, sums in totals.processes.items():
        for row in rows_of(recording, process, sums):
            if row.cpu:
                weights[process.service, "cpu"][row.stack, ""] += row.cpu
            if row.wall:
                weights[process.service, "wall"][row.stack, row.state.activity.value] += row.wall
    return weights


def _pieces(
    stacks: Stacks, mode: str, weights: Weights, span: tuple[int, int], interval: int
) -> Iterator[bytes | None]:
    pending = list(weights.items())
    start, end = span
    while pending:
        profile = Profile(stacks, [mode], start, end, interval)
        while pending and profile.samples < MAX_SAMPLES and profile.size < _FULL:
            (stack, state), weight = pending.pop()
            profile.add(stack, [weight], (("state", state),))
        yield profile.compress() if profile.size <= MAX_SIZE else None
        start += 1000  # Pyroscope takes profiles of one series and one millisecond for copies of each other
