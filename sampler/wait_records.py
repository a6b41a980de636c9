"""The records about locks and asyncio tasks. They are laid out like those in records.py."""

from enum import StrEnum
from typing import NamedTuple


class WaitKind(StrEnum):
    CONTENTION = "contention"
    WAIT_SITES = "wait_sites"
    DEADLOCK = "deadlock"
    TASKS = "tasks"


# The kinds of lock that somebody holds. Any other kind of wait, such as "Event", is for a condition.
HELD_KINDS = frozenset({"Lock", "RLock", "import", "multiprocessing.Lock"})

# A wait site is this many frames at the leaf end of a stack.
SITE_DEPTH = 6

# In place of a holder's kernel id.
UNKNOWN_HOLDER = 0
ENDED_HOLDER = -1  # the lock names an owner, and the process has no such thread


class LockWait(NamedTuple):
    """A wait that goes on is written again at each drain, with the same start."""

    tid: int
    start: int
    end: int
    stack: int
    timed: bool
    ongoing: bool
    seen: int = 0  # microseconds from `start`, an estimate, until the thread was surely waiting


class Hold(NamedTuple):
    """From the first to the last moment at which this was proved. It too is written again if it goes on."""

    tid: int
    start: int
    end: int
    took: int  # the stack down to the `with` statement, or 0
    doing: int  # the holder's stack
    state: int
    pid: int  # 0, unless the holder is in another process


class Contention(NamedTuple):
    """The waits for one lock since the previous drain, and who held it meanwhile."""

    process: int
    lock: int  # tells the locks of a process apart for as long as they are waited for
    kind: str
    name: str
    error: int  # of each start and end
    waits: list[LockWait]
    holds: list[Hold]


class WaitSites(NamedTuple):
    """What waits at these sites are for. It holds for the whole chunk, and the last word counts."""

    process: int
    sites: list[tuple[int, str, str]]  # the site as a stack, the kind, and the name if it was always the same


class Stuck(NamedTuple):
    tid: int
    stack: int
    kind: str  # of what it wants: a lock, "join" or "Future"
    name: str
    holder: int  # the thread that it waits for
    took: int  # the holder's stack down to the `with` statement, or 0


class Deadlock(NamedTuple):
    """Written at each drain while it lasts."""

    process: int
    start: int
    end: int
    cycle: list[Stuck]  # each waits for the next, and the last for the first
    behind: list[Stuck]


class TaskGroup(NamedTuple):
    stack: int  # the await chain, outermost coroutine first
    awaits: str  # the type of the future at its end; "" for tasks that are ready to run
    tasks: int
    oldest: int  # when the oldest was first listed
    name: str  # of the oldest


class Tasks(NamedTuple):
    """One listing of a process's asyncio tasks that are not done."""

    process: int
    time: int
    tasks: int  # also counts those that are running, could not be read, or are in groups that were left out
    groups: list[TaskGroup]
