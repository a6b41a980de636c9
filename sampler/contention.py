"""The waits for one contended lock, and its holders, until the next drain writes them."""

from dataclasses import dataclass

from stackreel.sampler.agenda import NEVER
from stackreel.sampler.holders import Holder
from stackreel.sampler.records import Frame, State
from stackreel.sampler.slices import Record
from stackreel.sampler.tables import Tables
from stackreel.sampler.thread import SKIPPED, Thread
from stackreel.sampler.wait_records import ENDED_HOLDER, UNKNOWN_HOLDER, WaitKind
from stackreel.sampler.wait_sites import Key, WaitSite

_MAX_HOLDS = 256  # between two drains


@dataclass(slots=True, eq=False)
class Waiting:
    """One thread's wait. Times are nanoseconds."""

    thread: Thread
    start: int
    error: int  # of its start and its end
    frames: list[Frame]
    key: Key
    site: WaitSite
    line: bytes  # of /proc's `syscall`
    timed: bool
    runtime: int
    seen: int
    due: int  # when to find out what it is for
    lock: "Contended | None" = None
    stirred: int = NEVER  # when an inspection found that it had been woken
    end: int = 0
    numbered: tuple[Tables, int] | None = None

    def stack(self, tables: Tables) -> int:
        if not self.numbered or self.numbered[0] is not tables:
            self.numbered = tables, tables.stack(self.frames)
        return self.numbered[1]


@dataclass(slots=True)
class Holding:
    holder: Holder | None
    start: int
    end: int
    doing: tuple[Frame, ...]
    state: State | None
    schedstat: bytes | None  # the holder's, if it was waiting


class Contended:
    def __init__(self, number: int, kind: str, address: int, name: str) -> None:
        self.number, self.kind, self.address, self.name = number, kind, address, name
        self.waits: list[Waiting] = []
        self.holds: list[Holding] = []
        self.held_since = 0  # by the present holder
        self.followed = self.due = 0  # when the holder was last looked for, and will be next

    @property
    def holder(self) -> Holder | None:
        return self.holds[-1].holder if self.holds else None

    def stands(self) -> bool:
        """Whether the holder has not run since it was proved, and so still has the lock."""
        holder = self.holder
        return bool(holder and holder.thread and holder.thread.schedstat == self.holds[-1].schedstat)

    def note(self, holder: Holder | None, now: int) -> None:
        doing: tuple[Frame, ...] = ()
        state = schedstat = None
        if holder and (thread := holder.thread):
            still = holder.scene.is_still(thread)
            schedstat = thread.schedstat if still else None
            thread.settle()
            # The last sample of a thread that runs may be from before it took the lock.
            if (
                thread.walker
                and thread.state is not SKIPPED
                and (still or (self.holds and self.holder == holder))
            ):
                doing, state = (
                    tuple(
                        thread.walker.frames[-thread.copier.interpreter.max_frames :] if thread.copier else ()
                    ),
                    thread.state,
                )
        last = self.holds[-1] if self.holds else None
        if not last or last.holder != holder:
            self.held_since = now
        elif (
            not last.doing
            or not doing
            or (last.doing, last.state) == (doing, state)
            or len(self.holds) >= _MAX_HOLDS
        ):
            last.end, last.schedstat = now, schedstat
            if not last.doing:
                last.doing, last.state = doing, state
            return
        self.holds.append(Holding(holder, now, now, doing, state, schedstat))

    def encode(self, process: int, pid: int, tables: Tables, now: int) -> Record:
        """Keeps only what goes on."""
        if self.stands():
            self.holds[-1].end = max(now, self.holds[-1].end)
        waits = [
            (
                w.thread.tid,
                w.start // 1000,
                (w.end or now) // 1000,
                w.stack(tables),
                w.timed,
                not w.end,
                (w.seen - w.start) // 1000,
            )
            for w in self.waits
        ]
        holds = [_encode_hold(hold, pid, tables) for hold in self.holds]
        error = max((wait.error for wait in self.waits), default=0)
        self.waits = [wait for wait in self.waits if not wait.end]
        del self.holds[:-1]
        return (
            WaitKind.CONTENTION,
            process,
            self.number,
            self.kind,
            self.name,
            error // 1000,
            waits,
            holds,
        )


def _encode_hold(hold: Holding, own_pid: int, tables: Tables) -> Record:
    holder, times = hold.holder, (hold.start // 1000, hold.end // 1000)
    if holder is None or holder.thread is None:
        return (ENDED_HOLDER if holder else UNKNOWN_HOLDER, *times, 0, 0, 0, 0)
    pid = holder.scene.process.pid
    doing = (tables.stack(hold.doing), tables.state(hold.state)) if hold.state else (0, 0)
    return (holder.thread.tid, *times, tables.stack(holder.took), *doing, 0 if pid == own_pid else pid)
