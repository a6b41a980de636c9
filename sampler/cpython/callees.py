"""Naming the C function that a frame is calling (3.11+).

The callable stays on the value stack during the call, in the slot that will take the result. A running
frame does not say how deep its stack is, so that is worked out from the bytecode, once for each code.
"""

from stackreel.sampler.cpython.code import Code, Site
from stackreel.sampler.cpython.exceptions import decode_handlers
from stackreel.sampler.cpython.layout import Layout
from stackreel.sampler.cpython.objects import Objects, word_at
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.records import Frame

Extra = tuple[Frame, ...]

_MAX_CACHED = 2048
_MAX_BYTECODE = 16 << 10
# How far below the top of the stack, as it is after the instruction, the callable was.
_CALLS = {"CALL": 1, "CALL_KW": 1, "CALL_FUNCTION_EX": 1, "PRECALL": 2}
_NEVER_GO_ON = {"RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS"}
_HIDE_ANOTHER = {"INSTRUMENTED_LINE", "INSTRUMENTED_INSTRUCTION", "ENTER_EXECUTOR"}


def callable_slots(bytecode: bytes, exception_table: bytes, layout: Layout) -> dict[int, int]:
    """For each call whose depth is certain, by code unit, the value stack's slot with the callable."""
    depths = {each.target: each.depth + 1 + each.lasti for each in decode_handlers(exception_table)}
    slots: dict[int, int] = {}
    depth: int | None = None
    after = argument = 0
    while 2 * (unit := after) < len(bytecode):
        opcode = layout.base_opcodes[bytecode[2 * unit]]
        name, argument = layout.opnames.get(opcode, ""), argument << 8 & 0xFFFFFF00 | bytecode[2 * unit + 1]
        after = unit + 1 + layout.caches[opcode]
        if name in _HIDE_ANOTHER:
            break
        if depth is not None and depths.get(unit, depth) != depth:
            return {}
        depth = 0 if name == "RESUME" and not argument & 3 else depths.get(unit, depth)
        if name == "EXTENDED_ARG":
            continue
        if depth is not None:
            if name in layout.jumps and "BACKWARD" not in name:
                depths[after + argument] = depth + layout.jumps[name]
            ends = name in _NEVER_GO_ON or name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD"))
            if ends or name not in layout.effects or (name == "UNPACK_EX" and argument > 255):
                depth = None
            else:
                slope, *cycle = layout.effects[name]
                depth += slope * (argument // len(cycle)) + cycle[argument % len(cycle)]
                if name in _CALLS and depth >= _CALLS[name]:
                    slots[unit] = depth - _CALLS[name]
        argument = 0
    return slots


class Callees:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._known: dict[int, Extra] = {}
        self._fleeting: set[int] = set()  # where bound methods come and go

    def at(self, site: Site, data: bytes, start: int, stop: int, still: bool) -> Extra:
        """The C function, or nothing, for the frame whose bytes are `data[start:stop]`.

        `still` says that the call is under way even now, so that a bound method has not been freed.
        """
        if site.callable_at < 0:
            site.callable_at = self._locate(site.code, site.unit)
        at = start + site.callable_at
        if at == start or at + 8 > stop or at + 16 > len(data):
            return ()
        # Up to 3.12 a function comes after an empty slot, and only a method is in the first.
        address = (word_at(data, at) or word_at(data, at + 8)) & ~1
        if (known := self._known.get(address)) is not None:
            return known
        if address in self._fleeting and not still:
            return ()
        try:
            name, lasting = self._name(address)
        except Unreadable:
            name, lasting = "", True
        extra = (Frame(f"[{name}]"),) if name and (lasting or still) else ()
        if len(self._known) + len(self._fleeting) >= _MAX_CACHED:
            self._known.clear()
            self._fleeting.clear()
        if lasting:
            self._known[address] = extra
        else:
            self._fleeting.add(address)
        return extra

    def _locate(self, code: Code, unit: int) -> int:
        objects, layout = self._objects, self._objects.layout
        if layout.heap_frames or len(code.bytecode) > _MAX_BYTECODE or unit < 0:
            return 0
        if layout.opnames.get(layout.base_opcodes[code.bytecode[2 * unit]]) not in _CALLS:
            return 0
        if code.callable_slots is None:
            code.callable_slots = {}
            try:
                table = objects.bytes(objects.memory.word(code.address + layout.code_exceptiontable))
            except Unreadable:
                return 0
            if len(table) <= _MAX_BYTECODE:
                code.callable_slots = callable_slots(code.bytecode, table, layout)
        slot = code.callable_slots.get(unit)
        return 0 if slot is None else layout.frame_localsplus + 8 * (code.local_count + slot)

    def _name(self, address: int) -> tuple[str, bool]:
        """Also says whether the address will go on meaning that. A bound method's is soon reused."""
        objects, layout, word = self._objects, self._objects.layout, self._objects.memory.word
        kind, lasting = objects.type_address(address), True
        if kind == objects.symbols["PyMethodDescr_Type"]:
            definition = word(address + layout.descriptor_definition)
            owner = objects.type(word(address + layout.descriptor_type)).name
        elif objects.symbols["PyCFunction_Type"] in (kind, objects.type(kind).base):
            definition = word(address + layout.cfunction_definition)
            if module := word(address + layout.cfunction_module):
                owner = objects.text(module)
            else:
                bound, lasting = word(address + layout.cfunction_self), False
                kind = objects.type_address(bound) if bound else 0
                is_type = kind == objects.symbols["PyType_Type"]
                owner = objects.type(bound if is_type else kind).name if bound else ""
        else:
            return "", True
        return f"{owner}.{objects.c_text(word(definition))}".removeprefix("."), lasting
