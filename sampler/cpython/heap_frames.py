"""Copying and walking stacks whose frames are objects on the heap (3.8 to 3.10).

The chain is followed down from the thread state's current frame. A frame that returns meanwhile still
names its code and its caller, as its code object keeps it for the next call; only the lines are lost.
A generator that yields forgets its caller.
"""

import os
import struct
from collections.abc import Sequence

from stackreel.sampler.cpython.bytecode import ENTERS_C
from stackreel.sampler.cpython.code import heap_pointer
from stackreel.sampler.cpython.copier import Aim, Copier, Copy
from stackreel.sampler.cpython.interpreter import Interpreter
from stackreel.sampler.cpython.objects import word_at
from stackreel.sampler.cpython.walker import FOREVER, MOVING, Walker
from stackreel.sampler.linux.memory import LANDING, Unreadable, pack_ranges, read_packed
from stackreel.sampler.records import CUT

MAX_DEPTH = 1000  # the default recursion limit; one vectored read takes little more
_FRAME_COPY = 512  # the header, and the locals and value stack of most
_REMEMBERED = 16  # frames that are copied although the last stack lacked them
_SECOND_LOOKS = 2
_CURRENT_FRAME = 0  # of a status

# A copy's bytes are links in a row, root first. A link is a frame object with its address and the link's
# length in place of its reference count and type. One with address 0 stands for missing frames.
_LINK = struct.Struct("QQ")
_MISSING = _LINK.pack(0, _LINK.size)
Chain = dict[int, bytes]  # links by address, innermost first


class HeapCopier(Copier):
    __slots__ = ("_places", "_size", "_vector")

    def __init__(self, interpreter: Interpreter, state: int) -> None:
        super().__init__(interpreter, state)
        self._aim_at([])

    def take(self) -> Copy:
        chain, whole, status = self._look()
        links = [*chain.values()]
        if not whole:
            links = [*links, _MISSING] if len(links) >= MAX_DEPTH else self._mend(chain)
        return b"".join(reversed(links)), self.aim, status

    def _aim_at(self, frames: Sequence[int]) -> None:
        start = self.interpreter.status.size
        self._places = {address: start + _FRAME_COPY * n for n, address in enumerate(frames)}
        self._size = start + _FRAME_COPY * len(frames)
        self._vector = self.aim.vector + pack_ranges([(address, _FRAME_COPY) for address in frames])

    def _look(self) -> tuple[Chain, bool, tuple[int, ...]]:
        """The chain, whether it reaches the root, and the status."""
        layout, memory = self.interpreter.layout, self.interpreter.memory
        copied = read_packed(self._pid, self._vector)
        if copied < self.interpreter.status.size:
            raise Unreadable("the thread state is gone")
        data, status = LANDING[:copied], self._unpack(LANDING)
        if copied != self._size:
            self._aim_at([])
        frame_type, places = self.interpreter.objects.symbols["PyFrame_Type"], self._places
        chain: Chain = {}
        address, running, unknown = status[_CURRENT_FRAME], True, False
        while address and address not in chain and len(chain) < MAX_DEPTH:
            if at := places.get(address):
                frame = data[at : at + _FRAME_COPY]
            else:
                try:  # it may lie at the end of a mapping, so a short read will do
                    frame, unknown = os.pread(memory.fd, _FRAME_COPY, address), True
                except (OSError, OverflowError):
                    break
            if len(frame) < layout.frame_localsplus or word_at(frame, layout.object_type) != frame_type:
                break
            body = frame[_LINK.size : layout.frame_localsplus + 8 * word_at(frame, layout.object_size)]
            chain[address] = _LINK.pack(address, _LINK.size + len(body)) + body
            address = word_at(frame, layout.frame_previous)
            running = frame[layout.frame_state] == layout.frame_executing
        if unknown:
            self._aim_at([*chain, *[other for other in places if other not in chain][:_REMEMBERED]])
        return chain, running and not address, status

    def _mend(self, broken: Chain) -> list[bytes]:
        """Finds callers for a chain that lost them. Another sample in its place would move time to them."""
        layout = self.interpreter.layout
        links, last = [], 0
        for last, link in broken.items():  # noqa: B007
            links.append(link)
            if link[layout.frame_state] != layout.frame_executing:
                break  # further links may be those of the free list
        callers: list[bytes] = []
        for _ in range(_SECOND_LOOKS):
            chain, whole, _ = self._look()
            if whole and last in chain:
                return links + [*chain.values()][[*chain].index(last) + 1 :]
            if whole and (not callers or len(chain) < len(callers)):
                callers = [*chain.values()]
        return [*links, _MISSING, *callers]


class HeapWalker(Walker):
    __slots__ = ()

    def _extend(self, data: bytes, aim: Aim, status: Sequence[int], epoch: int, mode: int) -> None:
        layout, codes = self._interpreter.layout, self._interpreter.codes
        placed, frames, unpack = self.placed, self.frames, self._interpreter.frame_header.unpack_from
        known, reusable = len(placed), FOREVER
        unit_size = 2 if layout.version >= (3, 10) else 1
        stop = placed[-1][3] if placed else 0
        while (at := stop) < len(data):
            address, length = _LINK.unpack_from(data, at)
            stop, site, state = at + length, None, 0
            if address:
                code, offset, state = unpack(data, at)
                pointer = heap_pointer(code) + max(offset, 0) * unit_size
                site = codes.sites.get(pointer)
                if site is None or site.code_word != code or site.code.good_through < epoch:
                    site = codes.site(code, pointer, epoch)
            if site is None:
                reusable = min(reusable, len(placed))
                self._mark_cut()
                continue
            returned = state != layout.frame_executing
            caller_moves = mode == MOVING and len(placed) > known and frames[-1] is not CUT
            if caller_moves and (returned or not placed[-1][0].role & ENTERS_C):
                frames[-1] = frames[-1]._replace(line=0)
                reusable = min(reusable, len(placed) - 1)
            if returned:
                reusable = min(reusable, len(placed))
            frames.append(site.frame._replace(line=0) if returned and mode == MOVING else site.frame)
            placed.append((site, address, at, stop, len(frames), 0, 0))
            self._good_through = min(self._good_through, site.code.good_through)
        self._reusable = min(reusable, len(placed))
