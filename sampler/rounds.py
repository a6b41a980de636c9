"""Sampling waiting threads at fewer ticks than running ones, when the budget is short.

Finding which of a pool's threads have changed is most of what a tick costs. So only the first tick of
a round looks for them. A wait seen then stands for the whole round, unless a later look proves it unchanged.
"""

import random
from collections.abc import Iterable

from stackreel.sampler.thread import SKIPPED, Thread


class Rounds:
    def __init__(self, interval: int) -> None:
        self.length = 1.0  # in ticks, on average
        self.next = 0  # the tick that begins the next round
        self.first = -1  # of the open round; -1 while each tick is a round
        self._microseconds = interval // 1000
        self._boosts: list[tuple[Thread, int]] = []  # for each tick of the round after its first

    def begin(self, tick: int, stand_ins: list[tuple[Thread, int]]) -> None:
        """The length is drawn before looking, and varies so that rounds never lock onto periodic work."""
        self.first, self.next = tick, tick + round(self.length * random.uniform(0.7, 1.3))
        self._boosts = stand_ins

    def leave(self, thread: Thread, tick: int) -> None:
        """The thread has run since the round began, and nobody saw when its wait ended."""
        if thread.wait and thread.state and thread.state is not SKIPPED and thread.state_tick <= self.first:
            self._boosts.append((thread, self._microseconds))
            thread.state_tick = tick
            if tick > self.first + 1:
                thread.skip(self.first + 1)

    def end(self, tick: int, changed: Iterable[Thread]) -> None:
        for thread in changed:
            self.leave(thread, tick)
        if later_ticks := tick - self.first - 1:
            for thread, boost in self._boosts:
                thread.boosts.append((self.first, boost * later_ticks))
        self.first, self.next, self._boosts = -1, 0, []
