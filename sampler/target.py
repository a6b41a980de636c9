"""One enrolled process, from its ticks to its records."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stackreel.sampler import records
from stackreel.sampler.budget import Pace
from stackreel.sampler.cadence import Cadence
from stackreel.sampler.cpython.names import MAX_NAMED
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.linux.process import Process
from stackreel.sampler.protocol import ADMINS, Enroll, Plan, Report
from stackreel.sampler.records import Kind
from stackreel.sampler.rest import Bell
from stackreel.sampler.roster import MAX_THREADS, Roster
from stackreel.sampler.slices import Record, RunEncoder, Taken, take_buffer
from stackreel.sampler.tables import Tables
from stackreel.sampler.ticker import Ticker

GONE = (Unreadable, OSError)
_THREAD_COST = 16e-6  # seconds
_NAMING_PAUSE = 900_000_000  # nanoseconds
_SWEEP_PAUSE = 60_000_000_000


class _Slice(NamedTuple):
    start: int
    interval: int
    first_tick: int
    ticks: int
    missed: list[int]
    cpu: int
    buffers: list[Taken]


class Target:
    def __init__(self, order: Enroll, bell: Bell) -> None:
        """Raises OSError if the process has gone or may not be read."""
        self.key, self.service = order.key, order.service
        self.plan = Plan(*order.plan)
        self.pace = Pace(self.plan.rate)
        self.runtime = Runtime.from_wire(order.runtime)
        self.process = Process(order.pid, order.start_time)
        self.roster = Roster(self.process, self.runtime)
        self.ticker = Ticker(self.process, self.roster, bell)
        self.owner = ADMINS
        self.ended = False
        self.problem = ""
        self.tick_cost = 0.0  # seconds, smoothed
        # Records that wait for the next drain. They are made only then, from the tables of that chunk.
        self.events: list[Callable[[Tables], Record]] = []

        self.cadence: Cadence | None = None
        self.first_tick = 0  # of the open slice
        self.recorded_until = time.monotonic_ns()  # the end of the last slice
        self._since = self.recorded_until // 1000
        self._order = order
        self._cpu = self._named_at = self._swept_at = 0
        self._had_rounds = False
        self._slices: list[_Slice] = []
        self._departed: list[Taken] = []
        self._encoder = RunEncoder()
        self._stream_owner: int | None = None

    @property
    def full_tick_cost(self) -> float:
        """With what each thread costs between ticks, so that a crowd gives way before the others do."""
        cost = self.tick_cost * self.pace.round_length if self._had_rounds else self.tick_cost
        return max(cost, len(self.roster.threads) * _THREAD_COST)

    def prepare(self) -> Iterator[None]:
        while self.roster.stale:
            self.roster.refresh()
            yield
        self.roster.read_names()
        for _ in range(MAX_THREADS // MAX_NAMED):
            if self.roster.has_unnamed:
                yield
                self.roster.read_names()

    def join(self, cadence: Cadence) -> None:
        """Starts a slice with the cadence's next slot."""
        if not self._cpu:
            self._cpu = self.process.cpu_time()
            # After the clock, since the owner is checked again only when that has moved.
            self.owner = self._stream_owner = self.process.owner()
        self.cadence, self.first_tick, self.recorded_until = cadence, cadence.ticks, cadence.slot
        self.roster.tick = cadence.ticks
        self.ticker.follow(self.plan, cadence.interval, self.pace.round_length)

    def end(self, error: Exception | None = None) -> None:
        """Stops for good, as asked or because of `error`. What was sampled is still drained."""
        if self.ended:
            return
        if isinstance(error, PermissionError) and self.process.memory.is_alive():
            self.problem = "may no longer be read; run the daemon with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
        elif isinstance(error, OSError) and error.errno == errno.EMFILE:
            self.problem = "could not be read (Too many open files); raise the daemon's limit"
        elif error and self.process.memory.is_alive():
            self.problem = f"could not be read ({error}); it is tried again"
        self.close_slice(failed_tick=error is not None)
        self.ended, self.cadence = True, None
        self.ticker.rest.close()
        self.roster.close()
        self.process.close()

    def close_slice(self, failed_tick: bool = False) -> None:
        if (cadence := self.cadence) is None:
            return
        roster, end = self.roster, cadence.ticks
        ticks = end - self.first_tick
        if not ticks:
            return
        cpu = self._cpu
        if self.ticker.rests_until:  # ticks have passed it over
            roster.tick = end - 1
        with contextlib.suppress(*GONE):
            self._had_rounds = self.ticker.rounds.first >= 0
            self.ticker.end_round(end)
            cpu = self.process.cpu_time()
            if cpu != self._cpu or roster.has_unnamed:  # else it has not run, and nothing has changed
                self._look_over(failed_tick)
        buffers = [take_buffer(thread, end) for thread in roster.threads.values() if not thread.hidden]
        departed = [take_buffer(thread, tick) for thread, tick in roster.departed if not thread.hidden]
        roster.departed = []
        self._departed += departed
        # Once the process has been reaped its clock is gone, and its threads' last counts must do.
        used = cpu // 1000 - self._cpu // 1000 or sum(taken[1] for taken in departed + buffers)
        missed = cadence.missed_since(self.first_tick)
        self._slices.append(
            _Slice(
                self.recorded_until,
                cadence.interval,
                self.first_tick,
                ticks,
                missed,
                used,
                departed + buffers,
            )
        )
        self._cpu, self.first_tick, self.recorded_until = cpu, end, cadence.slot

    def _look_over(self, gone: bool) -> None:
        roster = self.roster
        owner = self.process.owner()
        if gone or not (
            self.process.memory.is_alive() if owner == self.owner else self.process.is_reachable()
        ):
            raise Unreadable
        if owner != self.owner:  # nobody can say which samples are from before the change
            self.owner, self._stream_owner = owner, ADMINS
        roster.tick = self.cadence.ticks if self.cadence else 0
        count = len(roster.threads)
        roster.refresh()
        roster.catch_up()
        self.ticker.states.check_stopped()
        if roster.fresh or roster.stale or roster.departed or len(roster.threads) != count:
            self.ticker.look_again()
        now = time.monotonic_ns()
        if roster.has_unnamed or now - self._named_at > _NAMING_PAUSE:
            self._named_at = now
            roster.read_names()
            roster.sort_by_liveliness()
        if now - self._swept_at > _SWEEP_PAUSE:
            self._swept_at = now
            roster.forget_unused_code()

    def take_longest_callback(self) -> int:
        """Microseconds, in what was encoded since the last call."""
        longest, self._encoder.longest_callback = self._encoder.longest_callback, 0
        return longest

    def take_owner(self) -> int:
        """Whose stream the slices closed so far belong in."""
        owner = self.owner if self._stream_owner is None else self._stream_owner
        self._stream_owner = None
        return owner

    def report(self) -> Report:
        problem = self.problem or self.ticker.visitor.problem
        if len(self.roster.threads) >= MAX_THREADS:
            problem = f"only {MAX_THREADS} of its threads are sampled"
        return Report(
            self.key,
            self.owner,
            self.pace.rate,
            sum(piece.ticks for piece in self._slices),
            sum(sum(piece.missed[1::2]) for piece in self._slices),
            sum(piece.cpu for piece in self._slices),
            len(self.roster.threads),
            self.ended,
            problem,
            self.pace.rate / self.pace.round_length if self._had_rounds else self.pace.rate,
        )

    def encode(self, tables: Tables, into: list[Record]) -> Iterator[None]:
        """Turns the closed slices into records. Ticks may come between its steps."""
        slices, departed, events, ended = self._slices, self._departed, self.events, self.ended
        self._slices, self._departed, self.events = [], [], []
        named, self.roster.renamed = self.roster.renamed, set()
        if self.key not in tables.processes:
            tables.processes.add(self.key)
            order = self._order
            process = records.Process(
                self.key, order.pid, order.service, order.program, self.runtime.python, self._since
            )
            into.append((Kind.PROCESS, *process))
            named |= {*self.roster.threads.values(), *(taken[0] for taken in departed)}
        if names := [(t.tid, t.name, bool(t.copier or t.state)) for t in named if not t.hidden]:
            into.append((Kind.THREADS, self.key, sorted(names)))
        for start, interval, first_tick, ticks, missed, cpu, buffers in slices:
            threads: list[Record] = []
            yield from self._encoder.encode(
                tables, start // 1000, interval // 1000, first_tick, buffers, threads
            )
            into.append(
                (Kind.SAMPLES, self.key, start // 1000, interval // 1000, ticks, missed, cpu, threads)
            )
        for taken in departed:
            self._encoder.forget(taken[0])
        if holds := self.ticker.visitor.suspensions:
            self.ticker.visitor.suspensions, start = [], holds[0][0]
            flat = [n for at, tid, length in holds for n in ((at - start) // 1000, tid, round(length / 1000))]
            into.append((Kind.SUSPENSIONS, self.key, start // 1000, flat))
        into += [event(tables) for event in events]
        if ended:
            for thread, _ in self.roster.departed:  # or their last runs would pin this chunk's tables
                self._encoder.forget(thread)
            into.append((Kind.EXIT, self.key, self.recorded_until // 1000))
