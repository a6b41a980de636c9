"""Copying one thread's frames, thread state and GIL in a single system call (3.11+)."""

import struct
from collections.abc import Sequence

from stackreel.sampler.cpython.interpreter import Interpreter
from stackreel.sampler.linux.memory import LANDING, Range, Unreadable, pack_ranges, read_packed

# A copy goes this far past the top of the stack, which may have moved by the time that it is read.
_HEADROOM = 1024
_MIN_HEADROOM = 256
_CHUNK_SIZE = 16 << 10
_MAX_CHUNK_COPY = 64 << 10
_MAX_CHUNKS_FOLLOWED = 16384
_MAX_CHUNKS_COPIED = 24  # at each end of the stack
GENERATOR_COPY = 384  # the header, and the locals and value stack of most
_MAX_GENERATORS = 512
_REMEMBERED_GENERATORS = 2
_ATTEMPTS = 4

# The fields of a copy's status. EPOCH means nothing unless the interpreter counts code objects.
EXC_INFO, CONTEXT_VERSION, CHUNK, TOP, COLLECTING, HOLDER, LOCKED, SWITCHES, EPOCH = range(9)
Status = tuple[int, ...]


class Aim:
    """Which ranges a copy holds, and where in the copy each lies."""

    __slots__ = (
        "chunk",
        "chunks",
        "generators",
        "highest_top",
        "no_generator",
        "size",
        "status_at",
        "vector",
    )

    def __init__(
        self, copier: "Copier", chunks: Sequence[Range | None], generators: Sequence[int], newest_size: int
    ) -> None:
        interpreter = copier.interpreter
        # Each is a start and an end in the copy, and the address that the start stands for.
        # None stands for chunks that were left out.
        self.chunks: list[tuple[int, int, int] | None] = []
        self.generators: dict[int, int] = {}  # the address of a generator's frame: where that lies
        self.chunk = self.highest_top = 0
        self.no_generator = copier.no_generator
        ranges, size = [], 0
        for chunk in chunks:
            self.chunks.append(chunk and (size, size + chunk[1], chunk[0]))
            if chunk:
                ranges.append(chunk)
                size += chunk[1]
                self.chunk = chunk[0]
                self.highest_top = sum(chunk) - (_MIN_HEADROOM if chunk[1] < newest_size else 0)
        for address in generators:
            self.generators[address + interpreter.layout.gen_iframe] = size + interpreter.layout.gen_iframe
            ranges.append((address, GENERATOR_COPY))
            size += GENERATOR_COPY
        self.status_at = size
        ranges += interpreter.status_ranges(copier.state)
        size += interpreter.status.size
        if generators:  # a second look at exc_info, as evidence that a generator runs for long
            ranges.append((copier.state + interpreter.layout.thread_exc_info, 8))
            size += 8
        self.size = size
        self.vector = pack_ranges(ranges)


Copy = tuple[bytes, Aim, Status]


class Copier:
    """Aims at what the stack needed last time, and aims again when that no longer covers it."""

    __slots__ = (
        "_chain",
        "_chunks",
        "_generators",
        "_generators_ran",
        "_last_outermost",
        "_newest_size",
        "_pid",
        "_unpack",
        "aim",
        "interpreter",
        "no_generator",
        "state",
    )

    def __init__(self, interpreter: Interpreter, state: int) -> None:
        self.interpreter = interpreter
        self.state = state
        self.no_generator = state + interpreter.layout.thread_exc_state  # exc_info while none runs
        self._chain: list[Range] = []  # chunks with their used sizes, oldest first
        self._chunks: list[Range | None] = []
        self._newest_size = 0
        self._generators: list[int] = []  # most recently seen first
        self._generators_ran = False
        self._last_outermost = 0
        self._pid = interpreter.memory.pid
        self._unpack = interpreter.status.unpack_from
        self.aim = Aim(self, [], [], 0)

    def take(self) -> Copy:
        """Raises Unreadable if the thread state is gone, or its stack cannot be followed."""
        attempts = _ATTEMPTS
        while attempts:
            attempts -= 1
            aim = self.aim
            if read_packed(self._pid, aim.vector) != aim.size:
                self._forget()
                continue
            status = self._unpack(LANDING, aim.status_at)
            if (
                status[CHUNK] != aim.chunk
                or status[TOP] > aim.highest_top
                or (self._chain and self._older_chunks_moved())
            ):
                self._aim_at_chunks(status[CHUNK], status[TOP])
            elif status[EXC_INFO] == self.no_generator:
                return LANDING[: aim.size], aim, status
            else:
                return self._with_generators((LANDING[: aim.size], aim, status))
        raise Unreadable("the stack moved faster than it could be followed")

    def slim_down(self) -> None:
        """Stops copying generators that have not run since the last call, as each range costs time."""
        if not self._generators_ran:
            self._forget_generators()
        self._generators_ran = False

    def _forget_generators(self) -> None:
        if self._generators:
            self._generators = []
            self._aim()

    def _forget(self) -> None:
        self._chain, self._chunks, self._generators = [], [], []
        self._aim()

    def _aim(self) -> None:
        self.aim = Aim(self, self._chunks, self._generators, self._newest_size)

    def _older_chunks_moved(self) -> bool:
        """A freed chunk's address soon comes back, perhaps at another depth."""
        header, previous = self.interpreter.chunk_header, 0
        for chunk in self.aim.chunks:
            if chunk is None:
                previous = -1
                continue
            start, end, address = chunk
            link, _, used = header.unpack_from(LANDING, start)
            if previous not in (link, -1) or (
                address != self.aim.chunk and min(header.size + 8 * used, _MAX_CHUNK_COPY) != end - start
            ):
                self._chain = []
                return True
            previous = address
        return False

    def _aim_at_chunks(self, newest: int, top: int) -> None:
        self._chunks = []
        if newest:
            interpreter = self.interpreter
            header = interpreter.chunk_header
            try:
                older, self._newest_size, _ = header.unpack(interpreter.memory.read(newest, header.size))
                self._follow(older)
            except Unreadable:  # it was freed meanwhile
                self._forget()
                return
            self._newest_size = min(self._newest_size, _MAX_CHUNK_COPY)
            chain: list[Range | None] = [*self._chain, (newest, self._newest_size)]
            if top > newest:
                chain[-1] = (newest, min(top - newest + _HEADROOM & ~255, self._newest_size))
            ends = min(interpreter.max_frames * 128 // _CHUNK_SIZE + 2, _MAX_CHUNKS_COPIED)
            if len(self._chain) >= _MAX_CHUNKS_FOLLOWED:
                chain[:-ends] = [None]
            elif len(chain) > 2 * ends:
                chain[ends:-ends] = [None]
            self._chunks = chain
        self._aim()
        if top > self.aim.highest_top and top - newest >= _MAX_CHUNK_COPY:
            self.aim.highest_top = top  # one giant frame, of which the start is enough

    def _follow(self, address: int) -> None:
        """Brings the chain of older chunks up to date, reading only as far down as it has changed."""
        header, memory = self.interpreter.chunk_header, self.interpreter.memory
        known = {chunk: depth for depth, chunk in enumerate(self._chain)}
        newer: list[Range] = []
        depth = 0
        while address and len(newer) < _MAX_CHUNKS_FOLLOWED:
            older, _, used = header.unpack(memory.read(address, header.size))
            chunk = (address, min(header.size + 8 * used, _MAX_CHUNK_COPY))
            if known.get(chunk) and self._chain[known[chunk] - 1][0] == older:
                depth = known[chunk] + 1
                break
            newer.append(chunk)
            address = older
        self._chain[depth:] = reversed(newer)

    def _with_generators(self, copy: Copy) -> Copy:
        """Generators keep their frames on the heap. If the copy lacks one that runs, tries once more."""
        data, aim, status = copy
        self._generators_ran = True
        layout, memory = self.interpreter.layout, self.interpreter.memory
        to_frame = layout.gen_iframe - layout.gen_exc_state
        link = layout.exc_previous_item
        item, running, unknown = status[EXC_INFO], list[int](), False
        try:
            while item and item != self.no_generator and len(running) < _MAX_GENERATORS:
                running.append(item - layout.gen_exc_state)
                if at := aim.generators.get(item + to_frame):
                    (item,) = struct.unpack_from("Q", data, at - to_frame + link)
                else:
                    item, unknown = memory.word(item + link), True
        except Unreadable:
            running.pop()
        if not unknown:
            return copy
        others = [address for address in self._generators if address not in running]
        self._generators = running + others[:_REMEMBERED_GENERATORS]
        self._aim()
        aim = self.aim
        if read_packed(self._pid, aim.vector) != aim.size:
            self._forget_generators()
            return copy
        later = self._unpack(LANDING, aim.status_at)
        if len(running) > _REMEMBERED_GENERATORS + 1 and running[-1] != self._last_outermost:
            self._last_outermost = running[-1]
            self._forget_generators()  # a server's next sample is of another task
        # Taking the later copy whatever it shows would move time from generators to their callers.
        if (
            later[EXC_INFO] != self.no_generator
            and later[CHUNK] == aim.chunk
            and later[TOP] <= aim.highest_top
        ):
            return LANDING[: aim.size], aim, later
        return copy
