"""An interpreter's shared state: its GIL, its counters and its list of thread states."""

import functools
import struct
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from stackreel.sampler.cpython.callees import Callees
from stackreel.sampler.cpython.code import CodeCache
from stackreel.sampler.cpython.objects import Objects, word_at
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.linux.memory import Range, Unreadable, pack_ranges

_MAX_INTERPRETERS = 256
_MAX_THREAD_STATES = 1 << 14
_ATTACHED = 1
_GLIBC_TID, _MUSL_TID = 0x2D0, 0x30  # where a pthread keeps its kernel id on x86-64
_WORTH_BRIDGING = 768  # bytes; copying them costs less than one more range

Field = tuple[int, str]  # where, and a struct code


class ThreadState(NamedTuple):
    address: int
    serial: int  # never reused within an interpreter
    native_id: int  # in the target's own pid namespace
    ident: int  # the pthread id, as `threading` knows it


def interpreter_addresses(objects: Objects, runtime: Runtime) -> list[int]:
    """The main interpreter comes first. Empty while the process starts or ends."""
    found: list[int] = []
    address = objects.memory.word(runtime.address + runtime.layout.runtime_interpreters_head)
    while address and address not in found and len(found) < _MAX_INTERPRETERS:
        found.append(address)
        address = objects.memory.word(address + runtime.layout.interp_next)
    return found[::-1]


@functools.lru_cache(256)
def _struct(*fields: Field) -> struct.Struct:
    """Unpacks fields at rising offsets."""
    text, position = "=", 0
    for offset, kind in fields:
        text += f"{offset - position}x{kind}"
        position = offset + struct.calcsize(kind)
    return struct.Struct(text)


def _cover(*fields: Field) -> tuple[list[Range], list[Field]]:
    """Few ranges that hold the fields at these addresses, and where each field lands when they are read."""
    ranges: list[Range] = []
    landed, total = [], 0
    for address, kind in fields:
        gap = address - sum(ranges[-1]) if ranges else -1
        if not 0 <= gap <= _WORTH_BRIDGING:
            ranges.append((address, gap := 0))
        landed.append((total + gap, kind))
        total += (growth := gap + struct.calcsize(kind))
        ranges[-1] = (ranges[-1][0], ranges[-1][1] + growth)
    return ranges, landed


class Interpreter:
    def __init__(self, objects: Objects, runtime: Runtime, codes: CodeCache, address: int) -> None:
        self.layout = layout = runtime.layout
        self.objects = objects
        self.memory = objects.memory
        self.codes = codes
        self.callees = Callees(objects)
        self.address = address
        self.max_frames = 512
        self.gil = (
            runtime.address + layout.runtime_gil
            if layout.runtime_gil >= 0
            else self.memory.word(address + layout.interp_gil)
        )
        self.gil_holder = self.gil + layout.gil_last_holder
        owner = (layout.gil_last_holder, "Q"), (layout.gil_locked, "i"), (layout.gil_switch_number, "Q")
        self.gil_owner = _struct(*[(at - layout.gil_last_holder, kind) for at, kind in owner])
        self.generator_types = {runtime.symbols[f"Py{kind}_Type"] for kind in ("Gen", "Coro", "AsyncGen")}
        if layout.heap_frames:
            self._frame_fields = [
                (layout.frame_code, "Q"),
                (layout.frame_lasti, "i"),
                (layout.frame_state, "B"),
            ]
            # The current frame takes the place of exc_info, and the serial that of the data stack.
            own = [(layout.thread_current_frame, "Q"), (layout.thread_context_ver, "Q")]
            own += [(layout.thread_unique_id, "I"), (layout.thread_unique_id + 4, "I")]
        else:
            self.chunk_header = _struct(
                (layout.chunk_previous, "Q"), (layout.chunk_size, "Q"), (layout.chunk_top, "Q")
            )
            top = (
                (layout.frame_stacktop, "i")
                if layout.frame_stacktop >= 0
                else (layout.frame_stackpointer, "Q")
            )
            # Only 3.11 links a frame that was entered from C to its caller. Elsewhere this byte is zero.
            from_c = layout.frame_is_entry if layout.frame_is_entry >= 0 else layout.frame_owner
            links = [(at, "Q") for at in (layout.frame_code, layout.frame_previous, layout.frame_instruction)]
            self._frame_fields = [*links, top, (from_c, "B")]
            own = [(layout.thread_exc_info, "Q"), (layout.thread_context_ver, "Q")]
            own += [(layout.thread_datastack_chunk, "Q"), (layout.thread_datastack_top, "Q")]
        collecting = runtime.address + layout.runtime_gc_collecting
        if layout.interp_gc_collecting >= 0:
            collecting = address + layout.interp_gc_collecting
        self.frame_header = _struct(*self._frame_fields)

        counter = layout.interp_code_generation
        counter = counter if counter >= 0 else layout.interp_next_func_version
        self.counts_code = counter >= 0
        # In the order of the names in copier.py. The thread state's address is added to the first range.
        self._status_ranges, landed = _cover(
            *own,
            (collecting, "i"),
            (self.gil_holder, "Q"),
            (self.gil + layout.gil_locked, "i"),
            (self.gil + layout.gil_switch_number, "Q"),
            (address + counter if self.counts_code else self.gil + layout.gil_switch_number + 8, "I"),
        )
        self.status = _struct(*landed)
        (_, thread_size), *shared = self._status_ranges
        self.shared_vector = pack_ranges(shared)
        self.shared_status = _struct(*[(at - thread_size, kind) for at, kind in landed[4:]])
        self.thread_status = _struct(*landed[:4])

    def status_ranges(self, thread_state: int) -> list[Range]:
        """The ranges whose bytes, in a row, `status` unpacks."""
        (offset, size), *shared = self._status_ranges
        return [(thread_state + offset, size), *shared]

    def frame_headers(self, places: Iterable[int], words: Iterable[int]) -> struct.Struct:
        """Unpacks the headers of the frames at these rising offsets, and then the words at those."""
        headers = [(at + offset, kind) for at in places for offset, kind in self._frame_fields]
        return _struct(*headers, *[(at, "Q") for at in words])

    def tlbc_index(self, data: bytes, frame_at: int) -> int:
        """Which copy of its bytecode a frame runs. Only free-threaded builds have more than one."""
        at = self.layout.frame_tlbc_index
        return word_at(data, frame_at + at) & 0xFFFFFF if at >= 0 else 0

    def has_state(self, address: int, serial: int) -> bool:
        """A freed state may look the same, but its neighbour in the list no longer points to it."""
        layout, word = self.layout, self.memory.word
        try:
            previous = word(address + layout.thread_next - 8)
            link = previous + layout.thread_next if previous else self.address + layout.interp_threads_head
            return word(link) == address and word(address + layout.thread_unique_id) == serial
        except Unreadable:
            return False

    def is_attached(self, state: int) -> bool:
        """Without a GIL, this tells a thread that runs Python from one that has let go of the interpreter."""
        try:
            return self.memory.integer(state + self.layout.thread_state) == _ATTACHED
        except Unreadable:
            return False

    def _kernel_id(self, pthread: int) -> int:
        try:
            head = self.memory.read(pthread, _MUSL_TID + 8)
            # glibc points to the structure from its third word too; musl has a ring of threads there.
            is_glibc = word_at(head, 16) == pthread != word_at(head, 24)
            return self.memory.integer(pthread + (_GLIBC_TID if is_glibc else _MUSL_TID))
        except Unreadable:
            return 0

    def thread_states(self, known: Container[tuple[int, int]] = ()) -> Iterator[ThreadState]:
        """Newest first, up to the first whose address and serial are `known`."""
        layout, seen = self.layout, set[int]()
        address = self.memory.word(self.address + layout.interp_threads_head)
        while address and address not in seen and len(seen) < _MAX_THREAD_STATES:
            seen.add(address)
            data = self.memory.read(address, layout.thread_unique_id + 8)
            serial = word_at(data, layout.thread_unique_id)
            if word_at(data, layout.thread_interp) != self.address or (address, serial) in known:
                return
            ident = word_at(data, layout.thread_id)
            tid = self._kernel_id(ident) if layout.heap_frames else word_at(data, layout.thread_native_id)
            yield ThreadState(address, serial, tid, ident)
            address = word_at(data, layout.thread_next)
