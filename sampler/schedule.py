"""Which targets tick together, and the ticking itself."""

import time
import traceback

from stackreel.sampler.budget import Pace
from stackreel.sampler.cadence import Cadence
from stackreel.sampler.rest import Bell
from stackreel.sampler.target import GONE, Target

_TIMED_EVERY = 13  # ticks
_MANY_RESTING = 4  # targets, from which on asking the bell is cheaper than asking each
_NEVER = 1 << 62


class Group(Cadence):
    """The targets of one rate share one wake-up for each tick."""

    def __init__(self, interval: int, start: int, progress: memoryview, bell: Bell) -> None:
        super().__init__(interval, start)
        self.targets: list[Target] = []
        self.joining: list[Target] = []
        self._progress, self._bell = progress, bell
        # These three stand for as long as the bell has no news.
        self._awake: list[Target] = []
        self._passes_over = False  # the others
        self._next_look = 0  # at a target that rests
        self._news = -1

    def tick(self, now: int) -> None:
        if self.joining:
            self._admit()
        number, progress, bell = self.advance(now), self._progress, self._bell
        if self._passes_over:
            bell.listen(0)
        usual = number < self._next_look and bell.news == self._news
        timed = number % _TIMED_EVERY == 1 or self.interval > 100_000_000
        for target in self._awake if usual and self._passes_over else self.targets:
            progress[0] = target.key
            try:
                if timed:
                    start = time.thread_time()
                    target.ticker.tick(number)
                    target.tick_cost += (time.thread_time() - start - target.tick_cost) / 8
                else:
                    target.ticker.tick(number)
            except Exception as error:
                self.leave(target)
                fail(target, error)
        progress[0] = 0
        if not usual or bell.news != self._news:
            self._awake = [target for target in self.targets if not target.ticker.rests_until]
            self._passes_over = len(self.targets) - len(self._awake) >= _MANY_RESTING
            self._next_look = min([target.ticker.rests_until or _NEVER for target in self.targets], default=0)
            self._news = bell.news

    def rests_until(self) -> int:
        """The first tick at which a target has to be looked at, if all rest; else 0."""
        return 0 if self._awake or self.joining or self._bell.news != self._news else self._next_look

    def leave(self, target: Target) -> None:
        # New lists, since a tick may be going through the old ones.
        self.targets = [other for other in self.targets if other is not target]
        self.joining = [other for other in self.joining if other is not target]
        self._awake = [other for other in self._awake if other is not target]
        self._news = -1

    def _admit(self) -> None:
        """A target that comes from another rate waits for a slot that begins after its last one there."""
        for target in self.joining:
            if target.recorded_until <= self.slot:
                self.leave(target)
                try:
                    target.join(self)
                except GONE as error:
                    fail(target, error)
                else:
                    self.targets.append(target)


def fail(target: Target, error: Exception) -> None:
    """Whatever one target's memory leads to, the others are still sampled."""
    if not isinstance(error, GONE):
        traceback.print_exception(error)
    target.end(error)


class Schedule:
    def __init__(self, progress: memoryview, bell: Bell) -> None:
        self.groups: list[Group] = []
        self._progress, self._bell = progress, bell
        self._group_of: dict[Target, Group] = {}

    def place(self, target: Target, pace: Pace) -> None:
        """Has the target follow its plan at this pace from now on."""
        interval = round(1e6 / pace.rate) * 1000
        self.remove(target)
        target.pace = pace
        group = next((group for group in self.groups if group.interval == interval), None)
        if group is None:
            now = time.monotonic_ns()
            start = target.recorded_until if now - target.recorded_until < interval else now
            self.groups.append(group := Group(interval, -(-start // 1000) * 1000, self._progress, self._bell))
        group.joining.append(target)
        self._group_of[target] = group

    def remove(self, target: Target) -> None:
        if group := self._group_of.pop(target, None):
            target.close_slice()
            target.cadence = None
            group.leave(target)
        self.groups[:] = [group for group in self.groups if group.targets or group.joining]

    def tidy(self) -> None:
        for group in self.groups:
            group.forget_before(min((target.first_tick for target in group.targets), default=group.ticks))
