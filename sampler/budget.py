"""Keeping the CPU that sampling takes within a budget, by lowering rates."""

import math
from collections.abc import Iterable
from typing import NamedTuple

# Below this rate only waiting threads are sampled less often, until they are down to the next.
_CPU_RATE, _WAITING_RATE = 20.0, 1.5
_AIM = 0.82  # of the budget, which leaves room for noise and for closing chunks
_TOLERANCE = (0.75, 0.88)
_HOG_COST = 0.005  # seconds a tick


class Pace(NamedTuple):
    rate: float
    round_length: float = 1.0  # ticks from one look at waiting threads to the next


def _handicap(tick_cost: float) -> int:
    """A process whose ticks cost far more than usual gives way first. Powers of two keep rates few."""
    return 1 << int(tick_cost / _HOG_COST).bit_length()


class Throttle:
    """The share of its planned rate that each process of one account gets."""

    def __init__(self) -> None:
        self._scale = math.inf
        self._share = 0.0

    def adjust(self, used: float, budget: float, tick_costs: Iterable[float]) -> None:
        """Both are shares of one core. One costly second, as at an enrollment, counts only partly."""
        self._share = (self._share + used) / 2 if self._share else min(used, budget)
        load, unthrottled = self._share / budget, max(map(_handicap, tick_costs))
        if load > _TOLERANCE[1] or (load < _TOLERANCE[0] and self._scale < math.inf):
            before = min(self._scale, unthrottled)
            after = max(before * min(max(_AIM / max(load, 0.01), 0.1), 1.5), 0.0001)
            self._share *= min(after, unthrottled) / before
            self._scale = after if after < unthrottled else math.inf

    def pace(self, planned: float, tick_cost: float) -> Pace:
        handicap = _handicap(tick_cost)
        fair = planned * self._scale / handicap
        if fair >= planned:
            return Pace(planned)
        if fair < 1 and handicap > 1:
            return Pace(max(2.0 ** math.floor(math.log2(fair)), 1 / 8))
        if fair >= _CPU_RATE or handicap > 1:
            return Pace(float(int(fair)))
        rate = min(planned, _CPU_RATE, max(1.0, float(int(_CPU_RATE * fair / _WAITING_RATE))))
        return Pace(rate, max(1.0, min(rate / fair, _CPU_RATE / _WAITING_RATE)))
