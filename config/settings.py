"""The types of the settings. Default values are in default.toml, and docs/settings.md explains each key."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stackreel.config.units import MAX_RATE, Duration, Share, Size

Rate = Annotated[float, Meta(ge=1, le=MAX_RATE)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Text = Annotated[str, Meta(min_length=1)]


class Location(str):
    """An absolute path. In a file it may begin with `~`, or be relative to that file."""


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class DaemonSettings(Section, frozen=True):
    socket: Location
    admin_group: str


class Storage(Section, frozen=True):
    directory: Location
    max_age: Duration
    max_size: Size
    chunk_duration: Duration


class Sampling(Section, frozen=True):
    rate: Rate
    cpu_budget: Share
    transition: Literal["validate", "block"]
    max_running_threads: Count
    max_waiting_threads: Count
    max_frames: Annotated[int, Meta(ge=8, le=65_536)]


class TraceLimits(Section, frozen=True):
    max_rate: Rate
    max_duration: Duration
    max_count: Count
    cpu_budget: Share


class Target(Section, frozen=True, omit_defaults=True):
    """Matches a process that meets every condition given, and its descendants."""

    service: Text | None = None
    command: Text | None = None
    pid: Annotated[int, Meta(ge=1)] | None = None
    parent: Annotated[int, Meta(ge=1)] | None = None
    unit: Text | None = None
    cgroup: Text | None = None
    user: Text | int | None = None

    def __post_init__(self) -> None:
        if not (self.command or self.pid or self.parent or self.unit or self.cgroup) and self.user is None:
            raise ValueError("expected at least one of command, pid, parent, unit, cgroup and user")


class Settings(Section, frozen=True, omit_defaults=True):
    daemon: DaemonSettings
    storage: Storage
    sampling: Sampling
    traces: TraceLimits
    targets: tuple[Target, ...] = ()
