"""Writes a closed chunk from decoded records, defining only the strings, frames and stacks that they use."""

from typing import Any

import zstandard

from stackreel.daemon.store.blocks import FORMAT, FRAME_SIZE, Clock, StoreKind, pack_block, pack_record
from stackreel.daemon.store.chunks import Memo, Process, Thread
from stackreel.daemon.store.stacks import Stacks
from stackreel.sampler.records import Frame, Kind, State


class ChunkWriter:
    """`string[text]`, `frame[frame]`, `state[state]` and `process[process]` give numbers in the new chunk."""

    def __init__(self, stacks: Stacks, header: dict[str, Any], identity: int) -> None:
        self.string: Memo[str, int] = Memo(self._define_string)
        self.frame: Memo[Frame, int] = Memo(self._define_frame)
        self.stack: Memo[int, int] = Memo(self._define_stack)  # from a number in `stacks`
        self.state: Memo[State, int] = Memo(self._define_state)
        self.process: Memo[Process, int] = Memo(self._define_process)
        self.string[""] = self.stack[0] = 0
        self._stacks = stacks
        self._identity = identity
        self._header = pack_record(StoreKind.CHUNK, header | {"format": FORMAT})
        self._new: dict[Kind, tuple[int, list[Any]]] = {}
        self._threads: dict[tuple[Process, int], Thread] = {}
        self._records: list[bytes] = []
        self._blocks = bytearray()
        self._frames: list[bytes] = []
        self._compressor = zstandard.ZstdCompressor(6, write_checksum=True)

    def add(self, kind: str, *fields: Any) -> None:
        self._records.append(pack_record(kind, *fields))

    def name_thread(self, thread: Thread) -> None:
        if self._threads.get(thread.key) != thread:
            self._threads[thread.key] = thread
            self.add(Kind.THREADS, self.process[thread.process], [thread[1:]])

    def end_block(self, clock: Clock) -> None:
        if not self._records:
            return
        definitions = [pack_record(kind, *new) for kind, new in self._new.items()]
        self._blocks += pack_block(
            clock, b"".join([self._header, *definitions, *self._records]), self._identity
        )
        self._header, self._new, self._records = b"", {}, []
        if len(self._blocks) >= FRAME_SIZE:
            self._end_frame()

    def finish(self) -> bytes:
        """The blocks that have ended; nothing if there are none."""
        if self._blocks:
            self._end_frame()
        return b"".join(self._frames)

    def _end_frame(self) -> None:
        self._frames.append(self._compressor.compress(self._blocks))
        self._blocks = bytearray()

    def _define(self, kind: Kind, number: int, *items: Any) -> int:
        self._new.setdefault(kind, (number, []))[1].extend(items)
        return number

    def _define_string(self, text: str) -> int:
        return self._define(Kind.STRINGS, len(self.string), text)

    def _define_frame(self, frame: Frame) -> int:
        name, file = self.string[frame.name], self.string[frame.file]
        return self._define(Kind.FRAMES, len(self.frame), name, file, frame.line, frame.first_line)

    def _define_state(self, state: State) -> int:
        return self._define(Kind.STATES, len(self.state), state)

    def _define_stack(self, stack: int) -> int:
        known, unknown = self.stack, []
        while stack not in known:
            unknown.append(stack)
            stack = self._stacks.parents[stack]
        parent = known[stack]
        for stack in reversed(unknown):
            frame = self.frame[self._stacks.leaf(stack)]
            parent = known[stack] = self._define(Kind.STACKS, len(known), len(known) - parent, frame)
        return parent

    def _define_process(self, process: Process) -> int:
        self.add(Kind.PROCESS, len(self.process) + 1, *process)
        return len(self.process) + 1
