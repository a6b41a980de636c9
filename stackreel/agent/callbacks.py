"""The code that runs for every call. It is dense and repeats itself, since each bytecode costs 1% of a trace.

Each trace gets copies of these functions with globals of their own, which are faster to reach than a
closure's variables. The names that are only declared here are given to `copy_functions`.
"""

# ruff: noqa: F821

from __future__ import annotations

from time import monotonic
from types import FunctionType

from .buffers import CAPACITY
from .tool import DISABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

    from .buffers import Buffer

# A method's mark, less the time, is its entry event. (mark - origin) * scale is its name.
origin: float
scale: float
# One code object of each name, with its mark. A name's hash is cached, while an id would have to
# be allocated, so this is 20 ns faster than looking up the id.
by_name: dict[str, tuple[CodeType, float]]
find: Callable[[CodeType], float]
marks: dict[int, float]  # what `find` has learnt, by the id of the code
silent: set[float]  # the marks of muted methods, and 0
own_buffer: Callable[[bool], Buffer]
overflow: Callable[[Buffer], None]
# The buffer of the thread that had the last event. Asking whether it is ours takes a third of the time of
# a thread-local. Without a GIL, threads would only fight over it.
hot: Buffer
has_gil: bool


def claim(entering: bool) -> Buffer:
    global hot
    buffer = own_buffer(entering)
    if has_gil:
        hot = buffer
    return buffer


def enter(code: CodeType, offset: int) -> object:
    try:
        known, mark = by_name[code.co_qualname]
    except KeyError:
        known = None
    if known is not code and not (mark := find(code)):
        return DISABLE
    buffer = hot
    if not buffer.mine():
        buffer = claim(True)
    buffer.events.append(mark - monotonic())
    return None


def leave(code: CodeType, offset: int, value: object) -> None:
    buffer = hot
    if not buffer.mine():
        buffer = claim(False)
    events = buffer.events
    events.append(monotonic())
    if len(events) > CAPACITY:
        overflow(buffer)


def leave_by_name(code: CodeType, offset: int, value: object) -> object:
    """For traces that mute functions, whose calls may then be left with an entry and no exit."""
    try:
        known, mark = by_name[code.co_qualname]
    except KeyError:
        known = None
    if known is not code and not (mark := find(code)):
        return DISABLE
    buffer = hot
    if not buffer.mine():
        buffer = claim(False)
    buffer.events += (mark - origin) * scale, monotonic()
    if len(buffer.events) > CAPACITY:
        overflow(buffer)
    return None


# The next two cannot be disabled.
def throw(code: CodeType, offset: int, error: object) -> None:
    if marks.get(id(code)) not in silent and (mark := find(code)):
        claim(True).events.append(mark - monotonic())


def unwind(code: CodeType, offset: int, error: object) -> None:
    """Names its method, since a signal handler may have raised in a callback before or after its event."""
    if marks.get(id(code)) not in silent and (mark := find(code)):
        buffer = claim(False)
        buffer.events += (mark - origin) * scale, monotonic()
        if len(buffer.events) > CAPACITY:
            overflow(buffer)


def copy_functions(**names: object) -> dict[str, Any]:
    """Returns the new globals. Code is specialized to the globals that it meets, so it is copied too."""
    namespace = globals() | names
    for function in (claim, enter, leave, leave_by_name, throw, unwind):
        namespace[function.__name__] = FunctionType(function.__code__.replace(), namespace)
    return namespace
