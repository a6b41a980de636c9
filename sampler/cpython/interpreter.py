"""An interpreter's shared state: its GIL, its counters and its list of thread states."""

import struct
from collections.abc import Container, Iterator
from typing import NamedTuple

from stackreel.sampler.cpython.code import CodeCache
from stackreel.sampler.cpython.objects import Objects, word_at
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.linux.memory import Range, Unreadable

_MAX_INTERPRETERS = 256
_MAX_THREAD_STATES = 1 << 15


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


def _fields(start: int, *fields: tuple[int, str]) -> str:
    """A struct format for fields at rising offsets."""
    text = ""
    for offset, kind in fields:
        text += f"{offset - start}x{kind}"
        start = offset + struct.calcsize(kind)
    return text


class Interpreter:
    def __init__(self, objects: Objects, runtime: Runtime, codes: CodeCache, address: int) -> None:
        self.layout = layout = runtime.layout
        self.objects = objects
        self.memory = objects.memory
        self.codes = codes
        self.address = address
        self.max_frames = 512
        self.gil = (
            runtime.address + layout.runtime_gil
            if layout.runtime_gil >= 0
            else self.memory.word(address + layout.interp_gil)
        )
        self.chunk_header = struct.Struct(
            "=" + _fields(0, (layout.chunk_previous, "Q"), (layout.chunk_size, "Q"), (layout.chunk_top, "Q"))
        )
        top = (layout.frame_stacktop, "i") if layout.frame_stacktop >= 0 else (layout.frame_stackpointer, "Q")
        # Only 3.11 links a frame that was entered from C to its caller. Elsewhere this byte is zero.
        from_c = layout.frame_is_entry if layout.frame_is_entry >= 0 else layout.frame_owner
        links = [(at, "Q") for at in (layout.frame_code, layout.frame_previous, layout.frame_instruction)]
        self.frame_header = struct.Struct("=" + _fields(0, *links, top, (from_c, "B")))
        self.generator_types = {runtime.symbols[f"Py{kind}_Type"] for kind in ("Gen", "Coro", "AsyncGen")}
        thread = _fields(
            layout.thread_exc_info,
            (layout.thread_exc_info, "Q"),
            (layout.thread_native_id, "Q"),
            (layout.thread_context_ver, "Q"),
            (layout.thread_datastack_chunk, "Q"),
            (layout.thread_datastack_top, "Q"),
        )
        gil = _fields(
            layout.gil_last_holder,
            (layout.gil_last_holder, "Q"),
            (layout.gil_locked, "i"),
            (layout.gil_switch_number, "Q"),
        )
        self.gil_status = struct.Struct("=" + gil)
        self.gil_range = (self.gil + layout.gil_last_holder, self.gil_status.size)
        self._thread_size = struct.calcsize("=" + thread)

        collecting = address + layout.interp_gc_collecting
        self.counts_code = max(layout.interp_code_generation, layout.interp_next_func_version) >= 0
        if layout.interp_code_generation >= 0:  # close enough to the flag for one range to cover both
            counters = _fields(
                layout.interp_gc_collecting,
                (layout.interp_gc_collecting, "i"),
                (layout.interp_code_generation, "Q"),
            )
            self._counter_ranges = [(collecting, struct.calcsize("=" + counters))]
        elif self.counts_code:
            counters = "iI"
            self._counter_ranges = [(collecting, 4), (address + layout.interp_next_func_version, 4)]
        else:
            counters = "iI"  # the second number means nothing
            self._counter_ranges = [(collecting, 8)]
        self.status = struct.Struct("=" + thread + gil + counters)

    def status_ranges(self, thread_state: int) -> list[Range]:
        """The ranges whose bytes, in a row, `status` unpacks."""
        thread = (thread_state + self.layout.thread_exc_info, self._thread_size)
        return [thread, self.gil_range, *self._counter_ranges]

    def tlbc_index(self, data: bytes, frame_at: int) -> int:
        """Which copy of its bytecode a frame runs. Only free-threaded builds have more than one."""
        at = self.layout.frame_tlbc_index
        return word_at(data, frame_at + at) & 0xFFFFFF if at >= 0 else 0

    def has_state(self, address: int, serial: int) -> bool:
        try:
            return any(state[:2] == (address, serial) for state in self.thread_states())
        except Unreadable:
            return False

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
            yield ThreadState(
                address, serial, word_at(data, layout.thread_native_id), word_at(data, layout.thread_id)
            )
            address = word_at(data, layout.thread_next)
