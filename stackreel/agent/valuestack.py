"""Reads the calling thread's own value stack, for three things that sys.monitoring does not tell.

They are the manager of a `with` on 3.12 and 3.13, the manager that an exception is leaving, and whether
`acquire` succeeded. The layout is found by trial on a frame whose contents are known, and never assumed.
"""

from __future__ import annotations

import _ctypes
import ctypes
import sys

from .tool import RefusedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

_WORD = ctypes.sizeof(ctypes.c_size_t)
_TAG_BITS = 3  # 3.14 keeps flags in the low bits of a reference
_words = ctypes.cast(_WORD, ctypes.POINTER(ctypes.c_size_t))  # item n is at address (n + 1) * _WORD
# A frame object begins with the object header, `f_back`, and the address of the interpreter's frame.
_FRAME_POINTER = object.__basicsize__ // _WORD


def _first_word(frame: FrameType) -> int:
    address: int = _words[id(frame) // _WORD + _FRAME_POINTER]
    return address // _WORD - 1


def _count_locals(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


def _find_first_local(known: object) -> int:
    """How many words into a frame its variables begin. The value stack follows them."""

    def find(variable: object, stacked: object) -> int:
        frame = sys._getframe(1)
        first, count = _first_word(frame), _count_locals(frame.f_code)
        words = [_words[first + index] & ~_TAG_BITS for index in range(12 + count + 1)]
        for index in range(12):
            if words[index] == id(variable) and words[index + count] == id(stacked):
                return index
        raise RefusedError("this build of Python lays out its frames in an unknown way; trace calls instead")

    stacked = object()
    return (stacked, find(known, stacked))[1]


_FIRST_LOCAL = _find_first_local(object())


def bottom(code: CodeType) -> int:
    """The lowest slot of the value stack. Slots are counted from the start of the frame."""
    return _FIRST_LOCAL + _count_locals(code)


def address_in(frame: FrameType, slot: int) -> int:
    address: int = _words[_first_word(frame) + slot]
    return address & ~_TAG_BITS


def object_in(frame: FrameType, slot: int) -> object:
    """Only for a slot that the code's exception table shows to be in use."""
    address = address_in(frame, slot)
    return _ctypes.PyObj_FromPtr(address) if address else None


def slot_of_call(frame: FrameType, function: object) -> int | None:
    """The slot that will take the result of the call of `function`, which is about to be made."""
    first = bottom(frame.f_code)
    for slot in range(first, first + frame.f_code.co_stacksize):
        if address_in(frame, slot) == id(function):
            # 3.12 puts an empty slot under a callable that needs no `self`, and later versions over it.
            under = sys.version_info < (3, 13) and slot > first and not address_in(frame, slot - 1)
            return slot - (under and hasattr(function, "__self__"))
    return None
