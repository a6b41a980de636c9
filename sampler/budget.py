"""Keeping the CPU that sampling takes within a budget, by lowering rates."""

import math
from collections.abc import Iterable

MIN_RATE = 1.0
_AIM = 0.87  # of the budget, which leaves room for noise and for closing chunks
_TOLERANCE = (0.78, 0.94)
_HOG_COST = 0.002  # seconds a tick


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

    def rate(self, planned: float, tick_cost: float) -> float:
        scale = self._scale / _handicap(tick_cost)
        return planned if scale >= 1 else min(planned, max(float(int(planned * scale)), MIN_RATE))
