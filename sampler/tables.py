"""The definitions of one owner's open chunk: each string, frame, stack and state gets its number once."""

from collections.abc import Iterable, Iterator

from stackreel.sampler.records import Frame, Kind, State

_FULL_AT = 30_000  # entries, at about 130 bytes each


class Tables:
    def __init__(self) -> None:
        self.processes: set[int] = set()  # those that the chunk has met
        self._strings = {"": 0}
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[int, int] = {}
        self._states: dict[State, int] = {}
        self._new_strings: list[str] = []
        self._new_frames: list[int] = []
        self._new_stacks: list[int] = []
        self._new_states: list[State] = []
        self._text_size = 0

    @property
    def is_full(self) -> bool:
        entries = len(self._stacks) + 2 * (len(self._frames) + len(self._states) + len(self._strings))
        return entries + self._text_size // 128 > _FULL_AT

    def string(self, text: str) -> int:
        if (number := self._strings.get(text)) is None:
            number = self._strings[text] = len(self._strings)
            self._new_strings.append(text)
            self._text_size += len(text)
        return number

    def frame(self, frame: Frame) -> int:
        if (number := self._frames.get(frame)) is None:
            number = self._frames[frame] = len(self._frames)
            self._new_frames += (
                self.string(frame.name),
                self.string(frame.file),
                frame.line,
                frame.first_line,
            )
        return number

    def state(self, state: State) -> int:
        if (number := self._states.get(state)) is None:
            number = self._states[state] = len(self._states)
            self._new_states.append(state)
        return number

    def stack(self, frames: Iterable[Frame]) -> int:
        return self.extend([0], frames)

    def extend(self, path: list[int], frames: Iterable[Frame]) -> int:
        """`path` holds a stack's number after those of its prefixes. Adds frames, and returns the last."""
        stacks, numbers, parent = self._stacks, self._frames, path[-1]
        for frame in frames:
            key = (numbers.get(frame) or self.frame(frame)) << 28 | parent
            if (number := stacks.get(key)) is None:
                number = stacks[key] = len(stacks) + 1
                self._new_stacks += (number - parent, key >> 28)
            path.append(parent := number)
        return parent

    def take_definitions(self) -> Iterator[tuple[Kind, int, object]]:
        """Records for all that was numbered since the last call."""
        for kind, total, items, width in (
            (Kind.STRINGS, len(self._strings), self._new_strings, 1),
            (Kind.FRAMES, len(self._frames), self._new_frames, 4),
            (Kind.STACKS, len(self._stacks) + 1, self._new_stacks, 2),
            (Kind.STATES, len(self._states), self._new_states, 1),
        ):
            if items:
                yield kind, total - len(items) // width, items.copy()
                items.clear()
