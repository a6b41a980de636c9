"""Holding one thread still for a moment, with ptrace.

The thread is attached only for the hold. If this process dies meanwhile, the kernel lets the thread
go, and delivers the signal that it was stopped for unless a wait has consumed that: hence WNOWAIT.
"""

import ctypes
import os
import signal
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_DETACH, _SEIZE, _INTERRUPT = 17, 0x4206, 0x4207
_ALL_THREADS = 0x40000000  # __WALL
_LOOK = os.WSTOPPED | os.WEXITED | os.WNOWAIT | _ALL_THREADS
# A thread on another CPU stops sooner than we could sleep and wake, and it would wait for our waking.
_SPIN_NANOSECONDS = 60_000

_ptrace = ctypes.PyDLL(None, use_errno=True).ptrace


class CannotHold(Exception):
    """The thread has another tracer, or ptrace is forbidden."""


def held(tid: int, action: Callable[[], T]) -> tuple[T, int]:
    """Runs `action` while the thread stands still. Also returns the nanoseconds from asking to letting go.

    Raises ProcessLookupError if the thread has ended.
    """
    if _ptrace(_SEIZE, tid, None, None) < 0:
        error = ctypes.get_errno()
        raise ProcessLookupError if error == 3 else CannotHold(os.strerror(error))
    start = time.monotonic_ns()
    _ptrace(_INTERRUPT, tid, None, None)
    while not (stop := os.waitid(os.P_PID, tid, _LOOK | os.WNOHANG)):
        if time.monotonic_ns() - start > _SPIN_NANOSECONDS:
            stop = os.waitid(os.P_PID, tid, _LOOK)
            break
    try:
        if stop is None or stop.si_code != os.CLD_TRAPPED:
            raise ProcessLookupError
        result = action()
    finally:
        # A status that fits in a byte is a signal on its way in, and not our interrupt or a group stop.
        pending = stop.si_status if stop and stop.si_status < signal.NSIG else 0
        if _ptrace(_DETACH, tid, None, ctypes.c_void_p(pending)) < 0:
            # It was killed, and its parent learns of that only when its tracer has.
            os.waitid(os.P_PID, tid, os.WEXITED | _ALL_THREADS)
    return result, time.monotonic_ns() - start
