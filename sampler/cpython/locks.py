"""What a blocked thread waits for, and which locks a thread holds (3.11+).

The futex identifies the lock. Up to 3.13.0, and for RLock through 3.13, it is a semaphore to which the
lock's first field points. Later a waiter parks on a semaphore on its own C stack, just after the address
of the lock's first field (`struct wait_entry` in Python/parking_lot.c).

A thread inside `with lock:` keeps the lock's `__exit__` on its value stack, which is the only trace that
a plain Lock's holder leaves. guards.py has the other proof.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from stackreel.sampler.cpython.live import MAX_SLOTS, LiveFrame, LiveFrames, WithBlock, unwrap_cell
from stackreel.sampler.cpython.objects import Objects, word_at
from stackreel.sampler.cpython.releases import ANYTHING, WRAPPER_FILES, released_in
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.records import Frame

SHARED_LOCK = "multiprocessing.Lock"
_PRIMITIVES = {
    "_thread.lock": "Lock",
    "_thread.RLock": "RLock",
    "_multiprocessing.SemLock": SHARED_LOCK,
    "_queue.SimpleQueue": "Queue",
}
# Fields after the object's header, from Modules/_threadmodule.c and Modules/_multiprocessing/semaphore.c.
_RLOCK_OWNER, _SEMLOCK_MAXIMUM = 8, 20

_WRAPPERS = {
    **{name: name for name in ("Condition", "Event", "Semaphore", "Barrier", "Queue", "Future")},
    **dict.fromkeys(("SimpleQueue", "_PySimpleQueue", "JoinableQueue"), "Queue"),
    **dict.fromkeys(("wait", "as_completed", "_result_or_cancel", "ApplyResult", "IMapIterator"), "Future"),
    "SemLock": "Semaphore",
    "_RLock": "RLock",
}
_JOINS = ("Thread.join", "Thread._wait_for_tstate_lock")
# Managers written in Python, by their `__exit__`, and the attribute that has the real lock.
_MANAGERS = {
    "Condition.__exit__": "_lock",
    "SemLock.__exit__": "_semlock",
    "_RLock.__exit__": "_block",
    "_ModuleLockManager.__exit__": "_lock",
}
_GENERATOR_MANAGER = "_GeneratorContextManager.__exit__"
_MAX_NESTING = 8


class Wanted(NamedTuple):
    kind: str
    target: int = 0  # the object: a lock that can be held, a Thread or a Future
    subject: int = 0  # the object as the program knows it, such as the Queue around that lock
    caller: int = 0  # how many frames belong to the subject's own methods


class Held(NamedTuple):
    lock: int
    took: tuple[Frame, ...]  # root first, down to the `with` statement


def wanted(objects: Objects, frames: Sequence[LiveFrame], futex: int) -> Wanted:
    """`frames` are those of a thread that sleeps on `futex`. The kind is "native" if no Python lock does."""
    if not frames:
        return Wanted("native")
    leaf = frames[0]
    if leaf.site.code.file.endswith("/threading.py"):
        if leaf.site.code.name in _JOINS:
            return Wanted("join", _self(objects, leaf))
        if leaf.site.code.name == "_shutdown":
            return Wanted("exit")
    kind, lock = _primitive(objects, leaf, futex)
    if leaf.site.code.name == "_ModuleLock.acquire":
        module_lock = _self(objects, leaf)
        if lock == objects.attribute(module_lock, "wakeup"):
            return Wanted("import", module_lock, module_lock)

    purpose, subject, caller = "", lock, 0
    for frame in frames:
        head, _, method = frame.site.code.name.partition(".")
        if head not in _WRAPPERS or not frame.site.code.file.endswith(WRAPPER_FILES):
            break
        purpose, caller = _WRAPPERS[head], caller + 1
        subject = _self(objects, frame) if method else subject if head == "_result_or_cancel" else 0

    # A Condition's waiter sleeps on a lock of its own, and only afterwards contends for the real one.
    if leaf.site.code.name == "Condition.wait" and caller and (not lock or lock in leaf.locals):
        return Wanted(purpose, subject if purpose == "Future" else 0, subject, caller)
    if kind == SHARED_LOCK:
        counts = objects.memory.integer(lock + objects.layout.object_header + _SEMLOCK_MAXIMUM) > 1
        # The readers of an empty multiprocessing queue take turns at its lock.
        if counts or (purpose == "Queue" and frames[caller - 1].site.code.name.endswith(".get")):
            return Wanted(purpose or "Semaphore", 0, subject, caller)
    return Wanted(kind, lock if kind != "Queue" else 0, subject, caller)


def _self(objects: Objects, frame: LiveFrame) -> int:
    return unwrap_cell(objects, frame.slot(0))


def _primitive(objects: Objects, leaf: LiveFrame, futex: int) -> tuple[str, int]:
    layout = objects.layout
    if layout.version >= (3, 13):
        with contextlib.suppress(Unreadable):
            lock = objects.memory.word(futex - 8) - layout.object_header
            if not lock & 7 and (kind := kind_of(objects, lock)):
                return kind, lock
    # The slots above the top of the value stack are stale, which the match with the futex makes harmless.
    first = leaf.site.code.local_count
    last = min(first + MAX_SLOTS, (leaf.site.size - layout.frame_localsplus) // 8)
    values = [value for value in dict.fromkeys(map(leaf.slot, range(first, last))) if value]
    heads = objects.memory.gather([(value, layout.cfunction_self + 8) for value in values])
    for value, head in zip(values, heads, strict=True):
        with contextlib.suppress(Unreadable):
            if head and _is_builtin(objects, word_at(head, layout.object_type)):
                value = word_at(head, layout.cfunction_self)
                head = objects.memory.read(value, layout.object_header + 8)
            if head and word_at(head, layout.object_header) == futex and (kind := kind_of(objects, value)):
                return kind, value
    return "native", 0


def _is_builtin(objects: Objects, kind: int) -> bool:
    builtin = objects.symbols["PyCFunction_Type"]
    return kind == builtin or objects.type(kind).base == builtin


def kind_of(objects: Objects, address: int) -> str:
    return next(
        (_PRIMITIVES[t.name] for t in objects.lineage(objects.type_of(address)) if t.name in _PRIMITIVES), ""
    )


def owner_of(objects: Objects, kind: str, target: int) -> int:
    """The pthread id that the object itself names, or 0."""
    if kind == "RLock":
        return objects.memory.word(target + objects.layout.object_header + _RLOCK_OWNER)
    if kind in ("import", "join"):
        owner = objects.attribute(target, "owner" if kind == "import" else "_ident")
        return objects.integer(owner) if owner and owner != objects.symbols["_Py_NoneStruct"] else 0
    return 0


def future_run(objects: Objects, frames: Sequence[LiveFrame]) -> int:
    """The Future that a pool's thread will complete, or 0."""
    for frame in frames:
        if frame.site.code.name == "_WorkItem.run":
            return objects.attribute(_self(objects, frame), "future")
    return 0


def futures_awaited(live: LiveFrames, frames: Sequence[LiveFrame]) -> tuple[list[int], bool]:
    """Those that a thread in `wait` or `as_completed` has yet to get, and whether any one would wake it."""
    objects = live.objects
    for frame in frames:
        if (code := frame.site.code).file.endswith("/concurrent/futures/_base.py"):
            named = dict(zip(live.local_names(code), frame.locals, strict=False))
            if pending := named.get("pending") or named.get("not_done"):
                until = named.get("return_when")
                return objects.members(pending), not until or objects.text(until) != "ALL_COMPLETED"
    return [], True


def semaphore_of(objects: Objects, lock: int) -> int:
    """Where the process has mapped the semaphore of a multiprocessing lock; 0 for other locks."""
    shared = kind_of(objects, lock) == SHARED_LOCK
    return objects.memory.word(lock + objects.layout.object_header) if shared else 0


def held_locks(live: LiveFrames, frames: Sequence[LiveFrame]) -> list[Held]:
    """The locks that a thread took with `with` or a guard, less any that it may have let go of since."""
    objects = live.objects
    found: list[Held] = []
    doubted: set[int] = set()
    callers: list[Frame] = []
    for frame in reversed(frames):
        if found or live.with_blocks(frame.site):
            found += _held_in(live, frame, callers, found, doubted, _MAX_NESTING)
        callers.append(frame.site.frame)
        if found and frame.site.code.name in ("Condition.wait", "_RLock._release_save"):
            doubted.add(inner_lock(objects, _self(objects, frame)))
    return [held for held in found if held.lock not in doubted]


def _held_in(
    live: LiveFrames,
    frame: LiveFrame,
    callers: Sequence[Frame],
    outer: list[Held],
    doubted: set[int],
    nesting: int,
) -> list[Held]:
    objects = live.objects
    own: list[Held] = []
    nested: list[Held] = []
    guarded: set[tuple[str, int]] = set()
    for block in reversed(live.with_blocks(frame.site)):
        took = (*callers, block.statement)
        if block.guard:
            method, manager = "", live.guarded(frame, block.guard)
            guarded.add((block.guard.path[-1], manager))
        else:
            method, manager = _manager(live, frame, block)
        if method == _GENERATOR_MANAGER and nesting:
            if inner := live.suspended(objects.attribute(manager, "gen")):
                nested += _held_in(live, inner, took, outer + own + nested, doubted, nesting - 1)
        elif method in _MANAGERS or not method:
            if lock := inner_lock(objects, manager):
                own.append(Held(lock, took))
        elif outer or own or nested:
            # A manager of the program's own may be one that lets go of a lock for the length of its block.
            doubted.update(_inner_locks(objects, objects.attributes(manager).values()))
    if held := outer + own + nested:
        by_helpers = any(each.took[-1].file == frame.site.code.file for each in held)
        released = released_in(live, frame, by_helpers, guarded)
        doubted.update(
            [each.lock for each in held] if ANYTHING in released else _inner_locks(objects, released)
        )
    return own + nested


def _inner_locks(objects: Objects, values: Iterable[int]) -> Iterator[int]:
    for value in values:
        with contextlib.suppress(Unreadable):
            yield inner_lock(objects, value)


def inner_lock(objects: Objects, value: int) -> int:
    """The lock that `value` is or wraps, or 0."""
    for _ in range(3):
        names = [kind.name for kind in objects.lineage(objects.type_of(value))] if value else []
        if not _PRIMITIVES.keys().isdisjoint(names) or "_ModuleLock" in names:
            return value
        attribute = next(filter(None, (_MANAGERS.get(f"{name}.__exit__") for name in names)), None)
        if not attribute:
            break
        value = objects.attribute(value, attribute)
    return 0


def _manager(live: LiveFrames, frame: LiveFrame, block: WithBlock) -> tuple[str, int]:
    """The qualified name of the block's `__exit__`, or "" if it is written in C, and the manager."""
    objects = live.objects
    layout, symbols = objects.layout, objects.symbols
    method, manager = frame.slot(block.slot), 0
    if layout.version >= (3, 14):
        method, manager = frame.slot(block.slot - 1), method
    head = objects.memory.read(method, layout.method_self + 8)
    kind = word_at(head, layout.object_type)
    if kind == symbols["PyMethod_Type"]:
        method, manager = word_at(head, layout.method_function), word_at(head, layout.method_self)
        kind = objects.type_address(method)
    elif _is_builtin(objects, kind):
        manager = word_at(head, layout.cfunction_self)
    return live.function_name(method) if kind == symbols["PyFunction_Type"] else "", manager
