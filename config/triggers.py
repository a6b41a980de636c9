"""[[triggers]] and [incidents]. docs/triggers.md explains each key."""

import re

from msgspec import field

from stackreel.config.fields import Rate, Section, Text
from stackreel.config.units import Duration, Share, Size


class Trigger(Section, frozen=True):
    name: Text | None = None
    service: Text = "*"
    cpu: Share | None = None
    lasting: Duration = field(default=Duration(30), name="for")
    stall: Duration | None = None
    deadlock: bool = False
    before: Duration = Duration(300)
    duration: Duration = Duration(30)
    rate: Rate | None = None
    cooldown: Duration = Duration(600)

    def __post_init__(self) -> None:
        if (self.cpu is not None) + (self.stall is not None) + self.deadlock != 1:
            raise ValueError('expected exactly one of cpu = "80%", stall = "500ms" and deadlock = true')
        if self.name and not re.fullmatch(r"\w[\w-]{0,23}", self.name, re.ASCII):
            raise ValueError("expected a name of at most 24 letters, digits, - and _")

    @property
    def title(self) -> str:
        return self.name or ("deadlock" if self.deadlock else "stall" if self.stall else "cpu")


class Incidents(Section, frozen=True):
    max_size: Size = Size(256 << 20)
