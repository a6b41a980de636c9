"""Asking the scheduler to run ticks on time."""

import ctypes
import os
import struct

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SHORTEST_SLICE = 100_000  # nanoseconds


def prefer_short_slices() -> None:
    """From Linux 6.12 a thread that asks for short slices gets a busy CPU at once, and no larger share.

    Otherwise a tick on a loaded host waits until the target sleeps, and so sees too little of its work.
    Older kernels ignore the request.
    """
    if os.sched_getscheduler(0) == os.SCHED_OTHER and (number := _SCHED_SETATTR.get(os.uname().machine)):
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SHORTEST_SLICE, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), 0, attributes, 0)
