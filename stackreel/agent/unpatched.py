"""The real threads, clocks and waits, also in a program that gevent has patched or will patch."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _thread import _local as local
    from _thread import allocate_lock, get_ident, start_new_thread
    from os import close
    from select import poll
    from time import sleep
    from typing import Any
else:

    def _original(module, name):
        if monkey := sys.modules.get("gevent.monkey"):
            return monkey.get_original(module, name)
        return getattr(__import__(module), name)

    allocate_lock = _original("_thread", "allocate_lock")
    get_ident = _original("_thread", "get_ident")
    local = _original("_thread", "_local")
    start_new_thread = _original("_thread", "start_new_thread")
    close = _original("os", "close")
    poll = _original("select", "poll")
    sleep = _original("time", "sleep")

# Untyped: the type checker follows 3.11, which has no sys.monitoring, and knows no private methods.
monitoring: Any = vars(sys)["monitoring"]
thread_module: Any = sys.modules["_thread"]

__all__ = [
    "allocate_lock",
    "close",
    "get_ident",
    "local",
    "monitoring",
    "poll",
    "sleep",
    "start_new_thread",
    "thread_module",
]
