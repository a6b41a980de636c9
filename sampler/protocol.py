"""What the daemon and the sampler's process say to each other.

The daemon runs `python -m stackreel.sampler` and writes msgpack arrays to its standard input: a
Command, then the fields of the tuple of that name. Only DRAIN is answered, in order, with one
Drained on standard output. The sampler ends when its input closes.
"""

from enum import StrEnum
from typing import Any, NamedTuple

# The owner of root's processes, and of those that are setuid or not dumpable.
ADMINS = 0


class Command(StrEnum):
    ENROLL = "enroll"
    REPLAN = "replan"
    DISENROLL = "disenroll"
    DRAIN = "drain"


class Plan(NamedTuple):
    """How to sample. Processes with equal plans share their ticks."""

    rate: float
    exact: bool
    max_running_threads: int  # 0 is no limit
    max_waiting_threads: int
    max_frames: int
    budget: float  # share of one core for all plans of this account; 0 is no limit
    account: str  # "" for continuous recording, which also pays for the daemon


class Enroll(NamedTuple):
    key: int  # never used twice in a chunk; a process that ran exec gets a new one
    pid: int
    start_time: int  # field 22 of /proc/PID/stat, against pid reuse
    service: str
    program: str
    runtime: Any  # Runtime.to_wire()
    plan: Plan


class Replan(NamedTuple):
    key: int
    plan: Plan


class Disenroll(NamedTuple):
    key: int


class Drain(NamedTuple):
    """Asks for everything sampled up to now."""

    fresh: list[int]  # owners whose records will begin a chunk, and so must define all that they use
    daemon_cpu: float  # seconds that the daemon has used so far, to charge to the budget
    tasks: list[int]  # processes whose asyncio tasks are to be listed before the answer


class Report(NamedTuple):
    """One enrolled process since the previous drain."""

    key: int
    owner: int
    rate: float  # asked for, less what the budget took
    ticks: int
    missed: int
    cpu: int  # microseconds
    threads: int
    ended: bool  # it exited or ran exec, or could not be enrolled; the sampler has let go of it
    problem: str  # why it is not sampled as planned, with the remedy; "" if it is
    waiting_rate: float = 0  # at which waiting threads are looked at; below `rate` if the budget is short


class Drained(NamedTuple):
    records: list[tuple[int, bytes]]  # an owner, and its packed records in a row
    reports: list[Report]
    full: list[int]  # owners whose definitions take so much memory that their chunk should end
    deadlocks: list[tuple[int, str]]  # a process key and a description, once for each deadlock
    stalls: list[tuple[int, int]]  # a process key, and its event loop's longest block in microseconds
