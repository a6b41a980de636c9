"""The records of a recording. docs/format.md describes how they are stored.

A record is a msgpack array: its kind, then the fields of the tuple of that name below. Times are
microseconds of CLOCK_MONOTONIC. Strings, frames, stacks and states are defined once in a chunk and
then named by number. A process is named by the key that the daemon gave it.
"""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    # Definitions: [kind, number of the first item, items].
    STRINGS = "strings"  # texts; string 0 is "" and is never written
    FRAMES = "frames"  # flat, four to a frame: name string, file string, line, first line of the function
    STACKS = "stacks"  # flat, two to a stack: own number minus the parent's, frame; stack 0 is empty
    STATES = "states"  # each the fields of a State

    PROCESS = "process"
    THREADS = "threads"
    SAMPLES = "samples"
    SUSPENSIONS = "suspensions"
    GAP = "gap"
    EXIT = "exit"


class Frame(NamedTuple):
    """A frame that is not Python code has its name in square brackets, no file and line 0."""

    name: str
    file: str = ""
    line: int = 0
    first_line: int = 0


# Stands for frames that are missing: past `max_frames` in the middle, or unproven at either end.
CUT = Frame("[cut]")
GC = Frame("[gc]")


class Activity(StrEnum):
    PYTHON = "python"  # on a CPU, with the GIL
    NATIVE = "native"  # on a CPU, without the GIL
    GC = "gc"  # on a CPU, collecting garbage; the stack ends in [gc]
    RUNNABLE = "runnable"  # waiting for a CPU
    GIL = "gil"  # waiting for the GIL
    LOCK = "lock"  # any other futex wait: a lock, a condition, a join
    IO = "io"
    SLEEP = "sleep"
    STOPPED = "stopped"  # by a signal or a debugger
    IDLE = "idle"  # never stored: readers tell it from a wait's stack
    SKIPPED = "skipped"  # changed, but past the tick's limit; weighs nothing, others stand for it


class State(NamedTuple):
    activity: Activity
    call: str = ""  # the system call of a wait
    timed: bool = False  # a lock wait that has a timeout
    gil: bool = False  # the thread holds the GIL
    # The thread entered or left a `contextvars` context between its previous sample and the start of
    # this run. asyncio and uvloop do both for every callback, so without this it is the same callback.
    turned: bool = False
    task: str = ""  # the running asyncio task


class Process(NamedTuple):
    """Comes before the first other record of that process in each chunk."""

    key: int
    pid: int
    service: str
    program: str
    python: str  # such as 3.13.2 or 3.14.0t
    since: int  # when it was enrolled


class Threads(NamedTuple):
    """Threads that are new to the chunk or were renamed. A name also covers earlier unnamed samples."""

    process: int
    threads: list[tuple[int, str, bool]]  # kernel id, name, whether it has a Python thread state


RUN_FIELDS = 4
CONTINUED = -1


class ThreadRuns(NamedTuple):
    """What one thread did, tick after tick without holes, from `first_tick` until it ended.

    `runs` is flat, four numbers to a run: ticks, stack, state, kept. A run of a waiting state is one
    wait: the thread was proved not to have run. `kept` counts the frames, from the root, that show no
    sign of being other calls than in the thread's previous sample. It is CONTINUED when the run is
    the last one of the previous Samples going on. A run weighs its ticks times the interval, plus its
    boost: the time of the threads that were skipped in its favour.
    """

    tid: int
    cpu: int  # counted by the kernel
    first_tick: int
    runs: list[int]  # empty for a thread that runs no Python
    boosts: list[int]  # flat pairs: index of the run, extra microseconds


class Samples(NamedTuple):
    """One process for about a second. Time is cut into slots, with one tick at a random moment in each."""

    process: int
    start: int  # of the first slot
    interval: int  # length of a slot
    ticks: int  # taken; runs count only these
    missed: list[int]  # flat pairs: a tick's index, slots without a tick just before it
    cpu: int  # of the whole process, counted by the kernel, threads that have ended included
    threads: list[ThreadRuns]


class Suspensions(NamedTuple):
    """Each time that a thread was held for an exact sample."""

    process: int
    start: int
    holds: list[int]  # flat, three to a hold: microseconds after `start`, kernel id, microseconds held


class Gap(NamedTuple):
    process: int | None  # None for all of them
    start: int
    end: int
    reason: str


class Exit(NamedTuple):
    """The process is no longer recorded: it ended, ran another program, or was disenrolled."""

    process: int
    time: int
