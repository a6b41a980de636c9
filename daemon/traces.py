"""Traces: named spans of time in which some processes are sampled more finely."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from stackreel.config.errors import StackreelError, explain
from stackreel.config.fields import Rate
from stackreel.config.loading import load_settings
from stackreel.config.settings import TraceLimits
from stackreel.config.units import Duration
from stackreel.daemon.access import Caller
from stackreel.daemon.allowance import Allowance
from stackreel.daemon.query.selection import SECOND, Selection
from stackreel.daemon.recorder import Recorder, Watched, plan_of
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.closing import write_whole
from stackreel.sampler.protocol import Plan

log = logging.getLogger(__name__)

KEPT = 100  # finished traces for each user
MAX_PIDS = 4096  # remembered for each trace
_RATE_BESIDE_CALLS = 200
_NAME = re.compile(r"\w[\w.@+-]{0,63}")
Patterns = Annotated[
    list[Annotated[str, msgspec.Meta(min_length=1, max_length=200)]], msgspec.Meta(max_length=32)
]


class TraceRequest(msgspec.Struct, forbid_unknown_fields=True):
    duration: float  # seconds
    selection: dict[str, Any] = {}
    name: str = ""
    rate: Rate | None = None
    exact: bool = False
    # For agents.
    calls: Literal["", "all", "ring", "long"] = ""
    locks: bool = False
    threshold: Annotated[float, msgspec.Meta(gt=0, le=86400)] | None = None  # seconds
    modules: Patterns = []
    functions: Patterns = []
    exclude: Patterns = []


class Trace(msgspec.Struct, eq=False):
    name: str
    caller: Caller
    service: str
    wanted: tuple[int, ...]  # the pids asked for
    rate: float
    exact: bool
    start: int  # wall time
    end: int  # its deadline, while it runs
    pids: list[int] = []  # those that it has covered
    calls: str = ""
    locks: bool = False
    problems: list[str] = []  # of its agents

    def covers(self, watched: Watched) -> bool:
        selection = Selection(self.service, self.wanted)
        return self.caller.sees(watched.owner) and selection.has_process(watched.pid, watched.service)


class Traces:
    def __init__(self, recorder: Recorder, limits: TraceLimits, path: str) -> None:
        self.limits = limits
        self.running: dict[Trace, asyncio.TimerHandle] = {}  # each with the timer of its own deadline
        self.on_stopped: list[Callable[[Trace], None]] = []
        self._recorder = recorder
        self._path = path
        self._all = _load(path)
        self._profile = load_settings(preset="profile").sampling
        self._starts: defaultdict[int, Allowance] = defaultdict(lambda: Allowance(burst=20, per_second=1))
        self._unsaved = False
        self._saving: asyncio.Task[None] | None = None
        recorder.plan_for = self._plan_for

    def start(self, caller: Caller, request: TraceRequest) -> Trace:
        selection = Selection.from_wire(request.selection)
        if selection != Selection(selection.service, selection.pids):
            raise StackreelError("a trace selects whole processes; give only a service or pids")
        rate = request.rate or self._usual_rate(caller, request)
        self._check(caller, request, rate)
        names = {trace.name for trace in self._all if trace.caller.uid == caller.uid}
        numbers = [int(name[6:]) for name in names if re.fullmatch(r"trace-[0-9]{1,9}", name)]
        name = request.name or f"trace-{max(numbers, default=0) + 1}"
        start = Clock.now().wall
        end = start + round(request.duration * SECOND)
        trace = Trace(name, caller, selection.service, selection.pids, rate, request.exact, start, end)
        trace.calls, trace.locks = request.calls, request.locks
        if not any(map(trace.covers, self._recorder.processes.values())):
            what = f"service {selection.service}" if selection.service else "process"
            raise StackreelError(f"no {what} that you may trace is being recorded; `stackreel ps` lists them")
        self._all.append(trace)
        self.running[trace] = asyncio.get_running_loop().call_later(request.duration, self.stop, trace, False)
        own = [other for other in self._all if other.caller.uid == caller.uid and other not in self.running]
        for old in own[:-KEPT]:
            self._all.remove(old)
        self._changed()
        return trace

    def _usual_rate(self, caller: Caller, request: TraceRequest) -> float:
        rate = self._profile.rate if caller.admin else min(self._profile.rate, self.limits.max_rate)
        if request.calls:  # samples then only stand in for slow calls that were muted, two for each
            rate = min(rate, max(_RATE_BESIDE_CALLS, round(2 / (request.threshold or 1))))
        return float(rate)

    def stop(self, trace: Trace, early: bool = True) -> None:
        if timer := self.running.pop(trace, None):
            timer.cancel()
            if early:
                trace.end = min(trace.end, max(trace.start, Clock.now().wall))
            self._changed()
            for listener in self.on_stopped:
                listener(trace)

    def visible(self, caller: Caller) -> list[Trace]:
        """Oldest first. One that an admin started may name anybody's processes, so only admins see it."""
        return [t for t in self._all if caller.admin or (t.caller.uid == caller.uid and not t.caller.admin)]

    def find(self, caller: Caller, name: str) -> Trace:
        """The caller's latest trace of that name. An admin who has none gets somebody else's."""
        if named := [trace for trace in reversed(self.visible(caller)) if trace.name == name]:
            return next((trace for trace in named if trace.caller.uid == caller.uid), named[0])
        raise StackreelError(f"there is no trace called {name}; `stackreel trace list` shows them")

    def narrow(self, caller: Caller, selection: Selection) -> Selection:
        """Puts a trace's span and processes in place of its name."""
        trace = self.find(caller, selection.trace)
        since, until = selection.with_defaults(whole=True).span
        pids = tuple(trace.pids) if len(trace.pids) < MAX_PIDS else trace.wanted
        if pids and selection.pids and not (pids := tuple(set(pids) & set(selection.pids))):
            raise StackreelError(
                f"trace {trace.name} did not cover that pid; `stackreel trace list` shows it"
            )
        if since >= trace.end or until <= trace.start:
            raise StackreelError(f"trace {trace.name} did not run at that time; leave out the times")
        return selection._replace(
            service=selection.service or trace.service,
            pids=pids or selection.pids,
            since=max(since, trace.start),
            until=min(until, trace.end),
        )

    def describe(self, trace: Trace) -> dict[str, Any]:
        running = trace in self.running
        covered = filter(trace.covers, self._recorder.processes.values()) if running else ()
        shown = {
            key: value
            for key, value in msgspec.structs.asdict(trace).items()
            if key not in ("caller", "wanted")
        }
        problems = sorted({watched.problem for watched in covered if watched.problem}) + trace.problems
        return shown | {"uid": trace.caller.uid, "running": running, "problems": problems}

    async def close(self) -> None:
        for trace in list(self.running):
            self.stop(trace)
        if self._saving:
            await asyncio.wait([self._saving], timeout=2)

    def _check(self, caller: Caller, request: TraceRequest, rate: float) -> None:
        own = [trace.name for trace in self.running if trace.caller.uid == caller.uid]
        if request.name and not _NAME.fullmatch(request.name):
            raise StackreelError("a trace's name has at most 64 letters, digits and signs out of . @ + - _")
        if request.name in own:
            raise StackreelError(f"trace {request.name} is still running; stop it, or choose another name")
        if not 0 < request.duration <= 365 * 86400:
            raise StackreelError("a trace's duration must be above zero and at most a year")
        if caller.admin:
            return
        limits, ask = self.limits, "or ask an admin to raise traces"
        if request.duration > limits.max_duration:
            longest = Duration(limits.max_duration)
            raise StackreelError(f"your traces may last {longest} at most; shorten it, {ask}.max_duration")
        if rate > limits.max_rate:
            raise StackreelError(
                f"your traces may run at {limits.max_rate:g} Hz at most; lower it, {ask}.max_rate"
            )
        if len(own) >= limits.max_count:
            raise StackreelError(f"you may run {limits.max_count} traces at once; stop one, {ask}.max_count")
        if not self._starts[caller.uid].take():
            raise StackreelError("you have started too many traces in a row; wait a second")

    def _plan_for(self, watched: Watched) -> Plan:
        """The finest of each setting. The fastest trace pays."""
        base = self._recorder.plan
        if not (traces := [trace for trace in self.running if trace.covers(watched)]):
            return base
        for trace in traces:
            if watched.pid not in trace.pids and len(trace.pids) < MAX_PIDS:
                trace.pids.append(watched.pid)
        payer = max(traces, key=lambda trace: (trace.rate, trace.caller.admin))
        fine = plan_of(self._profile, "admins" if payer.caller.admin else f"user {payer.caller.uid}")
        return fine._replace(
            rate=max(base.rate, payer.rate),
            exact=base.exact or any(trace.exact for trace in traces),
            max_running_threads=_looser(base.max_running_threads, fine.max_running_threads),
            max_waiting_threads=_looser(base.max_waiting_threads, fine.max_waiting_threads),
            max_frames=max(base.max_frames, fine.max_frames),
            budget=fine.budget if payer.caller.admin else float(self.limits.cpu_budget),
        )

    def _changed(self) -> None:
        self._recorder.replan()
        self._unsaved = True
        self._saving = self._saving or asyncio.create_task(self._save())

    async def _save(self) -> None:
        while self._unsaved:
            self._unsaved = False
            try:
                await asyncio.to_thread(write_whole, self._path, [msgspec.msgpack.encode(self._all)])
            except OSError as error:
                log.error("cannot save the list of traces: %s", explain(error))
        self._saving = None


def _looser(limit: int, other: int) -> int:
    return limit and other and max(limit, other)


def _load(path: str) -> list[Trace]:
    try:
        with open(path, "rb") as file:
            traces = msgspec.msgpack.decode(file.read(), type=list[Trace])
    except FileNotFoundError:
        return []
    except (OSError, msgspec.DecodeError) as error:
        log.error("earlier traces can be found only by their times, since %s is unreadable: %s", path, error)
        return []
    now = Clock.now().wall
    for trace in traces:
        if trace.end > now:
            trace.end = max(trace.start, now)
            trace.problems.append("the daemon ended during it, so it is cut short")
    return traces
