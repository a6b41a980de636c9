"""Slow calls from exact traces, for `slow`. Estimates from samples stay for what no agent timed."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stackreel.config.errors import StackreelError
from stackreel.daemon.agents import wire
from stackreel.daemon.query.exact import CALL_MODES, Session, conclude, find_sessions, read_calls
from stackreel.daemon.query.places import describe, is_own
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.states import is_idle
from stackreel.daemon.store.chunks import Thread
from stackreel.sampler.records import Activity, Frame, State

Found = dict[str, Any]
MAX_CALLS = 300_000
_BOUNDS = wire.UNSTARTED | wire.UNFINISHED
_ROOTS = ("<module>", "Thread._bootstrap", "Thread._bootstrap_inner", "Thread.run")
_FROM_SAMPLES = (
    *("cause", "cause_share", "call", "task", "in_request"),
    *("function", "file", "line", "own", "via", "stack"),
)


@dataclass(slots=True, eq=False)
class _Slow:
    start: int
    end: int
    frame: Frame
    flags: int
    caller: "_Slow | None" = None
    longest: "_Slow | None" = None  # of the slow calls that it made
    explained: int = 0  # time in calls below it that are reported, or that only waited for work
    held_back: list["_Slow"] = field(default_factory=list)  # reported if no own code above them is
    sampled: Found | None = None

    @property
    def length(self) -> int:
        return self.end - self.start

    def callers(self) -> list["_Slow"]:
        """Outermost first."""
        chain, caller = list[_Slow](), self.caller
        while caller and len(chain) < 512:
            chain.append(caller)
            caller = caller.caller
        return chain[::-1]

    def frames(self) -> list[Frame]:
        """From the root down to the innermost call that took most of its time."""
        frames, inner = [each.frame for each in (*self.callers(), self)], self.longest
        while inner and 2 * inner.length >= self.length and len(frames) < 1024:
            frames.append(inner.frame)
            inner = inner.longest
        return frames


class ExactSlow:
    """Takes each estimate, and passes on those that still stand and then the exact calls."""

    def __init__(self, recording: Recording, threshold: int, found: Callable[[Found], None]) -> None:
        self.sessions = find_sessions(recording, CALL_MODES)
        self._recording = recording
        self._threshold = threshold
        self._found = found
        self._threads: dict[tuple[int, int], Thread] = {}
        self._reported: defaultdict[tuple[int, int], list[_Slow]] = defaultdict(list)
        for (_, key), calls in self._read(recording).items():
            self._reported[key] += _choose(calls)
        for calls in self._reported.values():
            calls.sort(key=lambda call: call.start)
        self._names = {session: _timed_and_muted(session) for session in self.sessions}

    def estimate(self, found: Found) -> None:
        start, length, slack = found["start"], found["length"], 2 * found["error"]
        calls = self._reported.get((found["pid"], found["tid"]), [])
        before = bisect.bisect(calls, start + length // 2, key=lambda call: call.start)
        for call in calls[max(0, before - 8) : before][::-1]:
            shared = min(call.end, start + length) - max(call.start, start)
            if 2 * shared >= min(length, call.length) and call.frame.name in (
                found["called"],
                found["function"],
            ):
                # Samples add what the agent does not know: the line, and what the thread did there.
                if not call.sampled or length > call.sampled["length"]:
                    call.sampled = found
                if found["called"] == call.frame.name or not self._is_muted(found):
                    return
        for session, (timed, _) in self._names.items():
            state, (since, until) = session.state, session.span
            complete = state.mode != wire.RING and not state.dropped and not session.damaged
            inside = since <= start + slack and start + length - slack <= until
            kept = found["called"] in timed and length - slack >= state.threshold
            if session.process.pid == found["pid"] and complete and inside and kept:
                return  # the agent saw no such call, or it is part of one that is reported
        self._found(found | {"exact": False, "muted": self._is_muted(found)})

    def finish(self) -> list[Found]:
        """Returns the sessions' descriptions."""
        for key, calls in self._reported.items():
            for call in calls:
                self._found(_report(self._threads[key], call))
        return conclude(self._recording, self.sessions)

    def _is_muted(self, found: Found) -> bool:
        return any(
            session.process.pid == found["pid"]
            and session.span[0] < found["start"] < session.span[1]
            and found["called"] in muted
            for session, (_, muted) in self._names.items()
        )

    def _read(self, recording: Recording) -> dict[tuple[Session, tuple[int, int]], list[_Slow]]:
        slow: defaultdict[tuple[Session, tuple[int, int]], list[_Slow]] = defaultdict(list)
        shortest, count = self._threshold / SECOND, 0
        for session, thread, calls in read_calls(recording, self.sessions):
            key = thread.process.pid, thread.tid
            for method, flags, start, end, _ in [call for call in calls if call[3] - call[2] >= shortest]:
                call = _Slow(session.wall(start), session.wall(end), session.frame(method), flags)
                if recording.selection.overlaps(call.start, call.end):
                    self._threads[key] = thread
                    slow[session, key].append(call)
                    count += 1
            if count > MAX_CALLS:
                raise StackreelError(f"over {MAX_CALLS:,} traced calls are that slow; raise --threshold")
        return slow


def _timed_and_muted(session: Session) -> tuple[set[str], set[str]]:
    muted = {session.frame(method).name for method in session.muted}
    return {frame.name for frame in session.methods.values()} - muted, muted


def _choose(calls: list[_Slow]) -> Iterator[_Slow]:
    """Every caller of a slow call is slow too. The one to report is the deepest in the user's own code."""
    stack: list[_Slow] = []
    calls.reverse()  # they come innermost first, and the sort keeps the order of equals
    for call in sorted(calls, key=lambda call: (call.start, -call.end)):
        while stack and stack[-1].end < call.end:
            yield from _judge(stack.pop())
        call.caller = stack[-1] if stack else None
        stack.append(call)
    while stack:
        yield from _judge(stack.pop())


def _judge(call: _Slow) -> Iterator[_Slow]:
    caller = call.caller
    # A call with neither end in sight is a main loop, as far as anyone can tell.
    counts = call.flags & _BOUNDS != _BOUNDS and call.frame.name not in _ROOTS
    waits = _waits_for_work(call)  # a pool's loop does so between its jobs
    counts = counts and 2 * call.explained < call.length and not waits
    if waits and not call.longest:
        call.explained = call.length
    elif is_own(call.frame):
        chosen = [call] if counts else call.held_back
        yield from chosen
        call.explained = call.length if counts else call.explained + sum(each.length for each in chosen)
    elif caller:
        caller.held_back += [call] if counts else call.held_back
    else:
        yield from call.held_back or [call] * counts
    if caller:
        caller.explained += call.explained
        if not caller.longest or call.length > caller.longest.length:
            caller.longest = call


def _waits_for_work(call: _Slow) -> bool:
    if is_own(call.frame):
        return False
    frames = [each.frame for each in (*call.callers(), call)]
    return is_idle(frames, State(Activity.LOCK)) or is_idle(frames, State(Activity.IO))


def _report(thread: Thread, call: _Slow) -> Found:
    found = {
        "start": call.start,
        "length": call.length,
        "error": 0,
        "at_least": bool(call.flags & _BOUNDS),
        "service": thread.process.service,
        "pid": thread.process.pid,
        "tid": thread.tid,
        "thread": thread.label,
        "cause": "call",
        "cause_share": 1.0,
        "call": "",
        "task": "",
        "in_request": False,
        "called": call.frame.name,
        "single": True,
        "longest_wait": 0,
        "exact": True,
        "muted": False,
        "callers": [[each.frame.name, each.length] for each in call.callers()],
    } | describe(call.frames())
    return found | {key: call.sampled[key] for key in _FROM_SAMPLES if call.sampled}
