"""What a frame's instruction says about the frame and the frames above it."""

import functools
from array import array
from bisect import bisect_right

from stackreel.sampler.cpython.layout import Layout

# The bits of an instruction's role. Plain integers, since the walker tests them for every frame.
RETURNS = 1  # a frame that has left stays at this instruction
PRELUDE = 2  # before the first RESUME, where tracebacks do not show the frame
SHIM = 4  # the hidden frame between a class's caller and its __init__
INLINES = 8  # can push a frame without going through C
CALLS = 16  # leaves the callee on the value stack, just above the saved stack pointer
ITERATES = 32  # can run a generator that is on the value stack
ENTERS_C = 64  # can run C code that calls back into Python
STARTS = 128  # the first RESUME; from 3.13 a frame is here before it has been linked to its caller

_ANYTHING = INLINES | ITERATES | ENTERS_C
_SUBSCRIPT = 26  # the argument of BINARY_OP that took over from BINARY_SUBSCR in 3.14
_ROLES = {
    ("RETURN_VALUE", "RETURN_CONST"): RETURNS,
    ("EXIT_INIT_CHECK",): SHIM | INLINES,
    ("CALL", "CALL_KW"): _ANYTHING | CALLS,
    ("CALL_FUNCTION_EX", "FOR_ITER", "SEND"): _ANYTHING,
    # These hide the instruction that they replace.
    ("INSTRUMENTED_LINE", "INSTRUMENTED_INSTRUCTION", "ENTER_EXECUTOR"): _ANYTHING,
    ("LOAD_ATTR", "BINARY_SUBSCR"): INLINES | ENTERS_C,
    ("PRECALL", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "SET_UPDATE", "CONTAINS_OP"): (
        ITERATES | ENTERS_C
    ),
    (
        *("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"),
        *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_DEREF", "LOAD_GLOBAL", "PUSH_NULL", "COPY", "SWAP"),
        *("NOP", "NOT_TAKEN", "JUMP_FORWARD", "KW_NAMES"),
    ): 0,
}


class Instructions:
    __slots__ = ("_bytecode", "_layout", "_loops", "_prelude_end", "_starts")

    def __init__(self, bytecode: bytes, layout: Layout) -> None:
        self._bytecode = bytecode
        self._layout = layout
        self._loops: list[tuple[int, int]] = []
        self._prelude_end = 0
        opcodes = bytecode[::2].translate(layout.base_opcodes)
        backward, caches = _backward_jumps(layout), layout.caches
        starts, unit, count = [], 0, len(opcodes)
        while unit < count:
            opcode = opcodes[unit]
            starts.append(unit)
            after = unit + 1 + caches[opcode]
            if opcode in backward and (target := self._jump_target(unit, after, opcodes)) <= unit:
                self._loops.append((target, unit))
            unit = after
        self._starts = array("i", starts)
        prelude = _prelude(layout)
        while self._prelude_end < count and opcodes[self._prelude_end] in prelude:
            self._prelude_end += 1

    def describe(self, unit: int) -> tuple[int, int, int]:
        """Where the instruction at `unit` starts, its role, and the lowest unit that a loop leads back to.

        Up to 3.12 a caller's pointer rests on the last cache entry after its instruction.
        """
        if unit < 0:
            return unit, PRELUDE, unit
        layout = self._layout
        unit = self._starts[bisect_right(self._starts, unit) - 1]
        opcode = layout.base_opcodes[self._bytecode[2 * unit]]
        role = _roles(layout)[opcode]
        if opcode == layout.opcodes.get("BINARY_OP") and self._bytecode[2 * unit + 1] == _SUBSCRIPT:
            role |= INLINES
        if unit < self._prelude_end:
            role = PRELUDE
        elif unit == self._prelude_end:
            role |= STARTS
        lowest = unit
        for start, end in reversed(self._loops):
            if end >= lowest:
                lowest = min(lowest, start)
        return unit, role, lowest

    def _jump_target(self, unit: int, after: int, opcodes: bytes) -> int:
        names, distance = self._layout.opcodes, self._bytecode[2 * unit + 1]
        if opcodes[unit] == names.get("ENTER_EXECUTOR") or opcodes[unit - 1] == names["EXTENDED_ARG"]:
            return 0  # a long or hidden jump; too wide a loop only means less is known
        if self._layout.heap_frames:  # jumps are absolute, and before 3.10 in bytes
            return distance if self._layout.version >= (3, 10) else distance // 2
        return after - distance


@functools.cache
def _roles(layout: Layout) -> bytes:
    roles = bytearray([ENTERS_C] * 256)
    for names, role in _ROLES.items():
        for name in names:
            if name in layout.opcodes:
                roles[layout.opcodes[name]] = role
    return bytes(roles)


@functools.cache
def _backward_jumps(layout: Layout) -> frozenset[int]:
    if layout.heap_frames:
        return frozenset(n for name, n in layout.opcodes.items() if "JUMP" in name and "FORWARD" not in name)
    return frozenset(
        n for name, n in layout.opcodes.items() if "BACKWARD" in name or name == "ENTER_EXECUTOR"
    )


@functools.cache
def _prelude(layout: Layout) -> frozenset[int]:
    names = ("MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "EXTENDED_ARG")
    return frozenset(layout.opcodes[name] for name in names if not layout.heap_frames)
