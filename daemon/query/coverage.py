"""How much of a selection was recorded, and what is missing. Every answer carries this."""

from dataclasses import dataclass, field
from typing import Any

from stackreel.daemon.query.selection import END_OF_TIME, SECOND, Selection
from stackreel.daemon.store.chunks import Process

DAMAGE = "part of the recording is damaged or cut off"
NOT_SAMPLED = "not sampled"
MAX_LISTED = 200
SHORTEST_GAP = SECOND // 2  # shorter ones without a recorded reason only lower the share


@dataclass(slots=True)
class Presence:
    """One process within the selection."""

    first: int = END_OF_TIME
    last: int = 0
    sampled: int = 0  # microseconds in slots that had their tick
    ticks: int = 0
    exited: bool = False


@dataclass
class Coverage:
    processes: dict[Process, Presence] = field(default_factory=dict)
    gaps: set[tuple[int, int, str, Process | None]] = field(default_factory=set)
    exits: set[Process] = field(default_factory=set)
    others: set[str] = field(default_factory=set)  # services that were there and not selected
    has_thread: bool = False  # some thread fits the selection's

    def add(self, process: Process, first: int, last: int, sampled: int, ticks: int) -> None:
        presence = self.processes.get(process) or self.processes.setdefault(process, Presence())
        if presence.last and first - presence.last >= SHORTEST_GAP:
            self.gaps.add((presence.last, first, NOT_SAMPLED, process))
        presence.first = min(presence.first, first)
        presence.last = max(presence.last, last)
        presence.sampled += sampled
        presence.ticks += ticks

    def report(self, selection: Selection) -> dict[str, Any]:
        """`share` is the part of the processes' time, from first to last sample, that has samples."""
        since, until = selection.span
        present = self.processes.values()
        first, last = min(each.first for each in present), max(each.last for each in present)
        gaps = [(max(start, since), min(end, until), reason) for start, end, reason, _ in self.gaps]
        # A pid that is enrolled again, as after a restart of the daemon, was there in between.
        expected = 0
        latest: dict[tuple[int, str], Process] = {}
        for process, presence in sorted(self.processes.items(), key=lambda item: item[1].first):
            expected += presence.last - presence.first
            before = latest.get((process.pid, process.service))
            end = self.processes[before].last if before else presence.first
            if end < presence.first and (before not in self.exits or self._in_gap(end)):
                expected += presence.first - end
                if presence.first - end >= SHORTEST_GAP:
                    gaps.append((end, presence.first, NOT_SAMPLED))
            latest[process.pid, process.service] = process
        sampled = sum(each.sampled for each in present)
        merged = _merge(gaps)
        with_reason = [gap for gap in merged if gap["reason"] != NOT_SAMPLED]
        merged = [gap for gap in merged if gap["reason"] != NOT_SAMPLED or not _is_within(gap, with_reason)]
        return {
            "since": selection.since,
            "until": selection.until,
            "first": first,
            "last": last,
            "services": sorted({process.service for process in self.processes})[:MAX_LISTED],
            "processes": len({process.pid for process in self.processes}),
            "exited": len(self.exits.intersection(latest.values())),
            "share": min(1.0, sampled / max(1, expected)),
            "interval": sampled // max(1, sum(each.ticks for each in present)),
            "damaged": any(gap["reason"] == DAMAGE for gap in merged),
            "gap_count": len(merged),
            "gaps": sorted(merged, key=lambda gap: gap["start"] - gap["end"])[:MAX_LISTED],
        }

    def _in_gap(self, time: int) -> bool:
        return any(start - 2 * SECOND <= time <= end for start, end, _, process in self.gaps if not process)


def _is_within(gap: dict[str, Any], others: list[dict[str, Any]]) -> bool:
    """A process's samples end a moment before the gap that the daemon records, and resume a moment after."""
    slack = 3 * SECOND
    return any(
        other["start"] - slack <= gap["start"] and gap["end"] <= other["end"] + slack for other in others
    )


def _merge(gaps: list[tuple[int, int, str]]) -> list[dict[str, Any]]:
    merged: list[dict[str, Any]] = []
    latest: dict[str, dict[str, Any]] = {}
    for start, end, reason in sorted(gaps):
        if (gap := latest.get(reason)) and start <= gap["end"]:
            gap["end"] = max(gap["end"], end)
        else:
            latest[reason] = {"start": start, "end": end, "reason": reason}
            merged.append(latest[reason])
    return merged
