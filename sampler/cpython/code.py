"""Code objects, decoded once, and the places in them that frames point to."""

import struct
import time
from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

from stackreel.sampler.cpython.bytecode import Instructions
from stackreel.sampler.cpython.layout import Layout
from stackreel.sampler.cpython.linetable import decode_lines
from stackreel.sampler.cpython.objects import Objects, word_at
from stackreel.sampler.linux.memory import Range, Unreadable
from stackreel.sampler.records import Frame

_MAX_CODES = 4096
_FEW_CODES = 512  # a cache no larger than this is not swept
_SITE_BYTES = 256
_MAX_CACHED_BYTES = 4 << 20
_MAX_UNITS = 1 << 18
_MAX_FRAME_SLOTS = 1 << 17
_CALM_AFTER = 1_000_000_000  # nanoseconds without a new code object
_LONGEST_TRUST = 1_000_000_000


def heap_pointer(code: int) -> int:
    """Frames before 3.11 hold an offset, not a pointer. Added to this, it is as unique as a pointer."""
    return code * 2 * _MAX_UNITS


def _header_size(layout: Layout) -> int:
    return layout.code_linetable + 8 if layout.heap_frames else layout.code_instructions


def _name_field(layout: Layout) -> int:
    return layout.code_name if layout.heap_frames else layout.code_qualname


class Code:
    __slots__ = (
        "address",
        "born",
        "bytecode",
        "callable_slots",
        "file",
        "first_line",
        "flags",
        "frame_size",
        "good_through",
        "identity",
        "instructions",
        "line_starts",
        "lines",
        "local_count",
        "name",
        "pointers",
        "proof",
    )

    def __init__(self, objects: Objects, address: int, header: bytes) -> None:
        layout, memory = objects.layout, objects.memory

        def number(offset: int) -> int:
            return int(struct.unpack_from("i", header, offset)[0])

        if layout.heap_frames:
            instructions = word_at(header, layout.code_code)
            units, self.local_count = memory.word(instructions + layout.object_size) // 2, 0
            instructions += layout.bytes_data
        else:
            instructions = address + layout.code_instructions
            units, self.local_count = word_at(header, layout.object_size), number(layout.code_nlocalsplus)
        stack_size = number(layout.code_stacksize)
        slots = self.local_count + stack_size
        if units > _MAX_UNITS or self.local_count < 0 or stack_size < 0 or slots > _MAX_FRAME_SLOTS:
            raise Unreadable(f"no code at {address:#x}")
        self.address = address
        self.flags = number(layout.code_flags)
        self.first_line = number(layout.code_firstlineno)
        self.frame_size = layout.frame_localsplus + 8 * slots
        name = word_at(header, _name_field(layout))
        self.name = objects.text(name)
        self.file = objects.text(word_at(header, layout.code_filename))
        table = objects.bytes(word_at(header, layout.code_linetable))
        self.line_starts, self.lines = decode_lines(table[: 8 * _MAX_UNITS], self.first_line, layout.version)
        self.bytecode = memory.read(instructions, 2 * units)
        self.callable_slots: dict[int, int] | None = None
        self.instructions = Instructions(self.bytecode, layout)
        self.pointers: list[int] = []  # the instruction pointers under which its sites are cached
        self.born = time.monotonic_ns()
        self.good_through = 0
        # Without co_version, a new code object can reuse the addresses of all the parts of an old one.
        self.proof: list[Range] = [(address, len(header))]
        if layout.code_version < 0:
            self.proof += [(name + layout.str_ascii_data, len(self.name))]
            self.proof += [(word_at(header, layout.code_filename) + layout.str_ascii_data, len(self.file))]
        self.identity: object = None

    @property
    def cached_bytes(self) -> int:
        own = 1024 + 4 * len(self.bytecode) + len(self.name) + len(self.file)
        return own + _SITE_BYTES * len(self.pointers)

    def line_at(self, unit: int) -> int:
        return self.lines[bisect_right(self.line_starts, max(unit, 0)) - 1]


class Site:
    """One instruction of one code object, with what the walker asks about it."""

    __slots__ = ("callable_at", "code", "code_word", "frame", "loop_start", "role", "size", "unit", "waits")

    def __init__(self, code: Code, code_word: int, unit: int) -> None:
        self.code = code
        self.code_word = code_word  # as frames hold it: from 3.14 the address may carry a tag
        self.size = code.frame_size
        self.unit, self.role, self.loop_start = code.instructions.describe(unit)
        self.frame = Frame(code.name, code.file, code.line_at(unit), code.first_line)
        self.callable_at = -1  # in the frame; 0 if this is no call, -1 until Callees has looked
        self.waits = False  # a thread was seen waiting here


class CodeCache:
    """Addresses are reused, so an entry is good only through some epoch, and is then checked again.

    The epoch is the interpreter's own count of code objects made or freed (3.13+), which lets
    every entry stand while it stands still. Without such a count it is the time, and an entry is
    trusted for longer the longer it has lived.
    """

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        layout = objects.layout
        self.sites: dict[int, Site] = {}  # by instruction pointer
        self.functions: set[int] = set()  # addresses of functions that frames were seen to run
        self.counted = False  # whether epochs come from the interpreter
        self._codes: dict[int, Code] = {}
        self._cached_bytes = 0
        self._swept_at = 0  # an epoch
        self._created = self._last_news = time.monotonic_ns()
        self.orphaned = False  # the process has ended, so code that is not known yet never will be
        fields = [layout.object_type, layout.object_size, _name_field(layout), layout.code_filename]
        fields += [layout.code_linetable, layout.code_firstlineno]
        spans = [slice(at, at + (4 if at == layout.code_firstlineno else 8)) for at in fields]
        if layout.code_version >= 0:
            spans.append(slice(layout.code_version, layout.code_version + 4))
        self._identity = itemgetter(*spans)

    def is_calm(self, now: int) -> bool:
        """Whether copies may wait to be decoded, with little risk that their code is freed meanwhile."""
        return now - (self._created if self.counted else self._last_news) > _CALM_AFTER

    def site(self, code_word: int, pointer: int, epoch: int, tlbc_index: int = 0) -> Site | None:
        """None if these words are not those of a frame."""
        layout, address = self._objects.layout, code_word & ~1
        if address & 7 or not address:
            return None
        try:
            start = heap_pointer(address) if layout.heap_frames else address + layout.code_instructions
            if tlbc_index:  # free-threaded builds give each thread its own copy of the bytecode
                memory = self._objects.memory
                start = memory.word(memory.word(address + layout.code_tlbc) + 8 + 8 * tlbc_index)
            if not -2 <= pointer - start < 2 * _MAX_UNITS:
                return None
            code = self._codes.get(address)
            if code is None or (code.good_through < epoch and not self.check([code], epoch)):
                code = self._read(address, epoch)
        except Unreadable:
            self.orphaned = not self._objects.memory.is_alive()
            return None
        if pointer - start >= len(code.bytecode):
            return None
        if self._cached_bytes > 2 * _MAX_CACHED_BYTES:  # sites alone can fill it
            self.clear()
            return self.site(code_word, pointer, epoch, tlbc_index)
        site = self.sites.get(pointer)
        if site is None or site.code is not code:
            site = self.sites[pointer] = Site(code, code_word, (pointer - start) >> 1)
            code.pointers.append(pointer)
            self._cached_bytes += _SITE_BYTES
        return site

    def check(self, codes: Iterable[Code], epoch: int) -> bool:
        """Renews the entries that have expired. False if one of them is no longer that code."""
        expired = [code for code in dict.fromkeys(codes) if code.good_through < epoch]
        parts = iter(self._objects.memory.gather([part for code in expired for part in code.proof]))
        good = True
        for code in expired:
            header, *rest = (next(parts) for _ in code.proof)
            if header is None and not self._objects.memory.is_alive():
                continue  # the last samples of a process that has ended
            if header and code.identity == (self._identity(header), rest):
                self._renew(code, epoch)
            else:
                self._drop(code)
                good = False
        return good

    def sweep(self, on_stacks: Iterable[Code]) -> None:
        """Drops what no sample has needed since the last call, as a program may make code without end."""
        before = self._swept_at
        newest = max((code.good_through for code in self._codes.values()), default=0)
        self._swept_at = newest if self.counted else time.monotonic_ns()
        if len(self._codes) > _FEW_CODES:
            for code in {code for code in self._codes.values() if code.good_through < before} - {*on_stacks}:
                self._drop(code)

    def clear(self) -> None:
        for code in self._codes.values():
            code.good_through, code.identity = -1, None
        self._codes.clear()
        self.sites.clear()
        self.functions.clear()
        self._cached_bytes = 0

    def _read(self, address: int, epoch: int) -> Code:
        objects = self._objects
        header = objects.memory.read(address, _header_size(objects.layout))
        if word_at(header, objects.layout.object_type) != objects.symbols["PyCode_Type"] or (
            not objects.layout.free_threaded and _looks_freed(word_at(header, 0))
        ):
            raise Unreadable(f"no code at {address:#x}")
        code = Code(objects, address, header)
        again, *rest = objects.memory.gather(code.proof)
        code.identity = (self._identity(header), rest)
        if not again or self._identity(again) != self._identity(header):
            raise Unreadable(f"the code at {address:#x} changed while it was read")
        if len(self._codes) >= _MAX_CODES or self._cached_bytes > _MAX_CACHED_BYTES:
            self.clear()
        self._codes[address] = code
        self._cached_bytes += code.cached_bytes
        self._last_news = code.born
        self._renew(code, epoch)
        return code

    def _renew(self, code: Code, epoch: int) -> None:
        trust = 0 if self.counted else min(max(epoch - code.born, 0) >> 5, _LONGEST_TRUST)
        code.good_through = epoch + trust

    def _drop(self, code: Code) -> None:
        code.good_through, code.identity = -1, None
        if self._codes.get(code.address) is code:
            del self._codes[code.address]
            self._cached_bytes -= code.cached_bytes
        for pointer in code.pointers:
            if (site := self.sites.get(pointer)) and site.code is code:
                del self.sites[pointer]
        self.functions.clear()


def _looks_freed(first_word: int) -> bool:
    """Allocators put a link, or nothing, where the reference count was. Flags begin at bit 48."""
    return first_word == 0 or 1 << 33 <= first_word < 1 << 47
