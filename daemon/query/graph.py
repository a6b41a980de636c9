"""A call tree as plain data, the same for the flame graph and for a diff.

A graph has `functions`, each [name, file, origin], and parallel lists with one item for each node in
depth-first order: `depth`, `function`, `line` and `total`. Node 0 is the root.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from stackreel.daemon.query.places import is_own
from stackreel.daemon.store.stacks import Stacks
from stackreel.sampler.records import Frame

ROOT = Frame("all")
SMALL = Frame("[smaller calls]")  # stands for the lightest nodes of a tree that has too many
MAX_NODES = 200_000


def sum_totals(tree: Stacks, own: Mapping[int, int]) -> list[int]:
    """For each node, its own time and that of all below it."""
    totals = [0] * len(tree.parents)
    for node, time in own.items():
        totals[node] = time
    for node in range(len(totals) - 1, 0, -1):
        totals[tree.parents[node]] += totals[node]
    return totals


def lay_out(
    tree: Stacks, totals: Sequence[int], lines: Mapping[int, int]
) -> tuple[dict[str, Any], list[int | None]]:
    """The graph, heaviest child first, and for each of its nodes the tree's (None for SMALL)."""
    least = heapq.nlargest(MAX_NODES + 1, totals)[-1] if len(totals) > MAX_NODES else 0
    children: defaultdict[int | None, list[int]] = defaultdict(list)
    small: defaultdict[int, int] = defaultdict(int)
    for child in sorted(range(1, len(totals)), key=totals.__getitem__):
        if totals[child] > least:
            children[tree.parents[child]].append(child)
        else:
            small[tree.parents[child]] += totals[child]

    numbers: dict[Frame, int] = {}
    rows = []
    order: list[int | None] = []
    pending: list[tuple[int | None, int, int]] = [(0, 0, totals[0])]
    while pending:
        node, depth, total = pending.pop()
        frame = SMALL if node is None else tree.leaf(node) if node else ROOT
        rows.append((depth, numbers.setdefault(frame, len(numbers)), lines.get(node or 0, 0), total))
        order.append(node)
        if node is not None and small.get(node):
            pending.append((None, depth + 1, small[node]))
        pending += [(child, depth + 1, totals[child]) for child in children.get(node, ())]
    columns = zip(("depth", "function", "line", "total"), map(list, zip(*rows, strict=True)), strict=True)
    return {
        "functions": [[each.name, each.file, origin_of(each)] for each in numbers],
        **dict(columns),
    }, order


def origin_of(frame: Frame) -> str:
    return "own" if is_own(frame) else "library" if frame.file else "other"
