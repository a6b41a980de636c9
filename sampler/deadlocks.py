"""Cycles of threads that wait for one another without a timeout."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

from stackreel.sampler.contention import Waiting
from stackreel.sampler.cpython import locks
from stackreel.sampler.holders import Scene
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.records import Activity, Frame
from stackreel.sampler.slices import Record
from stackreel.sampler.states import STOPPED
from stackreel.sampler.tables import Tables
from stackreel.sampler.thread import Thread
from stackreel.sampler.wait_records import SITE_DEPTH, WaitKind
from stackreel.sampler.wait_sites import WaitSites

# A signal's handler runs inside a wait that then goes on, and that is still the same deadlock.
_FORGET_AFTER = 10_000_000_000
_MAX_BEHIND = 256


class Edge(NamedTuple):
    waiter: Thread
    schedstat: bytes
    frames: tuple[Frame, ...]
    kind: str
    name: str
    holder: Thread
    took: tuple[Frame, ...] = ()

    def stands(self) -> bool:
        thread = self.waiter
        if thread.schedstat == self.schedstat:
            return True
        still = waits_for_good(thread) or thread.wait is STOPPED
        return bool(still and thread.walker and tuple(thread.walker.frames) == self.frames)

    def encode(self, tables: Tables) -> Record:
        stack, took = tables.stack(self.frames), tables.stack(self.took)
        return (self.waiter.tid, stack, self.kind, self.name, self.holder.tid, took)


class _Deadlock(NamedTuple):
    start: int
    proved: int
    cycle: list[Edge]
    behind: list[Edge]


def waits_for_good(thread: Thread) -> bool:
    return bool(thread.wait and thread.wait.state.activity is Activity.LOCK and not thread.wait.state.timed)


class Deadlocks:
    def __init__(self, scene: Scene, sites: WaitSites) -> None:
        self._scene, self._sites = scene, sites
        self._found: dict[frozenset[int], _Deadlock] = {}
        self.news: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._found)

    def kind_of_wait(self, thread: Thread) -> str:
        known = thread.walker and waits_for_good(thread)
        return (
            self._sites.at(tuple(thread.walker.frames[-SITE_DEPTH:])).kind if known and thread.walker else ""
        )

    def search(self, waits: Mapping[Thread, Waiting]) -> Iterator[None]:
        """A cycle counts if each edge was proved while its two threads slept, and all of them still do."""
        edges: dict[Thread, Edge] = {}
        proved: dict[Thread, bytes] = {}
        for count, thread in enumerate(list(self._scene.roster.by_state.values()), 1):
            if waits_for_good(thread):
                proved[thread] = thread.schedstat
            if count % 256 == 0:
                yield
        runners = yield from self._future_runners(list(proved))
        for count, thread in enumerate(proved, 1):
            try:
                if edge := self._edge(thread, waits, runners):
                    edges[thread] = edge
            except Unreadable:
                continue
            if count % 8 == 0:
                yield
        for cycle in _cycles(edges):
            threads = [edge.waiter for edge in cycle]
            if all(each.schedstat == proved[each] and self._scene.is_asleep(each) for each in threads):
                now = time.monotonic_ns()
                start = max((waits[each].start for each in threads if each in waits), default=now)
                self._note(_Deadlock(start, now, cycle, _behind(edges, threads)))

    def _future_runners(self, threads: list[Thread]) -> Generator[None, None, dict[int, Thread]]:
        runners = {}
        if any(self.kind_of_wait(thread) == "Future" for thread in threads):
            for thread in threads:
                try:
                    runners[
                        locks.future_run(self._scene.roster.objects, self._scene.sampled_frames(thread))
                    ] = thread
                except Unreadable:
                    continue
                yield
        runners.pop(0, None)
        return runners

    def _edge(
        self, thread: Thread, waits: Mapping[Thread, Waiting], runners: dict[int, Thread]
    ) -> Edge | None:
        scene, objects = self._scene, self._scene.roster.objects
        if not thread.wait or not thread.walker:
            return None
        start = thread, thread.schedstat, tuple(thread.walker.frames)
        if (wait := waits.get(thread)) and (lock := wait.lock):
            holder = lock.holder
            if holder and holder.thread and holder.scene is scene and lock.stands() and not wait.end:
                return Edge(*start, lock.kind, lock.name, holder.thread, holder.took)
        elif (kind := self.kind_of_wait(thread)) in ("join", "Future"):
            target = locks.wanted(objects, scene.sampled_frames(thread), thread.wait.futex).target
            if kind == "join":
                other = scene.thread_of(locks.owner_of(objects, kind, target))
            else:
                other = runners.get(target) if target else self._one_of_several(thread, waits, runners)
            return Edge(*start, kind, "", other) if other else None
        return None

    def _one_of_several(
        self, thread: Thread, waits: Mapping[Thread, Waiting], runners: dict[int, Thread]
    ) -> Thread | None:
        """A pool's thread without which a wait for several futures cannot end."""
        futures, any_will_do = locks.futures_awaited(self._scene.live, self._scene.sampled_frames(thread))
        asleep = sorted((runners[each] for each in futures if each in runners), key=lambda each: each.place)
        blocked = [
            each
            for each in asleep
            if each in waits and (edge := self._edge(each, waits, {})) and edge.holder is thread
        ]
        if any_will_do and len(blocked) < len(futures) > 1:
            return None
        return next(iter(blocked + asleep), None)

    def _note(self, deadlock: _Deadlock) -> None:
        key = frozenset(edge.waiter.tid for edge in deadlock.cycle)
        if known := self._found.get(key):
            deadlock = deadlock._replace(start=known.start)
        else:
            self.news.append("; ".join(map(_describe, deadlock.cycle)))
        self._found[key] = deadlock

    def encode(self, process: int, tables: Tables, now: int, into: list[Record]) -> None:
        for key, (start, proved, cycle, behind) in list(self._found.items()):
            if all(edge.stands() for edge in cycle):
                self._found[key] = _Deadlock(start, now, cycle, behind)
                edges = ([edge.encode(tables) for edge in some] for some in (cycle, behind))
                into.append((WaitKind.DEADLOCK, process, start // 1000, now // 1000, *edges))
            elif now - proved > _FORGET_AFTER:
                del self._found[key]


def _cycles(edges: dict[Thread, Edge]) -> Iterator[list[Edge]]:
    """Each begins with its oldest thread."""
    visited: dict[Thread, Thread] = {}
    for origin in edges:
        path, thread = [], origin
        while thread in edges and thread not in visited:
            visited[thread] = origin
            path.append(thread)
            thread = edges[thread].holder
        if path and visited.get(thread) is origin:
            cycle = path[path.index(thread) :]
            first = min(range(len(cycle)), key=lambda index: cycle[index].place)
            yield [edges[each] for each in cycle[first:] + cycle[:first]]


def _behind(edges: dict[Thread, Edge], cycle: list[Thread]) -> list[Edge]:
    waiting_for = defaultdict(list)
    for thread in edges.keys() - cycle:
        waiting_for[edges[thread].holder].append(edges[thread])
    behind = [edge for thread in cycle for edge in waiting_for[thread]]
    for edge in behind:  # it grows meanwhile
        behind += waiting_for[edge.waiter]
    return sorted(behind, key=lambda edge: edge.waiter.place)[:_MAX_BEHIND]


def _describe(edge: Edge) -> str:
    wanted = {"join": "joins", "Future": "waits for a result from"}.get(edge.kind)
    wanted = wanted or f"wants {edge.name or 'a lock'}, held by"
    return f"{edge.waiter.name} {wanted} {edge.holder.name}"
