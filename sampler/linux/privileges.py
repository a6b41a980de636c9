"""What a worker that reads untrusted input gives up."""

import ctypes
import os
import resource
import signal

from stackreel.config.errors import StackreelError

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_CAPABILITY_VERSION_3 = 0x20080522


def drop_capabilities() -> None:
    """For good, the ambient ones too. The process will also end when its parent does."""
    libc = ctypes.CDLL(None, use_errno=True)
    header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.capset(header, no_capabilities):
        raise StackreelError(f"a worker cannot drop its privileges: {os.strerror(ctypes.get_errno())}")
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def lower_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    limit = value if hard == resource.RLIM_INFINITY else min(hard, value)
    resource.setrlimit(kind, (limit, limit))
