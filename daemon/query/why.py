"""The `why` query: everything that the other queries find, ranked."""

from typing import Any

from stackreel.daemon.query import findings
from stackreel.daemon.query.findings import Finding
from stackreel.daemon.query.profile import read_rows
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.stretches import Limit, covers
from stackreel.sampler.records import Activity

_NOT_OWN = 0.2  # of the weight of a finding without own code
_NEAR = 10 * SECOND  # a finding this far from `at` has half its weight
_MOST_ROUTINE = 2


def why(recording: Recording, limit: Limit = 10) -> dict[str, Any]:
    """Findings of one kind at one line are one, with their `count`; the one shown ranks highest."""
    recording.expect_many_passes()
    rows = list(read_rows(recording))
    present = recording.coverage().processes.values()
    if not present:
        return {}
    span = max(each.last for each in present) - min(each.first for each in present)
    seen = {row.state.activity for row in rows}
    # A finding is left out if an earlier one explains it.
    found: list[Finding] = []
    hangs = list(findings.find_hangs(recording))
    for finding in (
        *(each for each in hangs if each.kind == "deadlock"),
        *findings.find_contention(recording),
        *(findings.find_gil_waits(recording, span) if Activity.GIL in seen else ()),
        *findings.find_stalls(recording),
        *(findings.find_collections(recording, span) if Activity.GC in seen else ()),
        *findings.find_slow_calls(recording, span),
        *(each for each in hangs if each.kind != "deadlock"),
        *findings.find_task_growth(recording),
        *findings.find_task_queues(recording),
        *findings.find_steady_costs(recording, rows, span),
    ):
        if not _is_explained(finding, found):
            found.append(finding)
    ranked = _rank(found, recording.selection.at)
    return {
        "cpu": sum(row.cpu for row in rows),
        "findings": [
            {key: value for key, value in vars(finding).items() if key not in ("weight", "tids", "delayed")}
            for finding in ranked[:limit]
        ],
        "more": max(0, len(ranked) - limit),
    }


def _function(finding: Finding) -> tuple[str, str] | None:
    return (finding.place and (finding.place["function"], finding.place["file"])) or None


def _is_explained(finding: Finding, earlier: list[Finding]) -> bool:
    if finding.start is None:
        function = _function(finding)
        return bool(function and 0 < finding.length <= 2 * sum(other.delayed[function] for other in earlier))
    covered = 0
    for other in earlier:
        if other.start is None or other.pid != finding.pid or other.query == finding.query:
            continue
        # That a loop was blocked is news even when the cause is known.
        if finding.kind == "stall" and other.kind != "deadlock":
            continue
        if finding.tids & other.tids or (not finding.tids and _function(other) == _function(finding)):
            end = min(other.start + other.length, finding.start + finding.length)
            covered += max(0, end - max(other.start, finding.start))
    return 2 * covered >= finding.length > 0


def _rank(found: list[Finding], at: int | None) -> list[Finding]:
    for finding in found:
        if finding.place and not finding.place["own"]:
            finding.weight *= _NOT_OWN
        if at is not None and finding.start is not None:
            finding.weight /= 1 + max(0, finding.start - at, at - finding.start - finding.length) / _NEAR
    groups: dict[tuple[Any, ...], Finding] = {}

    def leads(finding: Finding) -> bool:
        return covers(finding.start, finding.length, at) or finding.kind == "deadlock"

    for finding in sorted(found, key=lambda finding: (not leads(finding), -finding.weight)):
        key = (
            finding.kind,
            finding.query,
            finding.service,
            finding.lock,
            _function(finding),
            finding.start is None,
        )
        if groups.setdefault(key, finding) is not finding:
            groups[key].count += finding.start is not None
    ranked = sorted(groups.values(), key=lambda each: (not leads(each), -each.weight * each.count**0.25))
    routine = [finding for finding in ranked if finding.routine]
    return [finding for finding in ranked if not finding.routine] + routine[:_MOST_ROUTINE]
