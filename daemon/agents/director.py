"""Gives every process that a trace of calls or locks covers its sessions, and ends them with the trace."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stackreel.config.errors import StackreelError
from stackreel.config.units import Size
from stackreel.daemon.access import Caller
from stackreel.daemon.agents import wire
from stackreel.daemon.agents.absence import explain_absence, has_agent_thread
from stackreel.daemon.agents.outlet import Outlet
from stackreel.daemon.agents.peers import Peer, Peers
from stackreel.daemon.agents.records import SessionState
from stackreel.daemon.agents.session import MAX_DEFINITIONS, Session
from stackreel.daemon.meter import Meter
from stackreel.daemon.query.selection import SECOND, Selection
from stackreel.daemon.recorder import Recorder, Watched
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.writing import Store
from stackreel.daemon.traces import Trace, TraceRequest, Traces

DEFAULT_THRESHOLD = 0.01  # seconds
MAX_DURATION = 86_400  # in a longer trace, an entry's time would be coarser than a microsecond
SHARE_OF_STORE = 8  # a trace may write this fraction of storage.max_size
_MAX_QUEUED = 2 << 20  # bytes in memory, shared equally among sessions
_HURRY_FROM = 128 << 10
_OWNERS_DEFINITIONS = 4 * MAX_DEFINITIONS
_ANSWER_SECONDS = 3.0  # for an agent to start, stop or dump
_FLUSH_SECONDS = 1.0
_LAST_REPORT_SECONDS = 30.0
_MAX_PROBLEMS = 20
_NARROW = "narrow it with --module or --function, or use --calls ring or long"


@dataclass(eq=False)
class _Order:
    """A trace that wants calls or locks."""

    trace: Trace
    request: TraceRequest
    deadline: float
    size: int = 0  # bytes written
    full: bool = False
    asked: dict[int, Peer] = field(default_factory=dict)  # by process key
    absent: dict[int, str] = field(default_factory=dict)  # why, by pid
    problems: dict[int, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Tie:
    order: _Order
    peer: Peer
    watched: Watched
    ticket: int = 0
    stopped_at: float | None = None


class Agents:
    def __init__(self, recorder: Recorder, store: Store, traces: Traces, meter: Meter) -> None:
        self.peers = Peers(self._on_message, self._on_closed)
        self.on_newcomer: Callable[[], None] = self.assign  # an agent has connected during a trace
        self._recorder, self._store, self._traces, self._meter = recorder, store, traces, meter
        self._outlet = Outlet(recorder, store, self._on_taken)
        self._orders: dict[Trace, _Order] = {}
        self._ties: dict[Session, _Tie] = {}
        self._by_number: dict[int, Session] = {}
        self._last_number = 0
        traces.on_stopped.append(self._on_stopped)

    async def start(self, caller: Caller, request: TraceRequest) -> Trace:
        """Starts any trace. One that wants agents is refused if no process has one that can serve."""
        if request.threshold is not None and request.calls != wire.LONG:
            raise StackreelError("a threshold is for long calls only; add --calls long")
        if (request.modules or request.functions or request.exclude) and not request.calls:
            raise StackreelError("filters choose among calls; add --calls all, ring or long")
        if request.calls and request.duration > MAX_DURATION:
            raise StackreelError("a trace of calls may last one day at most; shorten it")
        if not (request.calls or request.locks):
            return self._traces.start(caller, request)
        await self._require_agents(caller, Selection.from_wire(request.selection))
        trace = self._traces.start(caller, request)
        order = self._orders[trace] = _Order(trace, request, time.monotonic() + request.duration)
        self._assign(order)
        sessions = self._sessions_of(trace)
        await _until(lambda: all(each.started or each.state.ended for each in sessions), _ANSWER_SECONDS)
        if sessions and all(each.state.ended and not each.started for each in sessions):
            self._traces.stop(trace)
            raise StackreelError(trace.problems[0])
        return trace

    async def stop(self, trace: Trace) -> None:
        self._traces.stop(trace)
        sessions = self._sessions_of(trace)
        await _until(lambda: all(session.state.ended for session in sessions), _ANSWER_SECONDS)

    async def dump(self, trace: Trace) -> None:
        if trace.calls != wire.RING:
            raise StackreelError(f"trace {trace.name} keeps no ring to dump; start one with --calls ring")
        if trace not in self._traces.running:
            raise StackreelError(
                f"trace {trace.name} dumped its rings when it ended; see `stackreel top --trace {trace.name}`"
            )
        if late := await self._ask(wire.DUMP, self._sessions_of(trace), _ANSWER_SECONDS):
            pid = self._ties[late[0]].watched.pid
            raise StackreelError(f"pid {pid} has not dumped its ring yet; check whether it is stopped")

    async def flush(self, caller: Caller) -> None:
        """Before a query. An agent that still owes an answer is not waited for again."""
        sessions = [
            session
            for session, tie in self._ties.items()
            if caller.sees(tie.watched.owner) and (session.answered >= tie.ticket or session.has_records)
        ]
        if sessions:
            await self._ask(wire.FLUSH, sessions, _FLUSH_SECONDS)

    def assign(self) -> None:
        for order in self._orders.values():
            self._assign(order)

    def tick(self) -> None:
        now = time.monotonic()
        self.assign()
        for session, tie in list(self._ties.items()):
            if tie.stopped_at is None:
                if tie.watched.key not in self._recorder.processes or not tie.order.trace.covers(tie.watched):
                    self._stop(session)
            elif now - tie.stopped_at > _LAST_REPORT_SECONDS and not session.state.ended:
                tie.peer.close("its agent did not answer, so the end may be missing")

    async def close(self) -> None:
        """After the traces have stopped, and before the recorder does."""
        sessions = list(self._ties)
        await _until(lambda: all(session.state.ended for session in sessions), _ANSWER_SECONDS)
        self.peers.close()
        await asyncio.wait([self._outlet.hurry()], timeout=_ANSWER_SECONDS)
        self._outlet.close()

    async def _require_agents(self, caller: Caller, selection: Selection) -> None:
        covered = [
            watched
            for watched in self._recorder.processes.values()
            if caller.sees(watched.owner) and selection.has_process(watched.pid, watched.service)
        ]
        # An agent that was there before the daemon finds it within a second.
        coming = [each for each in covered if not self._has_peer(each) and has_agent_thread(each.pid)]
        await _until(lambda: all(map(self._has_peer, coming)), 2 * wire.RETRY_SECONDS + 1)
        reasons = {watched.pid: explain_absence(self.peers, watched) for watched in covered}
        if reasons and all(reasons.values()):
            raise StackreelError(_summarize(reasons)[0])

    def _has_peer(self, watched: Watched) -> bool:
        return bool((peer := self.peers.by_pid.get(watched.pid)) and peer.version)

    def _assign(self, order: _Order) -> None:
        """Also reaches workers that started after the trace did."""
        covered = [*filter(order.trace.covers, self._recorder.processes.values())]
        order.asked = {each.key: order.asked[each.key] for each in covered if each.key in order.asked}
        absent = {}
        for watched in covered:
            peer = self.peers.by_pid.get(watched.pid)
            # One whose agent has gone is ending, or has had that noted as its problem.
            if order.full or (watched.key in order.asked and peer in (None, order.asked[watched.key])):
                continue
            if not self._has_peer(watched) and watched.pid in order.absent:
                absent[watched.pid] = order.absent[watched.pid]
            elif reason := explain_absence(self.peers, watched):
                absent[watched.pid] = reason
            elif peer:
                order.asked[watched.key] = peer
                for mode in filter(None, (order.request.calls, wire.LOCKING * order.request.locks)):
                    self._open(order, peer, watched, mode)
        order.absent = absent
        _publish(order)

    def _open(self, order: _Order, peer: Peer, watched: Watched, mode: str) -> None:
        request = order.request
        number = self._last_number = max(self._last_number + 1, Clock.now().monotonic)
        kinds = {
            wire.MODULE: request.modules,
            wire.FUNCTION: request.functions,
            wire.EXCLUDE: request.exclude,
        }
        filters = [kind + each for kind, some in kinds.items() for each in some if mode != wire.LOCKING]
        threshold = (request.threshold or DEFAULT_THRESHOLD) if mode == wire.LONG else 0
        state = SessionState(
            watched.key, number, order.trace.name, mode, filters, round(threshold * SECOND), 0, number, number
        )
        session = self._by_number[number] = Session(state, peer.host_tid)
        self._ties[session] = _Tie(order, peer, watched)
        self._outlet.sessions[session] = watched
        values = wire.pack_values([order.deadline - time.monotonic(), threshold])
        peer.send(wire.pack(wire.START, number, text=[mode, *filters], data=values))

    def _stop(self, session: Session, problem: str = "") -> None:
        tie = self._ties[session]
        if tie.stopped_at is None and not session.state.ended:
            tie.stopped_at = time.monotonic()
            session.state = session.state._replace(problem=problem)
            tie.peer.send(wire.pack(wire.STOP, session.state.session))

    async def _ask(self, kind: int, sessions: list[Session], seconds: float) -> list[Session]:
        """Returns those that did not answer in time. What the others sent is with the store."""
        tickets = {}
        for session in sessions:
            tie = self._ties[session]
            tickets[session] = tie.ticket = tie.ticket + 1
            tie.peer.send(wire.pack(kind, session.state.session, tie.ticket))

        def late() -> list[Session]:
            return [each for each in sessions if each.answered < tickets[each] and not each.state.ended]

        await _until(lambda: not late(), seconds)
        await asyncio.wait([self._outlet.hurry()], timeout=seconds)
        return late()

    def _sessions_of(self, trace: Trace) -> list[Session]:
        return [session for session, tie in self._ties.items() if tie.order.trace is trace]

    def _on_stopped(self, trace: Trace) -> None:
        self._orders.pop(trace, None)
        for session in self._sessions_of(trace):
            self._stop(session)

    def _on_message(self, peer: Peer, message: wire.Message) -> None:
        if message.kind == wire.HELLO:
            if self._orders:
                self.on_newcomer()
            return
        session = self._by_number.get(message.session)
        if not session or self._ties[session].peer is not peer:
            raise ValueError("it reported on a trace that is not its own")
        with self._meter.serving():
            session.accept(message)
        if message.kind in (wire.METHODS, wire.MUTED):
            self._check_definitions(session)
        if session.queued > min(_HURRY_FROM, self._share()):
            self._outlet.hurry()
        self._on_taken(session)

    def _check_definitions(self, session: Session) -> None:
        owner = self._ties[session].watched.owner
        owners = sum(each.defined for each, tie in self._ties.items() if tie.watched.owner == owner)
        if session.defined > MAX_DEFINITIONS or owners > _OWNERS_DEFINITIONS:
            raise ValueError(f"the trace met too many functions; {_NARROW}")

    def _share(self) -> int:
        return _MAX_QUEUED // len(self._ties)

    def _on_taken(self, session: Session) -> None:
        """The session has gained or lost records."""
        tie = self._ties[session]
        tie.peer.pause(f"session {session.state.session}", session.queued > self._share())
        order = tie.order
        order.size, session.size = order.size + session.size, 0
        limit = self._store.settings.max_size // SHARE_OF_STORE
        if order.size > limit and not order.full:
            order.full = True
            for each in self._sessions_of(order.trace):
                self._stop(each, f"stopped early, at {Size(limit)} for the whole trace; {_NARROW}")
        if session.state.ended:
            self._note_problem(session)
            if not session.has_records:
                del self._ties[session], self._by_number[session.state.session]
                self._outlet.forget(session)
        elif order.size > 2 * limit + (32 << 20):
            asyncio.get_running_loop().call_soon(tie.peer.close, "its agent did not stop")

    def _note_problem(self, session: Session) -> None:
        tie, state = self._ties[session], session.state
        problem = state.problem
        if state.dropped and not problem:
            what = "holds and waits" if state.mode == wire.LOCKING else "calls"
            problem = f"dropped {state.dropped:,} {what} that came too fast or too deep; {_NARROW}"
        if problem and len(tie.order.problems) < _MAX_PROBLEMS:
            tie.order.problems[tie.watched.pid] = f"({state.mode}): {problem}"
            _publish(tie.order)

    def _on_closed(self, peer: Peer, problem: str) -> None:
        for session in [session for session, tie in self._ties.items() if tie.peer is peer]:
            session.end(problem)
            self._on_taken(session)


def _publish(order: _Order) -> None:
    order.trace.problems = [*_summarize(order.problems), *_summarize(order.absent)][:_MAX_PROBLEMS]


def _summarize(reasons: dict[int, str]) -> list[str]:
    pids: defaultdict[str, list[int]] = defaultdict(list)
    for pid, reason in reasons.items():
        pids[reason].append(pid)
    return [f"pid {first}{_and_more(others)} {reason}" for reason, (first, *others) in pids.items()]


def _and_more(others: Iterable[int]) -> str:
    return f" (and {count} more)" if (count := len(list(others))) else ""


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    """Gives up quietly after `seconds`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            delay = 0.001
            while not condition():
                await asyncio.sleep(delay)
                delay = min(2 * delay, 0.02)
