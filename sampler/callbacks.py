"""How long event loops' callbacks take, as it happens. Triggers need that; `stalls` reads the records."""

from collections.abc import Sequence

from stackreel.sampler.records import Frame, State


class CallbackTimer:
    """Follows one thread. Times are microseconds."""

    __slots__ = ("_longest", "_since")

    def __init__(self) -> None:
        self._since = self._longest = 0

    def turn(self, time: int, state: State, frames: Sequence[Frame]) -> None:
        self._longest = self.take_longest(time)
        self._since = time if state.task or any(frame.name == "Handle._run" for frame in frames) else 0

    def take_longest(self, time: int) -> int:
        """Since the last call, with the callback that still runs."""
        longest, self._longest = self._longest, 0
        return max(longest, time - self._since) if self._since else longest
