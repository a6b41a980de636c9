"""What counts as a lock, which of its methods matter, and whose line a use of it belongs to."""

from __future__ import annotations

import os
from types import BuiltinMethodType, FunctionType, MethodDescriptorType, MethodType

from . import valuestack
from .unpatched import allocate_lock, thread_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any

Lock, RLock = type(allocate_lock()), thread_module.RLock
TAKES = {"acquire", "acquire_lock", "__enter__", "_acquire_restore"}
RELEASES = {"release", "release_lock", "__exit__"}
METHODS = TAKES | RELEASES | {"_release_save"}

# Code that takes locks on behalf of its caller, whose line is the one worth knowing.
_LIBRARY = os.path.dirname(os.__file__)
GO_BETWEENS = (
    *(
        f"{_LIBRARY}/{name}"
        for name in ("threading.py", "queue.py", "contextlib.py", "logging/", "concurrent/")
    ),
    "<frozen importlib",
)
# `threading` also uses plain locks as signals between threads: nobody holds those.
SIGNAL_WAITS = {"Condition.wait", "Thread._wait_for_tstate_lock"}
_SIGNALLING = SIGNAL_WAITS | {
    "Condition.notify",
    "Condition._is_owned",
    "Thread._set_tstate_lock",
    "_shutdown",
}


def method_and_object(function: Any, first_argument: object) -> tuple[str, Any]:
    """Asks only Python's own types, so that none of the program's code runs."""
    if type(function) is MethodType:
        function, first_argument = function.__func__, function.__self__
    kind = type(function)
    if kind is MethodDescriptorType:
        return function.__name__, first_argument
    if issubclass(kind, BuiltinMethodType):
        return function.__name__, function.__self__
    return function.__name__ if kind is FunctionType else "", None


def managing_lock(frame: FrameType, slot: int, leaving: bool = False) -> Any:
    """The lock of a `with`, or None. A subclass with methods of its own shows by the calls in those."""
    lock: Any = valuestack.object_in(frame, slot)
    if leaving and issubclass(type(lock), BuiltinMethodType):
        lock = lock.__self__
    is_lock = issubclass(type(lock), (Lock, RLock)) and type(type(lock).__exit__) is MethodDescriptorType
    return lock if is_lock else None


def is_signal(code: CodeType, lock: object) -> bool:
    return code.co_qualname in _SIGNALLING and type(lock) is Lock and code.co_filename == GO_BETWEENS[0]


def depth_of(lock: Any) -> int:
    """How many releases by the calling thread the lock would take now."""
    if not issubclass(type(lock), RLock):
        return int(lock is not None and Lock.locked(lock))
    return int(getattr(RLock, "_recursion_count", RLock._is_owned)(lock))
