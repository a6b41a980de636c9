"""Types for options that take a duration or a rate."""

from collections.abc import Callable
from typing import Any

import click

from stackreel.config.units import Duration, parse_rate


class _Quantity(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[object], float]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return float(self._parse(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = _Quantity("duration", Duration.parse)
RATE = _Quantity("hz", parse_rate)
