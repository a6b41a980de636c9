"""Keeping the CPU that sampling takes within a budget, by lowering rates."""

MIN_RATE = 1.0
_AIM = 0.85  # of the budget, which leaves room for noise and for closing chunks
_TOLERANCE = (0.7, 0.93)
_HOG_COST = 0.001  # seconds a tick


class Throttle:
    """The share of its planned rate that each process of one account gets."""

    def __init__(self) -> None:
        self.scale = 1.0
        self._share = 0.0

    def adjust(self, used: float, budget: float) -> None:
        """Both are shares of one core. One costly second, as at an enrollment, counts only partly."""
        self._share = (self._share + used) / 2 if self._share else min(used, budget)
        load = self._share / budget
        if load > _TOLERANCE[1] or (load < _TOLERANCE[0] and self.scale < 1):
            change = min(max(_AIM / max(load, 0.01), 0.3), 1.5)
            scale = min(max(self.scale * change, 0.001), 1.0)
            self._share *= scale / self.scale
            self.scale = scale

    def rate(self, planned: float, tick_cost: float) -> float:
        """While the budget is short, a process whose ticks cost far more than usual gives way first."""
        rate = planned * self.scale
        while self.scale < 1 and tick_cost > _HOG_COST:
            rate, tick_cost = rate / 2, tick_cost / 2
        return planned if rate == planned else min(planned, max(float(round(rate)), MIN_RATE))
