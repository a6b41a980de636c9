"""What a function may have released, by itself or through helpers that have since returned (3.11+).

A lock that is let go of inside its `with` block leaves no trace in memory. So the code is read instead:
the names that it mentions are followed to objects and functions, in search of calls to `release`.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stackreel.sampler.cpython.code import Code
from stackreel.sampler.cpython.live import MAX_SLOTS, LiveFrame, LiveFrames, unwrap_cell
from stackreel.sampler.cpython.objects import Objects
from stackreel.sampler.linux.memory import Unreadable

ANYTHING = -1  # in place of an object, when the code does not say which

# The standard library's classes and functions that wait on behalf of their caller.
WRAPPER_FILES = (
    *("/threading.py", "/queue.py", "/concurrent/futures/_base.py"),
    *(f"/multiprocessing/{name}.py" for name in ("synchronize", "queues", "pool")),
)
_MAX_HELPERS = 24


class _Reached(NamedTuple):
    name: str
    value: int
    owner: int = 0  # the object whose attribute it is


def released_in(
    live: LiveFrames, frame: LiveFrame, by_helpers: bool, guarded: set[tuple[str, int]]
) -> set[int]:
    """`guarded` are names, each with its object, whose release is known to be still ahead."""
    code = frame.site.code
    names = live.receivers(code, "release")
    by_helpers = by_helpers and not code.file.endswith(WRAPPER_FILES)
    if not (names or by_helpers):
        return set()
    variables = zip(live.local_names(code), frame.locals, strict=False)
    known = [_Reached(name, unwrap_cell(live.objects, value)) for name, value in variables if value]
    case = (frame.site, *_kinds(live.objects, known)) if by_helpers else None
    by_helpers = by_helpers and case not in live.harmless
    if not (names or by_helpers):
        return set()
    reached = _reach(live, code, frame.globals, known)
    named = {each.value for each in reached if each.name in names and each[:2] not in guarded}
    released = {ANYTHING} if "" in names else named
    if case and by_helpers:
        indirect = {*_released_by_helpers(live, code, reached)}
        if not indirect:
            live.harmless.add(case)
        released |= indirect
    return released


def _kinds(objects: Objects, variables: list[_Reached]) -> list[bytes | None]:
    """What decides which helpers the variables lead to: their types, and the code of any function."""
    layout = objects.layout
    types = [(each.value + layout.object_type, 8) for each in variables if each.value]
    codes = [(each.value + layout.function_code, 8) for each in _functions(objects, variables)]
    return objects.memory.gather(types + codes)


def _released_by_helpers(live: LiveFrames, caller: Code, reached: list[_Reached]) -> Iterator[int]:
    """Helpers in another file are read too, but their own helpers are not."""
    objects, seen = live.objects, {caller}
    helpers = [(function, reached) for function in _functions(objects, reached)]
    for function, outer in itertools.islice(helpers, _MAX_HELPERS):  # it grows meanwhile
        with contextlib.suppress(Unreadable):
            code = live.code_of(function.value)
            if code in seen or code.file.endswith(WRAPPER_FILES):
                continue
            seen.add(code)
            names = live.receivers(code, "release")
            if not names and code.file != caller.file:
                continue
            variables = live.local_names(code)
            if "" in names or not names.isdisjoint(variables):
                yield ANYTHING
            # Anything that its caller has may be an argument.
            given = [each._replace(name="") for each in outer if names and variables]
            scope = objects.memory.word(function.value + objects.layout.function_globals)
            inner = _reach(live, code, scope, [_Reached("", function.owner), *given])
            yield from (each.value for each in inner if each.name and each.name in names)
            if code.file == caller.file:
                helpers += [(each, inner) for each in _functions(objects, inner)]


def _functions(objects: Objects, reached: Iterable[_Reached]) -> Iterator[_Reached]:
    layout, symbols, word = objects.layout, objects.symbols, objects.memory.word
    for name, value, owner in reached:
        with contextlib.suppress(Unreadable):
            if name and objects.type_address(value) == symbols["PyMethod_Type"]:
                value, owner = word(value + layout.method_function), word(value + layout.method_self)
            if name and objects.type_address(value) == symbols["PyFunction_Type"]:
                yield _Reached(name, value, owner)


def _reach(live: LiveFrames, code: Code, scope: int, variables: list[_Reached]) -> list[_Reached]:
    """The variables, the globals that the code mentions, and those attributes of them that it mentions."""
    objects, used = live.objects, {*live.used_names(code), "__wrapped__"}
    reached = [each for each in variables if each.value]
    reached += [_Reached(*pair) for pair in objects.named_values(scope).items() if pair[0] in used]
    opened = set()
    for name, value, owner in itertools.islice(reached, MAX_SLOTS):  # it grows meanwhile
        with contextlib.suppress(Unreadable):
            if value in opened or (name in sys.stdlib_module_names and objects.is_module(value)):
                continue
            opened.add(value)
            for _, parts in objects.namespaces(value):
                reached += [
                    _Reached(key, part, owner if key == "__wrapped__" else value)
                    for key, part in parts.items()
                    if key in used
                ]
    return reached
