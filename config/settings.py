"""The types of the settings. Default values are in default.toml, and docs/settings.md explains each key."""

from typing import Annotated, Literal

from msgspec import Meta

from stackreel.config.fields import Count, Location, Rate, Section, Text
from stackreel.config.push import Push
from stackreel.config.triggers import Incidents, Trigger
from stackreel.config.units import Duration, Share, Size


class DaemonSettings(Section, frozen=True):
    socket: Location
    admin_group: str


class Storage(Section, frozen=True):
    directory: Location
    max_age: Duration
    max_size: Size
    chunk_duration: Duration

    def __post_init__(self) -> None:
        if self.max_size < 100_000:
            raise ValueError(f'expected max_size of at least "100KB", got "{self.max_size}"')
        if self.chunk_duration < 1:
            raise ValueError(f'expected chunk_duration of at least "1s", got "{self.chunk_duration}"')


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
    triggers: tuple[Trigger, ...] = ()
    incidents: Incidents = Incidents()
    push: Push | None = None
