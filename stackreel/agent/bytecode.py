"""What the tracer of locks needs to know about a code object."""

from __future__ import annotations

import dis

from . import valuestack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_BEFORE_WITH = dis.opmap.get("BEFORE_WITH")  # later versions enter by an ordinary call
_WITH_EXCEPT_START = dis.opmap["WITH_EXCEPT_START"]
_CALLS = {dis.opmap.get(name) for name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")}
_WITH_SETUP = ("COPY", "SWAP", "LOAD_SPECIAL")
_CALL_SETUP = ("PUSH_NULL", "KW_NAMES", "LOAD_CONST")
_VARIABLES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")


class Sites:
    """The instructions that may deal with a lock, by offset."""

    __slots__ = ("after", "enters", "exits", "is_lock_call", "places", "results", "subjects")

    def __init__(self, code: CodeType) -> None:
        self.after: dict[int, int] = {}  # the instruction after a call or an enter -> that one
        self.enters: dict[int, int] = {}  # BEFORE_WITH -> the slot of the manager
        self.exits: dict[int, int] = {}  # leaving by an exception -> the slot of the manager or its __exit__
        # Learnt while the code runs.
        self.is_lock_call: dict[int, bool] = {}
        self.results: dict[int, int | None] = {}  # a call of `acquire` -> the slot of its result
        self.subjects: dict[int, str] = {}
        self.places: dict[tuple[int, str], int] = {}  # numbers in the method table, with the lock's name

        previous = None
        for index, opcode in enumerate(code.co_code[::2]):
            if not opcode:
                continue  # an inline cache
            offset = 2 * index
            if previous is not None:
                self.after[offset], previous = previous, None
            if opcode in _CALLS:
                previous = offset
            elif opcode == _BEFORE_WITH:
                previous = offset
                # The manager's slot is the last that the block's handler keeps.
                _note_slot(self.enters, code, offset, covered=offset + 2, below=1)
            elif opcode == _WITH_EXCEPT_START:
                # Above it lie the offset that raised and the previous exception.
                _note_slot(self.exits, code, offset, covered=offset, below=3)


def _note_slot(slots: dict[int, int], code: CodeType, offset: int, covered: int, below: int) -> None:
    parsed: Any = dis.Bytecode(code)
    for handler in parsed.exception_entries:
        if handler.start <= covered < handler.end and handler.lasti and handler.depth >= below:
            slots[offset] = valuestack.bottom(code) + handler.depth - below


def subject(code: CodeType, offset: int) -> str:
    """The name that the `with` or the method call at `offset` is about, such as `Books.lock`, or ""."""
    *before, operation = (
        step for step in dis.get_instructions(code) if step.offset <= offset and step.opname != "EXTENDED_ARG"
    )
    if before and before[-1].opname == "LOAD_SPECIAL":
        while before and before[-1].opname in _WITH_SETUP:
            before.pop()
    elif operation.opcode != _BEFORE_WITH:
        # Of all that the call is made of, only the method and its object begin where the call does.
        while before and (_start(before[-1]) != _start(operation) or before[-1].opname in _CALL_SETUP):
            before.pop()
        if not before or before.pop().opname != "LOAD_ATTR":
            return ""
    names: list[str] = []
    while before and before[-1].opname == "LOAD_ATTR":
        names.insert(0, before.pop().argval)
    if not before or not before[-1].opname.startswith(_VARIABLES):
        return ""
    # One instruction can load two variables.
    variable = before[-1].argval if isinstance(before[-1].argval, str) else before[-1].argval[-1]
    if variable in ("self", "cls") and (owner := code.co_qualname.split(".")[-2:-1]) not in (
        [],
        ["<locals>"],
    ):
        variable = owner[0]
    return ".".join([variable, *names])


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
