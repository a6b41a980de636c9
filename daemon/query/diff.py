"""Compares two profiles. Each side is a query of its own, so the two can come from different files."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from stackreel.daemon.query.coverage import Coverage
from stackreel.daemon.query.flame import CallTree
from stackreel.daemon.query.graph import lay_out, origin_of, sum_totals
from stackreel.daemon.query.places import is_own
from stackreel.daemon.query.profile import read_rows
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.releases import match_files
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.chunks import Process
from stackreel.daemon.store.stacks import UNSAMPLED, Stacks
from stackreel.sampler.records import Activity, Frame

# How often two recordings of the same work may show any difference at all.
FALSE_ALARMS = 0.01


def diff_side(recording: Recording, idle: bool = False) -> dict[str, Any]:
    """The `diff_side` query: a graph, and what `compare` needs to weigh and match it."""
    stacks, calls = recording.stacks, CallTree(recording.stacks)
    weights: Counter[Process] = Counter()
    seen: defaultdict[Process, set[int]] = defaultdict(set)
    for row in read_rows(recording):
        weight = row.weight(recording.selection.mode)
        if weight and (idle or row.state.activity is not Activity.IDLE):
            calls.add(row.stack, weight)
            weights[row.thread.process] += weight
        stack, known = row.stack, seen[row.thread.process]
        while stack and stack not in known:
            known.add(stack)
            stack = stacks.parents[stack]
    own = [frame.file if is_own(frame) and frame.file[0] != "<" else "" for frame in stacks.frame_table]
    files = {frozenset(own[stacks.leaves[stack]] for stack in each) - {""} for each in seen.values()}

    coverage = recording.coverage()
    present = coverage.processes
    intervals = {process: each.sampled / max(1, each.ticks) for process, each in present.items()}
    weighed = sum(intervals.get(process, 0) * weight for process, weight in weights.items())
    return {
        "graph": calls.graph(),
        "files": sorted(sorted(each) for each in files if each),
        "span": max(1, _recorded_time(coverage)),
        "interval": max(1, weighed / weights.total() if weights else max(intervals.values(), default=1)),
    }


def _recorded_time(coverage: Coverage) -> int:
    """The time in which any selected process was sampled."""
    present = coverage.processes.values()
    union = reached = 0
    for first, last in sorted((each.first, each.last) for each in present):
        union += max(0, last - max(first, reached))
        reached = max(reached, last)
    alive = sum(each.last - each.first for each in present)
    return union * sum(each.sampled for each in present) // max(1, alive)


class _Side(NamedTuple):
    """Times are microseconds per second."""

    own: Mapping[int, int]
    totals: list[int]
    ticks: float


class _Judge(NamedTuple):
    before: _Side
    after: _Side
    comparisons: int

    def change(self, frame: Frame, before: int, after: int) -> int:
        """The difference, or 0 if chance explains it: a likelihood-ratio test on the counts of samples."""
        sides = self.before, self.after
        # [unsampled] is the kernel's count less all samples, so it has the noise of all of them.
        base = min(side.totals[0] for side in sides) if frame == UNSAMPLED else 0
        counts = [
            (base + time) * side.ticks / SECOND for time, side in zip((before, after), sides, strict=True)
        ]
        mean = sum(counts) / (self.before.ticks + self.after.ticks)
        ratio = 0.0
        for count, side in zip(counts, sides, strict=True):
            expected = mean * side.ticks
            # Samples come whole, so half of one is no evidence.
            if count := count - max(-0.5, min(0.5, count - expected)):
                ratio += count * math.log(count / expected)
        return after - before if ratio > math.log(self.comparisons / FALSE_ALARMS) else 0


def compare(before: Mapping[str, Any], after: Mapping[str, Any], graph: bool = True) -> dict[str, Any]:
    """Takes two answers of `diff_side`. Rates are in cores, or in wall and GIL mode seconds per second."""
    functions = [(name, file) for side in (after, before) for name, file, _ in side["graph"]["functions"]]
    matches = match_files(functions, [before["files"], after["files"]])
    tree = Stacks()
    lines: dict[int, int] = {}
    owns = [_merge(side, tree, matches, lines) for side in (before, after)]
    old, new = (
        _Side(own, sum_totals(tree, own), side["span"] / side["interval"])
        for own, side in zip(owns, (before, after), strict=True)
    )
    judge = _Judge(old, new, len(tree.frame_table))
    unit = "cores" if after["mode"] == "cpu" else "s/s"
    answer = {
        "mode": after["mode"],
        "unit": unit,
        "before": {"coverage": before["coverage"], "total": old.totals[0] / SECOND},
        "after": {"coverage": after["coverage"], "total": new.totals[0] / SECOND},
        "change": judge.change(tree.leaf(0), old.totals[0], new.totals[0]) / SECOND,
        "compared": len(tree.frame_table) - 1,
        "functions": _changed_functions(tree, judge, lines),
    }
    if graph:
        judge = judge._replace(comparisons=len(tree.parents))
        laid, order = lay_out(tree, list(map(int.__add__, old.totals, new.totals)), lines)
        earlier = [
            total // 2 if node is None else old.totals[node]
            for node, total in zip(order, laid["total"], strict=True)
        ]
        changes = [
            0 if node is None else judge.change(tree.leaf(node), old.totals[node], new.totals[node])
            for node in order
        ]
        answer["graph"] = laid | {"before": earlier, "change": changes, "unit": unit}
    return answer


def _merge(
    side: Mapping[str, Any], tree: Stacks, matches: Mapping[str, str], lines: dict[int, int]
) -> dict[int, int]:
    """Adds a side's graph to the common tree, and returns each node's own rate."""
    graph = side["graph"]
    numbers = [
        tree.frame_number(Frame(name, matches.get(file, file))) for name, file, _ in graph["functions"][1:]
    ]
    own: defaultdict[int, int] = defaultdict(int, {0: graph["total"][0]})
    path = [0]
    for depth, function, line, total in zip(
        *(graph[key][1:] for key in ("depth", "function", "line", "total")), strict=True
    ):
        node = tree.child(path[depth - 1], numbers[function - 1])
        path[depth:] = [node]
        own[node] += total
        own[path[-2]] -= total
        lines[node] = line
    return {node: round(time * SECOND / side["span"]) for node, time in own.items()}


def _changed_functions(tree: Stacks, judge: _Judge, lines: Mapping[int, int]) -> list[dict[str, Any]]:
    """Those whose own time changed, and those whose total did without any one callee to blame.

    Own code comes first, and its own time includes that of the libraries that it called.
    """
    nodes_of: defaultdict[int, list[int]] = defaultdict(list)
    callers: defaultdict[int, set[int]] = defaultdict(set)
    for node in range(1, len(tree.parents)):
        nodes_of[tree.leaves[node]].append(node)
        callers[tree.leaves[node]].add(tree.leaves[tree.parents[node]])
    outermost = _outermost(tree)
    sides = judge.before, judge.after
    charged = [_charge(tree, side.own) for side in sides]

    measured = {}
    explained: set[int] = set()
    for function, nodes in nodes_of.items():
        frame = tree.frame_table[function]
        own = [sum(side[node] for node in nodes) for side in charged]
        total = [sum(side.totals[node] for node in nodes if outermost[node]) for side in sides]
        own_change, total_change = judge.change(frame, *own), judge.change(frame, *total)
        if own_change or total_change:
            measured[function] = own, total, own_change, total_change
            explained |= callers[function] - {function}

    rows = []
    for function, (own, total, own_change, total_change) in measured.items():
        if not own_change and function in explained:
            continue
        before, after = own if own_change else total
        sign = 1 if after > before else -1
        node = max(
            nodes_of[function], key=lambda each: sign * (sides[1].totals[each] - sides[0].totals[each])
        )
        frame = tree.frame_table[function]
        own_callers = [
            caller
            for caller in tree.frames(node)
            if is_own(caller) and caller.name not in (frame.name, "<module>")
        ]
        rows.append(
            {
                "function": frame.name,
                "file": frame.file,
                "line": lines[node],
                "origin": origin_of(frame),
                "via": own_callers[-1].name if own_callers else "",
                "with_callees": not own_change,
                "before": before / SECOND,
                "after": after / SECOND,
                "change": (own_change or total_change) / SECOND,
            }
        )
    return sorted(rows, key=lambda row: (row["origin"] != "own", -abs(row["change"])))


def _charge(tree: Stacks, own: Mapping[int, int]) -> list[int]:
    """For each node its own time, and for own code also that of the libraries right below it."""
    mine = list(map(is_own, tree.frame_table))
    times = [own.get(node, 0) for node in range(len(tree.parents))]
    gathered = times.copy()
    for node in range(len(times) - 1, 0, -1):
        if mine[tree.leaves[node]]:
            times[node] = gathered[node]
        else:
            gathered[tree.parents[node]] += gathered[node]
    return times


def _outermost(tree: Stacks) -> list[bool]:
    """For each node, whether none of its callers is the same function, so that recursion counts once."""
    children = defaultdict(list)
    for node in range(1, len(tree.parents)):
        children[tree.parents[node]].append(node)
    outermost = [False] * len(tree.parents)
    active = [False] * len(tree.frame_table)
    pending = list(children[0])
    while pending:
        if (node := pending.pop()) < 0:
            active[tree.leaves[-node]] = False
            continue
        if not active[tree.leaves[node]]:
            outermost[node] = active[tree.leaves[node]] = True
            pending.append(-node)
        pending += children.get(node, ())
    return outermost
