"""The `stalls` query: each time that one callback, or a wait for the GIL or a CPU, blocked an event loop."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.series import Mark
from stackreel.daemon.query.states import place_of
from stackreel.daemon.query.stretches import (
    LONG,
    Limit,
    Longest,
    Stretch,
    Threshold,
    blame,
    find_stretches,
    own_frames,
    report,
)
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.daemon.store.chunks import Chunk, Memo, Process
from stackreel.sampler.records import RUN_FIELDS, Activity, State, ThreadRuns

_RUN_ONCE = ("asyncio/base_events.py", "_run_once")
_RUNNER = ("asyncio/runners.py", "run")


def _tells_of_a_loop(state: State) -> bool:
    return bool(state.task) or state.call == "epoll_pwait"


class _Loops:
    """Which stacks lie inside an event loop.

    asyncio's loop has frames. uvloop has none, so its stacks are known by `asyncio.run`, by a running
    task, or by having been seen idle in epoll_pwait, which libuv uses and Python's selectors do not.
    """

    def __init__(self, recording: Recording) -> None:
        self.threads: set[tuple[Process, int]] = set()
        self._stacks = recording.stacks
        self._inside: Memo[int, bool] = Memo(self._is_inside)
        self._loop_frames: Memo[int, bool] = Memo(
            lambda number: place_of(self._stacks.frame_table[number]) in (_RUN_ONCE, _RUNNER)
        )
        self._uvloop_callers: set[int] = set()
        self._chunk: Chunk | None = None
        # By the numbers of that chunk's stacks and states.
        self._inside_chunk: dict[int, bool] = {}
        self._telling: dict[int, bool] = {}

    def _is_inside(self, stack: int) -> bool:
        path = self._stacks.path(stack)
        if not self._uvloop_callers.isdisjoint(path):
            return True
        for node in reversed(path):
            if self._loop_frames[self._stacks.leaves[node]]:
                if place_of(self._stacks.leaf(node)) == _RUN_ONCE:
                    return True
                # Below the runner, asyncio's own frames set a loop up or close it.
                below = path[path.index(node) + 1 :][:1]
                files = [place_of(self._stacks.leaf(each))[0] for each in below]
                return files not in (
                    ["asyncio/runners.py"],
                    ["asyncio/base_events.py"],
                    ["asyncio/events.py"],
                )
        return False

    def wanted(self, batch: Batch, stored: ThreadRuns) -> bool:
        if (batch.process, stored.tid) in self.threads:
            return True
        if (chunk := batch.chunk) is not self._chunk:
            self._chunk = chunk
            self._inside_chunk = Memo(lambda number: self._inside[chunk.stack[number]])
            self._telling = Memo(lambda number: _tells_of_a_loop(chunk.state[number]))
        found = any(map(self._inside_chunk.__getitem__, stored.runs[1::RUN_FIELDS])) or any(
            map(self._telling.__getitem__, stored.runs[2::RUN_FIELDS])
        )
        if found:
            self.threads.add((batch.process, stored.tid))
        return found

    def is_busy(self, run: Run) -> bool:
        if run.state.activity is Activity.IDLE:
            if run.state.call == "epoll_pwait" and run.stack and not self._inside[run.stack]:
                self._uvloop_callers.add(run.stack)
                self._inside.clear()
            return False
        return self._inside[run.stack] or bool(run.state.task)


def _find(recording: Recording, loops: _Loops, threshold: int) -> Iterator[tuple[Stretch, bool]]:
    """Each stall, and whether the samples vouch for it.

    Two ticks in a row can be a moment apart, so a brief callback that runs often has two samples now and
    then. Two are therefore not enough in a function whose callbacks have mostly had one.
    """
    places = own_frames(recording)
    mostly_brief: Counter[object] = Counter()
    runs = read_runs(recording, loops.wanted, threshold * 2 // 3)  # keeps single samples where two count
    for stretch in find_stretches(runs, loops.is_busy, lambda _, run: run.state.turned):
        last, sure = stretch.last, True
        if 3 * last.interval >= threshold and last.end - stretch.first.start < 2.5 * last.interval:
            key = last.thread.process.service, places[last.stack][:2]
            sure = mostly_brief[key] <= 1
            mostly_brief[key] += -1 if stretch.reaches(threshold) else 1
        if stretch.reaches(threshold):
            yield stretch, sure


def stalls(recording: Recording, threshold: Threshold = LONG, limit: Limit = 20) -> dict[str, Any]:
    loops, longest, unsure = _Loops(recording), Longest(recording, limit), Longest(recording, limit)
    for stretch, sure in _find(recording, loops, threshold):
        (longest if sure else unsure).add(report(recording, stretch))
    return {"threshold": threshold, "loops": len(loops.threads), "unsure": unsure.answer()} | longest.answer()


def marks(recording: Recording) -> Iterator[Mark]:
    for stall, sure in _find(recording, _Loops(recording), LONG):
        if sure:
            text = blame(recording, stall.weights)["function"]
            yield Mark(stall.first.thread.process, "stall", stall.start, stall.start + stall.length, text)
