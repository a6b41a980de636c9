"""`lock.acquire()`, then `try`, then `finally: lock.release()`: a `with` written out (3.11+).

Unlike a `with`, it leaves nothing on the frame. So the code tells which name leads to the lock.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stackreel.sampler.cpython.exceptions import Handler, enclosing

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Step(NamedTuple):
    unit: int
    opname: str
    name: str  # whose value it leaves on top of the stack, or ""


class Guard(NamedTuple):
    is_global: bool
    path: tuple[str, ...]  # a variable, and attributes from there
    taken_at: int  # a code unit


class _Call(NamedTuple):
    method: str
    first: Step
    path: tuple[str, ...]
    after: int  # the unit of the step before `first`
    bare: bool  # it has no arguments, so an `acquire` cannot have failed


def guards_around(steps: Sequence[Step], handlers: list[Handler], unit: int) -> Iterator[Guard]:
    """The locks that are taken before the instruction's `try` blocks, and that those leave alone."""
    calls = list(_calls(steps))
    for handler in enclosing(handlers, unit):
        release = next((c for c in calls if c.method == "release" and c.after == handler.target), None)
        if release is None:
            continue
        same = [call for call in calls if call.path == release.path]
        begins = min(each.start for each in handlers if each.target == handler.target)
        earlier = [call for call in same if call.first.unit < begins]
        if (
            earlier
            and earlier[-1].method == "acquire"
            and earlier[-1].bare
            and not any(
                each.target == handler.target
                for call in same
                for each in enclosing(handlers, call.first.unit)
            )
        ):
            is_global = release.first.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            yield Guard(is_global, release.path, earlier[-1].first.unit)


def _calls(steps: Sequence[Step]) -> Iterator[_Call]:
    steps = [step for step in steps if step.opname != "PUSH_NULL"]
    for last, step in enumerate(steps[:-1]):
        if step.name in ("acquire", "release") and step.opname in _ATTRIBUTE_LOADS:
            first = last
            while steps[first].opname in _ATTRIBUTE_LOADS:
                first -= 1
            if steps[first].name:
                path = tuple(each.name for each in steps[first:last])
                bare = steps[last + 1].opname in ("PRECALL", "CALL")
                yield _Call(step.name, steps[first], path, steps[first - 1].unit, bare)
