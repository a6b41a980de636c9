"""A token bucket."""

import time


class Allowance:
    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._full_at = 0.0

    def take(self) -> bool:
        """Takes one if there is one."""
        if self.reserve() > 0:
            self._full_at -= 1 / self._per_second
            return False
        return True

    def reserve(self) -> float:
        """Takes one, and returns the seconds to wait before using it."""
        now = time.monotonic()
        self._full_at = max(self._full_at, now) + 1 / self._per_second
        return max(0.0, self._full_at - now - self._burst / self._per_second - 1e-6)
