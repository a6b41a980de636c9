"""What the sections of the settings are made of."""

from typing import Annotated

from msgspec import Meta, Struct

from stackreel.config.units import MAX_RATE

Rate = Annotated[float, Meta(ge=1, le=MAX_RATE)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Text = Annotated[str, Meta(min_length=1)]


class Location(str):
    """An absolute path. In a file it may begin with `~`, or be relative to that file."""


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass
