"""When to tick. Time is cut into slots, and each slot has one tick, at a random moment in it.

So ticks never lock onto periodic work, and each stands for exactly one slot, known before looking.
"""

import itertools
import random

# Drawn once, since drawing is slow with cold caches. A prime count fits no period of a target.
_JITTER = [random.random() for _ in range(1021)]


class Cadence:
    def __init__(self, interval: int, start: int) -> None:
        self.interval = interval  # nanoseconds
        self.ticks = 0  # taken so far
        self.slot = start  # when the slot of the next tick begins
        self.missed: list[tuple[int, int]] = []  # a tick, and the slots that had none just before it
        self._offsets = itertools.cycle([int(share * interval) for share in _JITTER])
        self.due = start + next(self._offsets)

    def advance(self, now: int) -> int:
        """Numbers the tick to take now. Slots that have been over for a slot's time are missed."""
        tick, interval = self.ticks, self.interval
        if now - self.slot >= 2 * interval:
            late = (now - self.slot) // interval
            self.missed.append((tick, late))
            self.slot += late * interval
        self.ticks = tick + 1
        self.slot += interval
        self.due = self.slot + next(self._offsets)
        return tick

    def slot_of(self, tick: int) -> int:
        """When the slot of a tick to come begins."""
        return self.slot + (tick - self.ticks) * self.interval

    def pass_proved(self, now: int, limit: int) -> None:
        """Counts the ticks that fell due by now as taken, up to tick `limit`: nothing changed meanwhile."""
        count = min((now - self.slot) // self.interval, limit - self.ticks)
        if count > 0:
            self.ticks += count
            self.slot += count * self.interval
            self.due = self.slot + next(self._offsets)
        if self.due < now and self.ticks < limit:
            self.advance(now)

    def missed_since(self, first_tick: int) -> list[int]:
        """As `Samples.missed` has them."""
        return [n for tick, slots in self.missed if tick >= first_tick for n in (tick - first_tick, slots)]

    def forget_before(self, tick: int) -> None:
        self.missed = [entry for entry in self.missed if entry[0] >= tick]
