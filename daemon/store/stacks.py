"""One table of stacks for a whole query, so that equal stacks from any chunks have the same number."""

from collections.abc import Iterable

from stackreel.sampler.records import CUT, Frame

DAMAGED = Frame("[damaged]")  # its definition was in a part of the chunk that is lost
UNSAMPLED = Frame("[unsampled]")  # CPU time that the kernel counted and no sample explains
NO_PYTHON = Frame("[no Python frames]")

# About 250 MB. A stack that is new after that is its longest known beginning and [cut].
MAX_STACKS = 2_000_000


class Stacks:
    """A tree of frames. Stack 0 is empty, and a stack's number is higher than its parent's."""

    def __init__(self) -> None:
        self.frame_table: list[Frame] = [NO_PYTHON]
        self.parents = [0]
        self.leaves = [0]  # indices into `frame_table`
        self._frame_numbers = {NO_PYTHON: 0}
        self._children: dict[int, int] = {}
        self._cut = self.frame_number(CUT)

    def frame_number(self, frame: Frame) -> int:
        number = self._frame_numbers.setdefault(frame, len(self.frame_table))
        if number == len(self.frame_table):
            self.frame_table.append(frame)
        return number

    def child(self, parent: int, frame_number: int) -> int:
        key = parent << 32 | frame_number
        if stack := self._children.get(key):
            return stack
        stack = len(self.parents)
        if stack >= MAX_STACKS:
            if self.leaves[parent] == self._cut:
                return parent
            if frame_number != self._cut:
                return self.child(parent, self._cut)
        self._children[key] = stack
        self.parents.append(parent)
        self.leaves.append(frame_number)
        return stack

    def add(self, frames: Iterable[Frame], parent: int = 0) -> int:
        for frame in frames:
            parent = self.child(parent, self.frame_number(frame))
        return parent

    def leaf(self, stack: int) -> Frame:
        return self.frame_table[self.leaves[stack]]

    def path(self, stack: int) -> list[int]:
        """The stack and each of its beginnings, shortest first."""
        path = []
        while stack:
            path.append(stack)
            stack = self.parents[stack]
        return path[::-1]

    def frames(self, stack: int) -> list[Frame]:
        """Root first."""
        return [self.frame_table[self.leaves[node]] for node in self.path(stack)]
