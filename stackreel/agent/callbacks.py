"""The code that runs for every call. It is dense and repeats itself, since each bytecode costs 1% of a trace.

Each trace gets copies of these functions with globals of their own, which are faster to reach than a
closure's variables. The names that are only declared here are given to `copy_functions`.
"""

# ruff: noqa: F821

from __future__ import annotations

from time import CLOCK_MONOTONIC, clock_gettime  # from 3.13, a cheaper call than `monotonic`
from types import FunctionType

from .buffers import CAPACITY, Buffer
from .tool import DISABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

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
relieve: Callable[[], None]  # empties the calling thread's buffer
# The events and the `mine` of the buffer that had the last event. No other thread can run between the
# reading of one and the other. Asking `mine` takes a third of the time of a thread-local. Without a GIL,
# threads would only fight over these.
hot: list[float]
mine: Callable[[], object]
has_gil: bool
due: float  # when to ask next whether a buffer is full; its length would be an int to allocate
# Near the recursion limit a callback can call nothing. These count such events, and the entries among them.
stumbles: int
unseen: int

_LOOK_EVERY = 0.0004  # seconds, in which no buffer outgrows a message


def claim(entering: bool) -> list[float]:
    global hot, mine, due
    buffer = own_buffer(entering)
    if has_gil:
        hot, mine, due = buffer.events, buffer.mine, 0.0
    return buffer.events


def look(events: list[float], now: float) -> None:
    global due
    if has_gil:
        due = now + _LOOK_EVERY
    if len(events) > CAPACITY:
        relieve()


def enter(code: CodeType, offset: int) -> object:
    global mine, stumbles, unseen
    try:
        known, mark = by_name[code.co_qualname]
    except KeyError:
        known = None
    try:
        if known is not code and not (mark := find(code)):
            return DISABLE
        events = hot
        if not mine():
            events = claim(True)
        events.append(mark - clock_gettime(CLOCK_MONOTONIC))
    except RecursionError:
        mine, stumbles, unseen = bool, stumbles + 1, unseen + 1
    return None


def leave(code: CodeType, offset: int, value: object) -> None:
    global mine, stumbles
    try:
        events = hot
        if not mine():
            events = claim(False)
        events.append(now := clock_gettime(CLOCK_MONOTONIC))
        if now > due:
            look(events, now)
    except RecursionError:
        mine, stumbles = bool, stumbles + 1


def leave_by_name(code: CodeType, offset: int, value: object) -> object:
    """For traces that mute functions, whose calls may then be left with an entry and no exit."""
    global mine, stumbles
    try:
        known, mark = by_name[code.co_qualname]
    except KeyError:
        known = None
    try:
        if known is not code and not (mark := find(code)):
            return DISABLE
        events = hot
        if not mine():
            events = claim(False)
        events += (mark - origin) * scale, (now := clock_gettime(CLOCK_MONOTONIC))
        if now > due:
            look(events, now)
    except RecursionError:
        mine, stumbles = bool, stumbles + 1
    return None


# The next two cannot be disabled.
def throw(code: CodeType, offset: int, error: object) -> None:
    global mine, stumbles, unseen
    try:
        if marks.get(id(code)) not in silent and (mark := find(code)):
            claim(True).append(mark - clock_gettime(CLOCK_MONOTONIC))
    except RecursionError:
        mine, stumbles, unseen = bool, stumbles + 1, unseen + 1


def unwind(code: CodeType, offset: int, error: object) -> None:
    """Names its method, since a signal handler may have raised in a callback before or after its event."""
    global mine, stumbles
    try:
        if marks.get(id(code)) not in silent and (mark := find(code)):
            events = claim(False)
            events += (mark - origin) * scale, (now := clock_gettime(CLOCK_MONOTONIC))
            look(events, now)
    except RecursionError:
        mine, stumbles = bool, stumbles + 1


_INERT = {
    "find": lambda code: -1.0,
    "claim": lambda entering: [],
    "look": lambda events, now: None,
    "own_buffer": lambda entering: Buffer(0, ""),
    "relieve": bool,
    "mine": bool,
}


def copy_functions(**names: object) -> dict[str, Any]:
    """Returns the new globals. Code is specialized to the globals that it meets, so it is copied too."""
    namespace = globals() | {"hot": [], "mine": bool, "due": 0.0, "stumbles": 0, "unseen": 0} | names
    for function in (claim, look, enter, leave, leave_by_name, throw, unwind):
        namespace[function.__name__] = FunctionType(function.__code__.replace(), namespace)
    return namespace


def retire_functions(namespace: dict[str, Any]) -> None:
    """Ends the cycles through the copies, and lets a callback that is under way finish."""
    namespace.update(dict.fromkeys(("enter", "leave", "leave_by_name", "throw", "unwind")))
    namespace.update(_INERT, hot=[])
