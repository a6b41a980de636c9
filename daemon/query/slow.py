"""The `slow` query: single long calls, estimated from samples.

A call lasts while its frame shows no sign of being another call (`Run.kept`). Short calls in a row can
show none either, so a call is `single` only with evidence:

- most of it was one wait, during which the thread was proved not to have run; or
- its samples went through its lines in order, which samples of many short calls would hardly ever do.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stackreel.daemon.query.exact_slow import ExactSlow
from stackreel.daemon.query.locks import read_wait_sites
from stackreel.daemon.query.places import is_own
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.states import WAITS, place_of
from stackreel.daemon.query.stretches import LONG, Limit, Longest, Stretch, Threshold, hole_before, report
from stackreel.daemon.query.timeline import Run, read_runs
from stackreel.daemon.store.chunks import Memo
from stackreel.sampler.records import CONTINUED, CUT, Activity

_HISTORY = 2000  # runs for each thread; a longer call is judged by its last ones
_MAX_HELD_BACK = 16
_BY_CHANCE = math.log(1000)


@dataclass(slots=True)
class _Entered:
    """Frames from `depth` on that were all first seen in one run."""

    depth: int
    first: Run
    before: int | None
    number: int  # of that run in the thread
    explained: int = 0  # time in slow calls of own code that it made
    # Slow calls of libraries, and waits. They are reported if the own code that made them is not.
    held_back: list[dict[str, Any]] = field(default_factory=list)


class _Calls:
    """One thread's open calls. A run costs constant time unless it ends a long call."""

    def __init__(self, finder: "_Finder") -> None:
        self.finder = finder
        self.history: deque[Run] = deque(maxlen=_HISTORY)
        self.count = 0
        self.open: list[_Entered] = []
        self.last: Run | None = None
        self.wait: Stretch | None = None

    def add(self, run: Run) -> None:
        last, depths = self.last, self.finder.depths
        depth = depths[run.stack]
        hole = hole_before(run, last and last.end)
        if last is None or not run.follows:
            kept = 0
        elif run.kept == CONTINUED:
            kept = depth if run.stack == last.stack else 0
        elif run.kept == depth - 1 and self.finder.stacks.leaf(run.stack) == CUT:
            return  # nothing is known about the frames that are missing
        else:
            kept = min(run.kept, depth, depths[last.stack])
        if last:
            self.leave(kept, hole)
        self.last = run
        if run.state.activity is Activity.IDLE:
            # What is still open waits for work, so it is a server's loop and no slow call.
            for entered in self.open:
                self.finder.emit(entered.held_back)
            self.open.clear()
            self.history.clear()
            return
        self.history.append(run)
        self.count += 1
        if kept < depth:
            self.open.append(_Entered(kept, run, hole, self.count))
        if run.state.activity in WAITS and run.end - run.start + run.interval >= self.finder.threshold:
            self.wait = Stretch(run, run, hole)

    def leave(self, kept: int, hole: int | None) -> None:
        """Ends the frames from `kept` on."""
        assert self.last
        if wait := self.wait:
            self.wait, wait.after = None, hole
            if self.finder.is_long(wait):
                wait.add(wait.first)
                self._hold_back([self.finder.describe(wait, None, wait.length, True)])
        stop = self.finder.depths[self.last.stack]
        while self.open and kept < stop:
            entered = ended = self.open[-1]
            if entered.depth >= kept:
                self.open.pop()
            elif self.last.end - entered.first.start + self.last.interval < self.finder.threshold:
                return
            else:
                ended = _Entered(
                    kept, entered.first, entered.before, entered.number, entered.explained, entered.held_back
                )
                entered.explained, entered.held_back = 0, []
            if self.last.end - ended.first.start + self.last.interval + (hole or 0) >= self.finder.threshold:
                self._end(ended, stop, hole)
            stop = ended.depth

    def _end(self, ended: _Entered, stop: int, hole: int | None) -> None:
        assert self.last
        call = Stretch(ended.first, self.last, ended.before, hole)
        frames = self.finder.stacks.frames(self.last.stack)
        own = [depth for depth in range(ended.depth, stop) if is_own(frames[depth])]
        depth = own[-1] if own else ended.depth
        found = None
        if self.finder.is_long(call) and 2 * ended.explained < call.length:
            runs = list(itertools.islice(reversed(self.history), self.count - ended.number + 1))[::-1]
            waits = [run for run in runs if run.state.activity in WAITS]
            proved = max((run.end - run.start for run in waits), default=0)
            waited = 3 * proved >= 2 * call.length and not self.finder.may_be_a_loop(waits)
            single = waited or self.finder.in_order(runs, depth)
            # A call with neither end in sight is a main loop, as far as anyone can tell.
            has_an_end = call.before is not None or hole is not None or (own and self.last.last_of_thread)
            if has_an_end and frames[depth].name != "<module>" and (single or not ended.held_back):
                for run in runs:
                    call.add(run)
                call.last = self.last
                found = self.finder.describe(call, frames[depth].name, proved, single)
        if found and own:
            self.finder.emit([found])
            ended.explained = call.length
        elif own:
            self.finder.emit(ended.held_back)
            ended.explained += sum(each["length"] for each in ended.held_back)
        else:
            self._hold_back([found] if found else ended.held_back)
        if self.open:
            self.open[-1].explained += ended.explained

    def _hold_back(self, found: list[dict[str, Any]]) -> None:
        if not self.open:
            self.finder.emit(found)
            return
        caller = self.open[-1]
        caller.held_back += found
        if len(caller.held_back) > _MAX_HELD_BACK:
            self.finder.emit(caller.held_back)
            caller.explained += sum(each["length"] for each in caller.held_back)
            caller.held_back = []

    def finish(self) -> None:
        if self.last:
            self.leave(0, None)


class _Finder:
    def __init__(self, recording: Recording, threshold: int, found: Callable[[dict[str, Any]], None]) -> None:
        self.recording = recording
        self.stacks = recording.stacks
        self.threshold = threshold
        self.depths: Memo[int, int] = Memo(lambda stack: len(self.stacks.path(stack)))
        self._found = found

    def search(self) -> None:
        threads: dict[Any, _Calls] = {}
        for run in read_runs(self.recording, shortest=self.threshold):
            calls = threads.get(key := run.thread[:2]) or threads.setdefault(key, _Calls(self))
            if run.state.activity is not Activity.SKIPPED:
                calls.add(run)
            if run.final:
                threads.pop(key).finish()

    def met_gevent(self) -> bool:
        leaves = {self.stacks.leaf(stack) for stack in self.depths if stack}
        return any(place_of(frame)[0].startswith("gevent/") for frame in leaves)

    def emit(self, calls: list[dict[str, Any]]) -> None:
        for call in calls:
            self._found(call)

    def is_long(self, call: Stretch) -> bool:
        """Ticks are jittered, so two in a row can fall into the briefest of a program's many calls."""
        seen = call.last.end - call.first.start
        return seen > 2.5 * min(call.first.interval, call.last.interval) and call.reaches(self.threshold)

    def describe(self, call: Stretch, name: str | None, proved: int, single: bool) -> dict[str, Any]:
        found = report(self.recording, call)
        if name is None:
            name = found["stack"][-1][0] if found["stack"] else found["function"]
        return found | {"called": name, "single": single, "longest_wait": min(proved, call.length)}

    def may_be_a_loop(self, waits: list[Run]) -> bool:
        """Whether the longest wait was one of several at its stack, and too brief to count alone."""
        longest = max(waits, key=lambda run: run.end - run.start)
        repeated = sum(run.stack == longest.stack for run in waits) > 1
        return repeated and not self.is_long(Stretch(longest, longest, 0))

    def in_order(self, runs: list[Run], depth: int) -> bool:
        """Whether the lines of the frame at `depth` only went forward, and that is unlikely by chance."""
        counts: dict[int, int] = {}
        latest = 0
        for run in runs:
            path = self.stacks.path(run.stack)
            line = self.stacks.leaf(path[depth]).line if depth < len(path) else latest
            if line < latest:
                return False
            counts[latest := line] = counts.get(line, 0) + run.ticks
        orders = math.lgamma(sum(counts.values()) + 1) - sum(
            math.lgamma(count + 1) for count in counts.values()
        )
        return orders >= _BY_CHANCE


def slow(recording: Recording, threshold: Threshold = LONG, limit: Limit = 20) -> dict[str, Any]:
    """`called` is the function whose call took that long, and `function` the own code where it did."""
    single, unsure = Longest(recording, limit), Longest(recording, limit)
    waited_for = read_wait_sites(recording)

    def add(call: dict[str, Any]) -> None:
        kind, lock = waited_for(call["service"], call["stack"]) if call["cause"] == "lock" else ("", "")
        (single if call["single"] else unsure).add(call | {"kind": kind, "lock": lock})

    exact = ExactSlow(recording, threshold, add)
    finder = _Finder(recording, threshold, exact.estimate)
    finder.search()
    about = {"threshold": threshold, "sessions": exact.finish(), "gevent": finder.met_gevent()}
    return about | single.answer() | {"unsure": unsure.answer()}
