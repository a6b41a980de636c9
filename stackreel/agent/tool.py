"""One sys.monitoring tool id, taken for as long as it is needed and given back as it was found."""

from __future__ import annotations

from _weakref import ref
from functools import partial

from .unpatched import monitoring, thread_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

# 0 to 2 are left to debuggers, coverage and cProfile, even while those are not running.
TOOL_IDS = (4, 3, 5)

DISABLE: object = monitoring.DISABLE
Event: Any = monitoring.events


class RefusedError(Exception):
    """Why this process cannot be traced as asked, with the remedy."""


class Tool:
    def __init__(self, callbacks: dict[int, Callable[..., object] | None]) -> None:
        self.id = _take_id()
        self.events = sum(callbacks)
        self._callbacks = list(callbacks)
        self._releasing = thread_module.RLock()
        # By id, since a code object is hashed by value, and slowly.
        self.notes: dict[int, Any] = {}
        self._codes: dict[int, tuple[ref[CodeType], ref[CodeType]]] = {}
        for event, callback in callbacks.items():
            monitoring.register_callback(self.id, event, callback)

    def note(self, code: CodeType, note: object, local_events: int = 0) -> None:
        """Keeps `note` for as long as `code` lives. Only noted code may have its events disabled."""
        key = id(code)
        # The callbacks are C functions, so they set off no events of their own.
        self._codes[key] = ref(code, partial(self.notes.pop, key)), ref(code, partial(self._codes.pop, key))
        if local_events:
            # Another thread may have released the tool meanwhile.
            with self._releasing:
                if self._callbacks:
                    monitoring.set_local_events(self.id, code, local_events)
        self.notes[key] = note

    def switch_on(self) -> None:
        monitoring.set_events(self.id, self.events)

    def switch_off(self) -> None:
        monitoring.set_events(self.id, 0)

    def forget_disabled(self) -> None:
        """Undoes DISABLE and local events, once switched off. `restart_events` would touch other tools."""
        for reference, _ in self._codes.copy().values():
            if code := reference():
                # A change of local events brings the code up to date at once, and not at its next call.
                monitoring.set_local_events(self.id, code, Event.PY_START)
                monitoring.set_local_events(self.id, code, 0)

    def release(self) -> None:
        self.switch_off()
        events, self._callbacks = self._callbacks, []
        if self._releasing.acquire(timeout=1):  # after a fork, its holder may be gone
            self._releasing.release()
        for event in events:
            monitoring.register_callback(self.id, event, None)
        self.forget_disabled()
        self._codes.clear()
        self.notes.clear()
        monitoring.free_tool_id(self.id)


def _take_id() -> int:
    for candidate in TOOL_IDS:
        try:
            monitoring.use_tool_id(candidate, "stackreel")
        except ValueError:
            continue
        return candidate
    users = ", ".join(sorted({str(monitoring.get_tool(taken)) for taken in TOOL_IDS}))
    raise RefusedError(f"every spare sys.monitoring id is in use (by {users}); stop another trace or tool")
