"""Copies the selected part of the records about locks and tasks, for `export --format reel`."""

from typing import Any

from stackreel.daemon.query.excerpt import Copy


def copy_contention(fields: list[Any], copy: Copy) -> list[Any] | None:
    *head, waits, holds = fields
    waits = [
        [copy.thread(tid), start, end, copy.stack(stack), *rest]
        for tid, start, end, stack, *rest in waits
        if copy.overlaps(start, end) and copy.has_thread(tid)
    ]
    holds = [
        [
            copy.thread(tid) if tid > 0 and not pid else tid,
            *(start, end, copy.stack(took), copy.stack(doing), copy.state(state) if doing else 0, pid),
        ]
        for tid, start, end, took, doing, state, pid in holds
        if any(start <= wait[2] and end >= wait[1] for wait in waits)
    ]
    return [*head, waits, holds] if waits else None


def copy_wait_sites(fields: list[Any], copy: Copy) -> list[Any] | None:
    if copy.selection.thread:
        return None  # a site does not say whose stack it is
    return [fields[0], [[copy.stack(stack), kind, name] for stack, kind, name in fields[1]]]


def copy_deadlock(fields: list[Any], copy: Copy) -> list[Any] | None:
    key, start, end, *lists = fields
    if not copy.overlaps(start, end) or not any(copy.has_thread(each[0]) for some in lists for each in some):
        return None
    cycle, behind = (
        [
            [copy.thread(tid), copy.stack(stack), kind, name, holder, copy.stack(took)]
            for tid, stack, kind, name, holder, took in some
        ]
        for some in lists
    )
    return [key, start, end, cycle, behind]


def copy_tasks(fields: list[Any], copy: Copy) -> list[Any] | None:
    key, time, count, groups = fields
    if copy.selection.thread or not copy.overlaps(time, time):
        return None
    return [key, time, count, [[copy.stack(stack), *rest] for stack, *rest in groups]]
