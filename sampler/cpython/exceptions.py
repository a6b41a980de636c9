"""A code object's exception table (3.11+), as CPython's Objects/exception_handling_notes.txt has it."""

import re
from typing import NamedTuple

# Four varints with their high bits first; bit 6 says that more follows, and bit 7 begins an entry.
_NUMBER = rb"([\x40-\x7f]{0,4}[\x00-\x3f])"
_ENTRY = re.compile(rb"([\x80-\xbf]|[\xc0-\xff][\x40-\x7f]{0,3}[\x00-\x3f])" + _NUMBER * 3)


class Handler(NamedTuple):
    """Positions are in code units."""

    start: int
    end: int
    target: int
    depth: int  # of the value stack that the handler keeps
    lasti: bool  # set for `with` blocks and for the compiler's own clean-ups


def decode_handlers(table: bytes) -> list[Handler]:
    handlers = []
    for entry in _ENTRY.findall(table):
        start, length, target, depth = map(_number, entry)
        handlers.append(Handler(start, start + length, target, depth >> 1, bool(depth & 1)))
    return handlers


def enclosing(handlers: list[Handler], unit: int) -> list[Handler]:
    """The handlers around an instruction, from the innermost outward.

    The table gives only the innermost one, but a handler's own code is covered by the next one out.
    """
    chain: list[Handler] = []
    while len(chain) < 64:
        handler = next((h for h in handlers if h.start <= unit < h.end), None)
        if handler is None or handler in chain:
            break
        chain.append(handler)
        unit = handler.target
    return chain


def _number(data: bytes) -> int:
    value = 0
    for byte in data:
        value = value << 6 | byte & 63
    return value
