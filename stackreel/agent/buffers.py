"""One buffer for each thread, made at its first event. Only taking events out needs a lock."""

from __future__ import annotations

import os
import sys
from _weakref import ref

from . import wire
from .unpatched import get_ident, local, thread_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from .link import Link

CAPACITY = 8000  # values; 64 kB once packed
PATIENCE = 1.0  # seconds that a full buffer waits for another thread to finish emptying its own
AGENT_ROOT = "_run_agent_thread"  # the function at the root of the agent's thread

_ROOM = 20  # frames that emptying a buffer may need
_LOADING_THREAD = get_ident()  # the main one, in a program that does not use `threading`


class Buffer:
    __slots__ = "alive events greenlet hidden mine name requests sequence stumbles tid token".split()  # noqa: SIM905

    def __init__(self, tid: int, name: str) -> None:
        self.tid = tid
        self.name = name
        self.hidden = False
        self.events: list[float] = []
        self.sequence = 0  # of the last batch
        self.stumbles = 0  # events that any thread had lost by its last checkpoint
        self.greenlet = 0  # the id of the one that ran last
        self.requests: list[Any] = []  # locks asked for and not yet had
        self.alive: Callable[[], object] = bool
        # True only in the buffer's own thread, and only until the thread is due for a checkpoint.
        self.mine: Callable[[], object] = bool
        self.token = thread_module.RLock()


class _Life:
    """Lives in a thread's local storage, and so ends with the thread."""


class Buffers:
    """`keep` takes the events out of a buffer, and `lose` throws them away when it cannot."""

    def __init__(self, keep: Callable[[Buffer], None], lose: Callable[[Buffer], None]) -> None:
        self.local = local()
        self.all: dict[Buffer, None] = {}
        self.link: Link | None = None
        self.on_thread_end: Callable[[Any], object] | None = None
        self._keep = keep
        self._lose = lose

    def create(self) -> Buffer:
        """For the calling thread."""
        root = sys._getframe()
        while root.f_back:
            root = root.f_back
        tid = thread_module.get_native_id()
        buffer = Buffer(tid, thread_name(get_ident(), tid) or _starting_thread_name(root))
        buffer.hidden = root.f_code.co_name == AGENT_ROOT
        buffer.token.acquire()
        self.local.life = life = _Life()
        buffer.alive = ref(life, self.on_thread_end)
        self.all[buffer] = None
        self.local.buffer = buffer
        return buffer

    def overflow(self, buffer: Buffer) -> None:
        """Runs in the program's thread, in a callback."""
        link = self.link
        if link is None or buffer.hidden:
            buffer.events.clear()
            return
        try:
            _descend(_ROOM)  # before any event is taken out
            if not link.lock.acquire(timeout=PATIENCE):
                self._lose(buffer)
            elif self.link:
                self._keep(buffer)
                link.pump_if_much()
        except RecursionError:
            pass  # the next event on a shallower stack tries again
        except OSError as error:
            # The agent's thread sees a broken link too. But a signal handler may have raised TimeoutError.
            if error.errno is None and not isinstance(error, ConnectionError):
                raise
        finally:
            # No call may come first: after any, a signal handler could raise and leave the lock held.
            try:  # noqa: SIM105
                link.lock.release()
            except RuntimeError:
                pass

    def sweep(self) -> list[Buffer]:
        """Empties every buffer, and returns those whose threads have ended. Needs the link's lock."""
        ended = []
        for buffer in self.all.copy():
            if not buffer.alive():
                del self.all[buffer]
                buffer.alive = bool
                ended.append(buffer)
            if buffer.hidden:
                buffer.events.clear()
            elif buffer.events:
                self._keep(buffer)
        return ended

    def close(self) -> None:
        self.link = self.on_thread_end = None
        for buffer in self.all.copy():
            buffer.alive = buffer.mine = bool
        self.all.clear()
        # Without cycles, all of this is freed at once, even if the program has turned the collector off.
        del self._keep, self._lose


def _descend(frames: int) -> None:
    if frames:
        _descend(frames - 1)


def _known_threads() -> dict[int, Any]:
    """`threading`'s threads by ident. Importing it here would make the wrong thread the main one."""
    return getattr(sys.modules.get("threading"), "_active", {})


def kernel_ids() -> dict[int, int | None]:
    """By ident, of the threads for which another thread can find it out."""
    known = {ident: getattr(thread, "_native_id", None) for ident, thread in _known_threads().copy().items()}
    return known or {_LOADING_THREAD: os.getpid()}


def thread_name(ident: int, tid: int) -> str:
    if thread := _known_threads().get(ident):
        return str(thread._name)[: wire.MAX_TEXT]
    return "MainThread" if tid == os.getpid() else ""


def _starting_thread_name(root: FrameType) -> str:
    if root.f_code.co_qualname == "Thread._bootstrap":
        return str(root.f_locals["self"]._name)[: wire.MAX_TEXT]
    return ""
