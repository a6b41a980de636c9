"""Where one build of CPython keeps things, from the tables in layouts/ and from what the build publishes."""

import functools
import json
import os
from typing import Any

from stackreel.sampler.cpython.fields import Fields

Version = tuple[int, int]
Overrides = tuple[tuple[str, int], ...]

DEBUG_OFFSETS_SIZE = 2048  # more than any version has

# A patch release may move what it does not publish. Such fields move with this published neighbour.
_ANCHORED = {
    "interp_threads_head": ("interp_threads_next_unique_id",),
    "thread_current_frame": ("thread_state", "thread_recursion"),
    "thread_id": ("thread_exc_info",),
    "thread_datastack_chunk": (
        "thread_context",
        "thread_context_ver",
        "thread_unique_id",
        "thread_datastack_top",
        "thread_exc_state",
    ),
    "thread_size": ("thread_tlbc_index", "thread_running_task", "thread_tasks"),
}
# Only these structures have changed within a version. Any other difference means an unknown build.
_MOVABLE = ("runtime_", "interp_", "thread_")


class UnknownLayout(Exception):
    """The message says why."""


class Layout(Fields):
    def __init__(self, version: Version, free_threaded: bool, overrides: Overrides = ()) -> None:
        table = _table(version, free_threaded)
        self.version = version
        self.free_threaded = free_threaded
        self.heap_frames = version < (3, 11)
        self.overrides = overrides
        for name, value in (dict.fromkeys(Fields.__annotations__, -1) | table["fields"]).items():
            setattr(self, name, value)
        for name, value in overrides:
            setattr(self, name, value)

        self.opcodes: dict[str, int] = table["opcodes"]
        self.opnames = {number: name for name, number in self.opcodes.items()}
        # Changes in the value stack's depth: a slope, then one cycle of arguments; and when a jump is taken.
        self.effects: dict[str, list[int]] = table["effects"]
        self.jumps: dict[str, int] = table["jumps"]
        bases, caches = bytearray(range(256)), bytearray(256)
        for name, base in table["bases"].items():
            bases[self.opcodes[name]] = self.opcodes[base]
        for name, units in table["caches"].items():
            caches[self.opcodes[name]] = units
        # INSTRUMENTED_LINE, INSTRUMENTED_INSTRUCTION and ENTER_EXECUTOR can hide any opcode, so they stay.
        self.base_opcodes = bytes(bases)
        self.caches = bytes(caches)


_shared = functools.lru_cache(64)(Layout)


def layout_of(version: Version, free_threaded: bool, overrides: Overrides = ()) -> Layout:
    """One Layout for all processes of a build."""
    return _shared(version, free_threaded, overrides)


def published_layout(version: Version, debug_offsets: bytes) -> Layout:
    """The layout of a 3.13+ build, given the _Py_DebugOffsets with which its _PyRuntime begins."""
    # The cookie in the first word is left out: it is only written when the interpreter starts.
    words = memoryview(debug_offsets).cast("Q")
    free_threaded = bool(words[2])
    table = _table(version, free_threaded)
    if divmod(words[1] >> 16, 256) != version:
        raise UnknownLayout("it does not publish its offsets")
    expected = table["fields"]
    published = {name: sum(words[at // 8] for at in places) for name, places in table["published"].items()}
    moved = {name: value for name, value in published.items() if value != expected[name]}
    for name, value in moved.items():
        if not name.startswith(_MOVABLE) or abs(value - expected[name]) > 1 << 16:
            raise UnknownLayout(f"its {name} is {value}, not {expected[name]} as in a release build")
    for anchor, followers in _ANCHORED.items():
        if shift := published[anchor] - expected[anchor]:
            moved |= {n: expected[n] + shift for n in followers if n in expected and n not in published}
    if "interp_size" in moved:
        moved["interp_next_func_version"] = -1  # too far from any published field to be placed
    return layout_of(version, free_threaded, tuple(moved.items()))


def _table(version: Version, free_threaded: bool) -> Any:
    name = "{}.{}{}.json".format(*version, "t" * free_threaded)
    try:
        with open(os.path.join(os.path.dirname(__file__), "layouts", name), "rb") as file:
            return json.load(file)
    except FileNotFoundError:
        raise UnknownLayout("there is no layout for this version") from None
