"""The shapes of the answers of `status`, `ps` and the trace methods. Times are microseconds since 1970."""

from typing import TypedDict


class ProcessInfo(TypedDict):
    pid: int
    service: str
    program: str
    python: str
    owner: int
    since: int
    threads: int
    cores: float | None  # lately; None in its first second
    rate: float | None  # ticks a second that were taken lately
    waiting_rate: float | None  # for waiting threads; lower than `rate` while the budget is short
    planned_rate: float
    exact: bool
    missed: int  # ticks, since it was enrolled
    problem: str


class Uncovered(TypedDict):
    pid: int
    program: str
    problem: str  # the cause and the remedy


class GapInfo(TypedDict):
    start: int
    end: int
    reason: str


class StoreInfo(TypedDict):
    directory: str
    size: int  # of the caller's part
    max_size: int
    max_age: float
    problem: str


class Status(TypedDict):
    pid: int
    sampler_pid: int | None
    sampler_restarts: int
    started: int
    admin: bool
    settings_file: str | None
    settings_problem: str  # why the latest reload was refused
    push_problem: str
    cores: float | None  # of the daemon and the sampler, lately; None just after its start
    cpu_budget: float
    memory: int  # bytes of PSS
    rate: float  # in the settings
    rate_reached: float | None
    lowest_waiting_rate: float | None  # where the budget has waiting threads sampled at fewer ticks
    processes: int
    services: int
    missed: int
    traces: int
    store: StoreInfo
    gaps: list[GapInfo]
    uncovered: list[Uncovered]


class TraceInfo(TypedDict):
    name: str
    uid: int
    service: str
    pids: list[int]
    start: int
    end: int
    rate: float
    exact: bool
    calls: str  # "all", "ring", "long" or ""
    locks: bool
    running: bool
    problems: list[str]
