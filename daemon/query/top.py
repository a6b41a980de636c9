"""The `top` query: time by function, line, package, thread, process or task."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from stackreel.daemon.query.exact_top import count_calls
from stackreel.daemon.query.places import is_own, package_of
from stackreel.daemon.query.profile import Row, read_rows
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.chunks import Memo
from stackreel.daemon.store.stacks import Stacks
from stackreel.sampler.records import CUT, Activity, Frame

Grouping = Literal["function", "line", "package", "thread", "process", "task"]
# `time` is in the selection's mode. The others are the same in every mode, and `cpu` includes `gc`.
COLUMNS = ("time", "cpu", "gc", "lock", "io", "sleep", "gil", "runnable")
_COLUMN_OF = {Activity(name): index for index, name in enumerate(COLUMNS) if index > 1}

# A row's columns travel as one integer with a field for each, so that adding two rows is one addition.
_BITS = 96
_FIELD = (1 << _BITS) - 1


class Key(NamedTuple):
    name: str
    file: str = ""
    line: int = 0
    pid: int = 0
    own: bool = False


def top(
    recording: Recording,
    by: Grouping = "function",
    charge_to_caller: bool = False,
    idle: bool = False,
    sort: Literal["own", "self", "total"] = "own",
    limit: Annotated[int, msgspec.Meta(ge=0)] = 20,
    calls: bool | None = None,
) -> dict[str, Any]:
    """A row's `self` is its own time, and its `total` includes what it called. A `limit` of 0 is none.

    `charged` is its own time and that of the libraries that it called, and adds up over all rows.
    """
    mode, of_code = recording.selection.mode, by in ("function", "line", "package")
    label: Callable[[Row], Any] = (lambda row: row.stack) if of_code else _LABELS[by]
    sums: defaultdict[Any, int] = defaultdict(int)
    idle_time = 0
    for row in read_rows(recording, detailed=by in ("thread", "task")):
        if row.state.activity is Activity.IDLE:
            idle_time += row.weight(mode)
            if not idle:
                continue
        column = _COLUMN_OF.get(row.state.activity)
        sums[label(row)] += (
            row.weight(mode) | row.cpu << _BITS | (row.wall << _BITS * column if column else 0)
        )
    everything = _unpack(sum(sums.values()))
    own, charged, total = _by_code(recording.stacks, sums, by) if of_code else (sums, sums, sums)
    if charge_to_caller:
        own = charged
    order = {"own": charged, "self": own, "total": total}[sort]
    keys = [key for key in total if total[key] & _FIELD]
    keys.sort(
        key=lambda key: (
            -(order.get(key, 0) & _FIELD),
            -(own.get(key, 0) & _FIELD),
            -(total[key] & _FIELD),
            key,
        )
    )
    if charge_to_caller:
        keys = [key for key in keys if key.own or own.get(key, 0) & _FIELD]
    shown = _own_first(keys, own, charged, limit) if sort == "own" and of_code else keys[: limit or None]
    return {
        "by": by,
        "sort": sort,
        "total": everything,
        "idle": idle_time,
        "idle_shown": idle,
        "exact": count_calls(recording, calls, sort, limit) if by == "function" else None,
        "more": len(keys) - len(shown),
        "rows": [
            key._asdict()
            | {"self": _unpack(own.get(key, 0)), "total": _unpack(total[key])}
            | {"charged": charged.get(key, 0) & _FIELD}
            for key in shown
        ],
    }


_LABELS: dict[str, Callable[[Row], Key]] = {
    "thread": lambda row: Key(row.thread.label, pid=row.thread.process.pid),
    "process": lambda row: Key(row.thread.process.service, pid=row.thread.process.pid),
    "task": lambda row: Key(row.state.task or "[no task]"),
}


def _unpack(packed: int) -> dict[str, int]:
    return {name: packed >> _BITS * index & _FIELD for index, name in enumerate(COLUMNS)}


def _own_first(keys: list[Key], own: dict[Key, int], charged: dict[Key, int], limit: int) -> list[Key]:
    """Own code, then libraries. A library competes for a row with its own time, and own code gets half."""
    libraries = sorted((key for key in keys if not key.own), key=lambda key: -(own.get(key, 0) & _FIELD))
    mine = [key for key in keys if key.own]
    if not limit:
        return mine + libraries
    weights = {
        key: (charged if key.own else own).get(key, 0) & _FIELD for key in mine[:limit] + libraries[:limit]
    }
    heaviest = [key for key in sorted(weights, key=lambda key: -weights[key])[:limit] if weights[key]]
    reserved = sum(bool(weights[key]) for key in mine[: (limit + 1) // 2])
    libraries = [key for key in heaviest if not key.own][: limit - reserved]
    return mine[: limit - len(libraries)] + libraries


def _key_of(frame: Frame, by: str) -> Key:
    if by == "package":
        return Key(package_of(frame), own=is_own(frame))
    return Key(frame.name, frame.file, frame.line if by == "line" else frame.first_line, own=is_own(frame))


def _by_code(stacks: Stacks, sums: dict[int, int], by: str) -> Iterable[dict[Key, int]]:
    """Self, charged and total time, in time linear in the number of stacks."""
    parents, leaves = stacks.parents, stacks.leaves
    numbers: Memo[Key, int] = Memo(lambda key: len(numbers))
    number_of = [numbers[_key_of(frame, by)] for frame in stacks.frame_table]
    keys = list(numbers)
    # [gc] and C functions are part of the line that set them off; [cut] stands for frames that are unknown.
    is_part = [not frame.file and frame != CUT for frame in stacks.frame_table]
    below = [0] * len(parents)
    children: defaultdict[int, list[int]] = defaultdict(list)
    for stack in range(len(parents) - 1, 0, -1):
        if weight := below[stack] + sums.get(stack, 0):
            below[stack] = weight
            below[parents[stack]] += weight
            children[parents[stack]].append(stack)

    own, charged, total, depths = ([0] * len(keys) for _ in range(4))
    pending = [(stack, -1) for stack in children[0]]  # a stack, and the deepest own code above it
    while pending:
        stack, caller = pending.pop()
        if stack < 0:
            depths[caller] -= 1
            continue
        number = number_of[leaves[stack]]
        if not depths[number]:  # a recursive call is already in its caller's total
            total[number] += below[stack]
        if keys[number].own:
            caller = number
        if weight := sums.get(stack, 0):
            own[number] += weight
            parent = parents[stack]
            fallback = number_of[leaves[parent]] if parent and is_part[leaves[stack]] else number
            charged[caller if caller >= 0 else fallback] += weight
        if stack in children:
            depths[number] += 1
            pending.append((-1, number))
            pending += [(child, caller) for child in children[stack]]
    return [
        {key: weight for key, weight in zip(keys, column, strict=True) if weight}
        for column in (own, charged, total)
    ]
