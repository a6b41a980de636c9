"""The `flame` query: a profile as a tree of functions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from stackreel.daemon.query.graph import lay_out, origin_of, sum_totals
from stackreel.daemon.query.profile import Row, read_rows
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.chunks import Memo
from stackreel.daemon.store.stacks import Stacks
from stackreel.sampler.records import Activity, Frame, State

_WAITS = {
    Activity.RUNNABLE: "waiting for a CPU",
    Activity.GIL: "waiting for the GIL",
    Activity.LOCK: "waiting for a lock",
    Activity.IO: "I/O",
    Activity.SLEEP: "sleep",
    Activity.STOPPED: "stopped",
    Activity.IDLE: "idle",
}


def wait_frame(state: State) -> Frame | None:
    """What to put below the stack of a thread that is not on a CPU."""
    if name := _WAITS.get(state.activity):
        return Frame(
            f"[{name}: {state.call}]" if state.activity is Activity.IO and state.call else f"[{name}]"
        )
    return None


class CallTree:
    """Stacks with the lines of each function merged, unless `lines` keeps them apart.

    `fold_libraries` keeps only the first of each row of library frames.
    """

    def __init__(self, stacks: Stacks, lines: bool = False, fold_libraries: bool = False) -> None:
        self.tree = Stacks()
        self.own: defaultdict[int, int] = defaultdict(int)
        self._stacks = stacks
        self._nodes: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by root, then by stack
        self._weights: defaultdict[int, int] = defaultdict(int)

        def function_of(number: int) -> int:
            name, file, line, _ = stacks.frame_table[number]
            return self.tree.frame_number(Frame(name, file, line if lines else 0))

        self._functions = Memo(function_of)
        self._folds = Memo[int, bool](
            lambda number: fold_libraries and origin_of(stacks.frame_table[number]) == "library"
        )

    def add(self, stack: int, weight: int, above: Iterable[Frame] = (), below: Frame | None = None) -> None:
        root = self.tree.add(above)
        nodes, stacks = self._nodes[root], self._stacks
        self._weights[stack] += weight
        unknown = []
        while stack and stack not in nodes:
            unknown.append(stack)
            stack = stacks.parents[stack]
        node = nodes.get(stack, root)
        for stack in reversed(unknown):
            if not self._is_folded(stack):
                node = self.tree.child(node, self._functions[stacks.leaves[stack]])
            nodes[stack] = node
        self.own[self.tree.add([below], node) if below else node] += weight

    def graph(self) -> dict[str, Any]:
        """Each node has the line of the heaviest stack that was merged into it."""
        weights = sum_totals(self._stacks, self._weights)
        merged = [
            (weights[stack], stack, node) for each in self._nodes.values() for stack, node in each.items()
        ]
        lines = {
            node: self._stacks.leaf(stack).line
            for _, stack, node in sorted(merged)
            if not self._is_folded(stack)
        }
        return lay_out(self.tree, sum_totals(self.tree, self.own), lines)[0]

    def _is_folded(self, stack: int) -> bool:
        leaves = self._stacks.leaves
        return self._folds[leaves[stack]] and self._folds[leaves[self._stacks.parents[stack]]]


def flame(
    recording: Recording,
    idle: bool = False,
    lines: bool = False,
    fold_libraries: bool = False,
    by: Literal["service", "process", "thread"] = "service",
) -> dict[str, Any]:
    """`by` chooses the top row. There is none for services when only one is selected."""
    mode = recording.selection.mode
    rows = [row for row in read_rows(recording, detailed=by == "thread") if row.weight(mode)]
    several = len({row.thread.process.service for row in rows}) > 1

    def above(row: Row) -> list[Frame]:
        process = row.thread.process
        names = [process.service] if several else []
        if by != "service":
            names.append(f"pid {process.pid}" if by == "process" else row.thread.label)
        return [Frame(f"[{name}]") for name in names]

    calls = CallTree(recording.stacks, lines, fold_libraries)
    hidden = 0
    for row in rows:
        if row.state.activity is Activity.IDLE and not idle:
            hidden += row.weight(mode)
        else:
            calls.add(row.stack, row.weight(mode), above(row), wait_frame(row.state))
    return {"graph": calls.graph(), "idle": hidden}
