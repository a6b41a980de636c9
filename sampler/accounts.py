"""Charging the sampler's CPU to the accounts that its targets belong to."""

import time
from collections import defaultdict
from collections.abc import Iterable

from stackreel.sampler.budget import Pace, Throttle
from stackreel.sampler.target import Target

_PERIOD = 0.9  # seconds


class Accounts:
    def __init__(self) -> None:
        self._throttles: dict[str, Throttle] = defaultdict(Throttle)
        self._mark = (time.monotonic(), time.process_time(), 0.0)
        self._drain_costs: list[float] = []

    def pace(self, target: Target) -> Pace:
        plan = target.plan
        if not plan.budget:
            return Pace(plan.rate)
        return self._throttles[plan.account].pace(plan.rate, target.full_tick_cost)

    def charge(self, targets: Iterable[Target], drain_cost: float, daemon_cpu: float) -> bool:
        """Called after each drain. True if paces may have changed."""
        self._drain_costs.append(drain_cost)
        then, own_before, daemon_before = self._mark
        now, own = time.monotonic(), time.process_time()
        if (seconds := now - then) < _PERIOD:
            return False
        self._mark = (now, own, daemon_cpu)
        # Drains beyond one a second were asked for by queries, and must not cost the recording its rate.
        drains, self._drain_costs = self._drain_costs, []
        spent = own - own_before - sum(drains) * max(0.0, 1 - seconds / len(drains))

        accounts: dict[str, list[Target]] = defaultdict(list)
        for target in targets:
            accounts[target.plan.account].append(target)
        weights = {
            name: sum((target.tick_cost + 1e-6) * target.pace.rate for target in owned)
            for name, owned in accounts.items()
        }
        for name, owned in accounts.items():
            if budget := owned[0].plan.budget:
                used = spent / seconds * weights[name] / sum(weights.values())
                if not name:  # capped, since a lower rate does not make the daemon cheaper
                    used += min((daemon_cpu - daemon_before) / seconds, budget / 3)
                self._throttles[name].adjust(used, budget, [target.full_tick_cost for target in owned])
        return True
