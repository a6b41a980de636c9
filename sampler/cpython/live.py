"""Frames with their locals and value stacks, read one by one (3.11+).

This is slower than the walker and sees more. It serves locks and tasks, whose frames mostly stand still.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stackreel.sampler.cpython.bytecode import PRELUDE, SHIM
from stackreel.sampler.cpython.code import Code, CodeCache, Site
from stackreel.sampler.cpython.exceptions import Handler, decode_handlers, enclosing
from stackreel.sampler.cpython.guards import Guard, Step, guards_around
from stackreel.sampler.cpython.objects import Objects, word_at
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.records import Frame

MAX_DEPTH = 256
MAX_SLOTS = 64  # of a frame's locals, or of its value stack, that are searched
_MAX_CACHED = 2048
_MAX_FRAME = 16 << 10
_MAX_TABLE = 16 << 10
_MAX_NAMES = 512
_TRUST = 30  # seconds for which the address of a class or a method is taken to mean the same one
_USUAL_FRAME = 256
_TAG_BITS = 3  # from 3.14 a slot's low bits say whether the reference is counted, or is a plain integer


class LiveFrame:
    """Its bytes are read when they are first needed, and raise Unreadable if it has moved on by then."""

    __slots__ = ("_data", "_frames", "address", "site")

    def __init__(self, frames: "LiveFrames", site: Site, address: int, data: bytes = b"") -> None:
        self._frames, self.site, self.address, self._data = frames, site, address, data

    def _word(self, offset: int) -> int:
        if not self._data:
            data = self._frames.objects.memory.read(self.address, min(self.site.size, _MAX_FRAME))
            if self._frames.site(data).frame != self.site.frame:
                raise Unreadable("the frame has moved on")
            self._data = data
        return word_at(self._data, offset) if offset + 8 <= min(self.site.size, len(self._data)) else 0

    def slot(self, index: int) -> int:
        """The locals come first, then the value stack with what it has left behind."""
        return untagged(self._word(self._frames.objects.layout.frame_localsplus + 8 * max(index, 0)))

    @property
    def locals(self) -> list[int]:
        return [*map(self.slot, range(min(self.site.code.local_count, MAX_SLOTS)))]

    @property
    def globals(self) -> int:
        return self._word(self._frames.objects.layout.frame_globals)


class WithBlock(NamedTuple):
    slot: int  # holds `__exit__`, bound; from 3.14 the manager, with the method in the slot below
    statement: Frame
    guard: Guard | None = None  # in place of the slot, if it is a `try` that does the same


def untagged(word: int) -> int:
    return 0 if word & _TAG_BITS == _TAG_BITS else word & ~_TAG_BITS


def unwrap_cell(objects: Objects, value: int) -> int:
    if value and objects.type_address(value) == objects.symbols["PyCell_Type"]:
        return objects.memory.word(value + objects.layout.cell_value)
    return value


class LiveFrames:
    def __init__(self, objects: Objects, codes: CodeCache, epoch: Callable[[], int]) -> None:
        self.objects = objects
        self._codes = codes
        self._read_epoch = epoch
        self._epoch = 0
        self._trusted_until = 0.0
        self._functions: dict[int, str] = {}
        # Sites, with the kinds of their variables, where no helper that could be called releases anything.
        self.harmless: set[tuple[object, ...]] = set()
        self._blocks: dict[Site, list[WithBlock]] = {}
        self._receivers: dict[tuple[Code, str], set[str]] = {}
        self._names: dict[tuple[Code, int], list[str]] = {}

    def refresh(self) -> None:
        """Call before a round of reads, since code objects may have been replaced since the last."""
        self._epoch = self._read_epoch()
        if (now := time.monotonic()) > self._trusted_until:
            self._trusted_until = now + _TRUST
            self.objects.forget()
            self._functions.clear()
            self.harmless.clear()

    def code_of(self, function: int) -> Code:
        layout = self.objects.layout
        address = self.objects.memory.word(function + layout.function_code)
        if (site := self._codes.site(address, address + layout.code_instructions, self._epoch)) is None:
            raise Unreadable("no function")
        return site.code

    def function_name(self, function: int) -> str:
        if (name := self._functions.get(function)) is None:
            if len(self._functions) >= _MAX_CACHED:
                self._functions.clear()
            layout, word = self.objects.layout, self.objects.memory.word
            qualname = word(word(function + layout.function_code) + layout.code_qualname)
            name = self._functions[function] = self.objects.text(qualname)
        return name

    def stack(self, thread_state: int, depth: int = MAX_DEPTH) -> list[LiveFrame]:
        """Innermost first. That of a running thread can be out of date, or raise Unreadable."""
        layout, memory = self.objects.layout, self.objects.memory
        if layout.thread_cframe >= 0:
            address = memory.word(
                memory.word(thread_state + layout.thread_cframe) + layout.cframe_current_frame
            )
        else:
            address = memory.word(thread_state + layout.thread_current_frame)
        frames: list[LiveFrame] = []
        for _ in range(2 * depth):
            if not address or len(frames) >= depth:
                break
            data = self._read(address)
            if data[layout.frame_owner] not in (layout.owner_cstack, layout.owner_interpreter):
                frame = self._frame(address, data)
                if not frame.site.role & (SHIM | PRELUDE):
                    frames.append(frame)
            address = word_at(data, layout.frame_previous)
        return frames

    def suspended(self, generator: int) -> LiveFrame | None:
        """The frame of a generator that has yielded."""
        layout = self.objects.layout
        state = self.objects.memory.integer(generator + layout.gen_frame_state, 1)
        if not layout.gen_created < state < layout.gen_executing:
            return None
        address = generator + layout.gen_iframe
        return self._frame(address, self._read(address))

    def site(self, data: bytes, at: int = 0) -> Site:
        layout = self.objects.layout
        code_word, pointer = (
            word_at(data, at + layout.frame_code),
            word_at(data, at + layout.frame_instruction),
        )
        site = self._codes.sites.get(pointer)
        if site is None or site.code_word != code_word or site.code.good_through < self._epoch:
            index = (
                word_at(data, at + layout.frame_tlbc_index) & 0xFFFF if layout.frame_tlbc_index >= 0 else 0
            )
            if (site := self._codes.site(code_word, pointer, self._epoch, index)) is None:
                raise Unreadable("no frame")
        return site

    def _read(self, address: int) -> bytes:
        to_page_end = -address % 4096
        size = max(self.objects.layout.frame_localsplus, min(_USUAL_FRAME, to_page_end))
        return self.objects.memory.read(address, size)

    def _frame(self, address: int, data: bytes) -> LiveFrame:
        site = self.site(data)
        if (size := min(site.size, _MAX_FRAME)) > len(data):
            # The instruction and the slots must come from one read.
            data = self.objects.memory.read(address, size)
            site = self.site(data)
        return LiveFrame(self, site, address, data)

    def with_blocks(self, site: Site) -> list[WithBlock]:
        """The `with` statements whose bodies an instruction is in, and the guards."""
        if (blocks := self._blocks.get(site)) is None:
            if len(self._blocks) >= _MAX_CACHED:
                self._blocks.clear()
            objects, code = self.objects, site.code
            table = objects.bytes(objects.memory.word(code.address + objects.layout.code_exceptiontable))
            handlers = decode_handlers(table[:_MAX_TABLE])
            around = enclosing(handlers, site.unit)
            blocks = [
                WithBlock(
                    code.local_count + handler.depth - 1,
                    site.frame._replace(line=code.line_at(handler.target)),
                )
                for handler in around
                if self._calls_exit(code, handler)
            ]
            if around and "release" in self.used_names(code):
                blocks += [
                    WithBlock(-1, site.frame._replace(line=code.line_at(guard.taken_at)), guard)
                    for guard in guards_around([*self._steps(code)], handlers, site.unit)
                ]
            self._blocks[site] = blocks
        return blocks

    def _calls_exit(self, code: Code, handler: Handler) -> bool:
        second = code.bytecode[2 * handler.target + 2 : 2 * handler.target + 3]
        return handler.lasti and second == bytes([self.objects.layout.opcodes["WITH_EXCEPT_START"]])

    def guarded(self, frame: LiveFrame, guard: Guard) -> int:
        """The object that the guard's names lead to now, or 0."""
        objects, (variable, *attributes) = self.objects, guard.path
        if guard.is_global:
            value = objects.named_values(frame.globals).get(variable, 0)
        else:
            value = unwrap_cell(objects, frame.slot(self.local_names(frame.site.code).index(variable)))
        for name in attributes:
            spaces = objects.namespaces(value) if value else []
            value = next((parts[name] for _, parts in spaces if name in parts), 0)
        return value

    def receivers(self, code: Code, method: str) -> set[str]:
        """The variables and attributes on which the code calls `method`, and "" for other expressions."""
        if method not in self.used_names(code):
            return set()
        if (found := self._receivers.get((code, method))) is None:
            if len(self._receivers) >= _MAX_CACHED:
                self._receivers.clear()
            loaded = ["", *(step.name for step in self._steps(code))]
            found = self._receivers[code, method] = {
                a for a, b in itertools.pairwise(loaded) if b == method
            } or {""}
        return found

    def _steps(self, code: Code) -> Iterator[Step]:
        layout, bytecode = self.objects.layout, code.bytecode
        unit = argument = 0
        while 2 * unit < len(bytecode):
            opcode = layout.base_opcodes[bytecode[2 * unit]]
            opname, argument = layout.opnames.get(opcode, ""), argument << 8 | bytecode[2 * unit + 1]
            here, unit = unit, unit + 1 + layout.caches[opcode]
            if opname == "EXTENDED_ARG":
                continue
            names: list[str] = []
            if opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_NAME"):
                names = self.used_names(code)
                argument >>= opname == "LOAD_GLOBAL" or (opname == "LOAD_ATTR" and layout.version >= (3, 12))
            elif "LOAD_FAST" in opname or opname == "LOAD_DEREF":
                names = self.local_names(code)
                argument &= 15 if opname.count("_FAST") == 2 else -1
            yield Step(here, opname, names[argument] if argument < len(names) else "")
            argument = 0

    def used_names(self, code: Code) -> list[str]:
        """The globals and attributes that the code mentions."""
        return self._name_tuple(code, self.objects.layout.code_names)

    def local_names(self, code: Code) -> list[str]:
        return self._name_tuple(code, self.objects.layout.code_localsplusnames)

    def _name_tuple(self, code: Code, field: int) -> list[str]:
        if (names := self._names.get((code, field))) is None:
            if len(self._names) >= _MAX_CACHED // 8:
                self._names.clear()
            items = self.objects.items(self.objects.memory.word(code.address + field))
            names = self._names[code, field] = self.objects.texts(items[:_MAX_NAMES])
        return names
