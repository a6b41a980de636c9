"""Finding asyncio's tasks and their await chains (3.11+).

Up to 3.13 a WeakSet holds every task. From 3.14 each thread has a linked list of those written in C, and
the set has only those written in Python, such as nest_asyncio's.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stackreel.sampler.cpython.code import Site
from stackreel.sampler.cpython.live import LiveFrames, untagged
from stackreel.sampler.cpython.objects import word_at
from stackreel.sampler.linux.memory import Unreadable

MAX_TASKS = 100_000
BATCH = 32  # tasks read between two ticks
_MAX_CHAIN = 64
_SET_SLICE = 1024
_USUAL_COROUTINE = 320
_NAME_BYTES = 48
_DEFAULT_NAME = re.compile(r"Task-\d+")
# Objects that stand between a coroutine and what it awaits, with that in their first field.
_ADAPTERS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper", "anext_awaitable")


class _Fields(NamedTuple):
    """Of `TaskObj` in Modules/_asynciomodule.c, which no header has; counted from the object's header."""

    sizes: tuple[int, ...]  # a build with any other size is not read
    state: int
    waiter: int  # followed by the coroutine and the name
    node: int = 0


_FIELDS = {11: _Fields((160,), 72, 112), 13: _Fields((128,), 80, 96), 14: _Fields((152, 160), 88, 104, 136)}


class Task(NamedTuple):
    address: int
    coroutine: int
    name: int  # a str, or from 3.12 the int in "Task-7"
    waiter: int  # the future that will wake it, or 0


class Suspended(NamedTuple):
    task: Task
    chain: tuple[Site, ...]  # outermost first; empty if the task is running
    awaits: str
    name: int | bytes  # its number or the start of its name; tells it from an earlier task at its address

    @property
    def serial(self) -> int:
        """The 7 of "Task-7", or 0 for a task that was given a name."""
        return self.name if isinstance(self.name, int) else 0


class TaskReader:
    def __init__(self, live: LiveFrames, interpreter: int) -> None:
        self._live = live
        self._objects = objects = live.objects
        self._interpreter = interpreter
        fields = _FIELDS[max(minor for minor in _FIELDS if minor <= objects.layout.version[1])]
        header = objects.layout.object_header
        self._sizes = [header + size for size in fields.sizes]
        self._state, self._waiter, self._node = (header + offset for offset in fields[1:])
        self._module_count = 0
        self._registry = 0  # the set of weak references
        self._current = 0  # up to 3.13, the dict from each loop to its running task
        self._native: dict[int, bool] = {}
        self._generators = {objects.symbols[f"Py{kind}_Type"] for kind in ("Coro", "Gen", "AsyncGen")}

    def is_imported(self) -> bool:
        """Cheap while the process imports nothing."""
        objects = self._objects
        if not self._registry:
            modules = objects.memory.word(self._interpreter + objects.layout.interp_modules)
            if (count := objects.memory.word(modules + objects.layout.dict_used)) == self._module_count:
                return False
            if not (module := objects.module(self._interpreter, "asyncio.tasks")):
                self._module_count = count
                return False
            scope = objects.named_values(module)
            if registry := scope.get("_scheduled_tasks") or scope.get("_all_tasks"):
                self._current = scope.get("_current_tasks", 0)
                self._registry = objects.attribute(registry, "data")
        return bool(self._registry)

    def running(self, thread_state: int) -> list[Task]:
        """The task that the thread runs now. Up to 3.13, also those that other threads run."""
        objects = self._objects
        running: Sequence[int] = ()
        if objects.layout.thread_running_task >= 0:
            running = [objects.memory.word(thread_state + objects.layout.thread_running_task)]
        elif self.is_imported():
            running = objects.entries(self._current).values
        return self.read([address for address in running if address][:BATCH])

    def name(self, task: Task) -> str:
        if self._objects.type_address(task.name) == self._objects.symbols["PyLong_Type"]:
            return f"Task-{self._objects.integer(task.name)}"
        return self._objects.text(task.name)

    def given_name(self, task: Task) -> str:
        return "" if _DEFAULT_NAME.fullmatch(name := self.name(task)) else name

    def batches(self, thread_states: Sequence[int]) -> Iterator[list[Suspended]]:
        """Every task that is not done, a few at a time. The loop keeps running, so some may come twice."""
        self._native.clear()
        for addresses in self._addresses(thread_states):
            self._live.refresh()
            yield self.follow(self.read(addresses))

    def _addresses(self, thread_states: Sequence[int]) -> Iterator[list[int]]:
        layout, memory = self._objects.layout, self._objects.memory
        for state in thread_states if layout.thread_tasks >= 0 else ():
            yield from self._linked(state + layout.thread_tasks)
        head = memory.read(self._registry, layout.set_table + 8)
        if not word_at(head, layout.set_used):
            return
        size = min(word_at(head, layout.set_mask) + 1, 8 * MAX_TASKS)
        for first in range(0, size, _SET_SLICE):
            entries = self._objects.words(
                word_at(head, layout.set_table) + 16 * first, 2 * min(_SET_SLICE, size - first)
            )
            references = [(key + layout.weakref_object, 8) for key in entries[::2] if key]
            for start in range(0, len(references) or 1, BATCH):
                yield [word_at(data, 0) for data in memory.gather(references[start : start + BATCH]) if data]

    def _linked(self, head: int) -> Iterator[list[int]]:
        """A task that ends is unlinked, so the walk goes on from the last one that is still in the list."""
        trail, batch, seen = [head], [], set()
        for step in range(1, 2 * MAX_TASKS):
            try:
                following, previous = self._objects.words(trail[-1], 2)
            except Unreadable:
                following = previous = 0
            if len(trail) > 1 and (not following or previous != trail[-2]):
                trail.pop()
            elif following in (0, head):
                break
            else:
                trail.append(following)
                if following not in seen:
                    seen.add(following)
                    batch.append(following - self._node)
            if step % BATCH == 0:
                yield batch
                batch = []
        if batch:
            yield batch

    def read(self, addresses: Sequence[int]) -> list[Task]:
        """Those of the objects that are tasks and not done."""
        objects, tasks = self._objects, []
        type_at, waiter_at, state_at = objects.layout.object_type, self._waiter, self._state
        for address, data in zip(
            addresses, objects.memory.gather([(a, waiter_at + 24) for a in addresses]), strict=True
        ):
            try:
                if data and self._is_native(word_at(data, type_at)):
                    waiter, coroutine, name = memoryview(data)[waiter_at:].cast("Q")
                    if coroutine and not data[state_at]:
                        tasks.append(Task(address, coroutine, name, waiter))
                elif data and address > 4096 and objects.type(word_at(data, type_at)).is_class:
                    tasks += self._python_task(address)
            except Unreadable:
                continue
        return tasks

    def _is_native(self, kind: int) -> bool:
        if (native := self._native.get(kind)) is None:
            lineage = self._objects.lineage(self._objects.type(kind))
            native = any(base.name == "_asyncio.Task" and base.size in self._sizes for base in lineage)
            if len(self._native) < 256:
                self._native[kind] = native
        return native

    def _python_task(self, address: int) -> list[Task]:
        fields, none = self._objects.attributes(address), self._objects.symbols["_Py_NoneStruct"]
        # A pending future has its state from its class.
        if "_coro" not in fields or "_name" not in fields or "_state" in fields:
            return []
        waiter = fields.get("_fut_waiter", none)
        return [Task(address, fields["_coro"], fields["_name"], 0 if waiter == none else waiter)]

    def follow(self, tasks: list[Task]) -> list[Suspended]:
        """Goes down all the chains together, with one read for each level."""
        objects = self._objects
        layout, gather = objects.layout, objects.memory.gather
        chains: list[list[Site]] = [[] for _ in tasks]
        level = [(task.coroutine, chain) for task, chain in zip(tasks, chains, strict=True)]
        for _ in range(_MAX_CHAIN):
            if not level:
                break
            copies = gather([(address, _USUAL_COROUTINE) for address, _ in level])
            level = [
                (awaited, chain)
                for (address, chain), data in zip(level, copies, strict=True)
                if (awaited := self._step(address, data, chain))
            ]

        waiters = list({task.waiter for task in tasks if task.waiter})
        kinds = {0: ""}
        for waiter, kind in zip(waiters, gather([(w + layout.object_type, 8) for w in waiters]), strict=True):
            kinds[waiter] = "Future"
            with contextlib.suppress(Unreadable):
                kinds[waiter] = objects.type(word_at(kind or bytes(8), 0)).name.rpartition(".")[2]
        names = gather([(task.name, layout.str_ascii_data + _NAME_BYTES) for task in tasks])
        return [
            Suspended(task, tuple(chain), kinds[task.waiter], self._essence(name) if name else 0)
            for task, chain, name in zip(tasks, chains, names, strict=True)
        ]

    def _essence(self, name: bytes) -> int | bytes:
        layout = self._objects.layout
        if word_at(name, layout.object_type) == self._objects.symbols["PyLong_Type"]:
            return word_at(name, layout.int_digits) & 0xFFFFFFFF
        text = name[layout.str_ascii_data :][: word_at(name, layout.str_length)]
        return int(text[5:]) if text.startswith(b"Task-") and text[5:].isdigit() else text

    def _step(self, address: int, data: bytes | None, chain: list[Site]) -> int:
        """Adds a coroutine's place to its chain, and returns the next coroutine, if there is one."""
        objects = self._objects
        layout = objects.layout
        at = layout.gen_iframe
        try:
            data = data or objects.memory.read(address, at + layout.frame_localsplus)
            if (kind := word_at(data, layout.object_type)) not in self._generators:
                return word_at(data, layout.object_header) if objects.type(kind).name in _ADAPTERS else 0
            state = data[layout.gen_frame_state]
            if (state := state - 256 * (state > 127)) >= layout.gen_executing:
                return 0
            chain.append(self._live.site(data, at))
            if state == layout.gen_created:
                return 0
            if layout.frame_stacktop >= 0:
                top = (
                    at
                    + layout.frame_localsplus
                    + 8 * (word_at(data, at + layout.frame_stacktop) & 0xFFFFFFFF)
                )
            else:
                top = word_at(data, at + layout.frame_stackpointer) - address
            if top <= at + layout.frame_localsplus + 8 * chain[-1].code.local_count:
                return 0
            # From 3.15 an index, or nothing, lies above what is awaited.
            top -= 16 if layout.version >= (3, 15) else 8
            return untagged(
                word_at(data, top) if top + 8 <= len(data) else objects.memory.word(address + top)
            )
        except Unreadable:
            return 0
