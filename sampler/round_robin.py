"""Choosing whose turn it is when a tick may visit only some threads."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Cursor(Generic[T]):
    """Goes round the threads in the order in which they were found.

    It remembers a place in that order and not a thread, so it resumes in the right place even when the
    thread that it visited last has gone, or is of the other kind for now.
    """

    def __init__(self, place_of: Callable[[T], int]) -> None:
        self._place_of = place_of
        self._last = -1

    def choose(self, candidates: Sequence[T], limit: int) -> tuple[list[T], list[T]]:
        """Those to visit, and those to skip. It wraps at the end, and never comes round to one twice."""
        ordered = sorted(candidates, key=self._place_of)
        start = bisect_right(ordered, self._last, key=self._place_of)
        ordered = ordered[start:] + ordered[:start]
        chosen, skipped = ordered[:limit], ordered[limit:]
        if chosen:
            self._last = self._place_of(chosen[-1])
        return chosen, skipped
