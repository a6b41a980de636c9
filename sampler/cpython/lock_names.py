"""What a program calls a lock: found by following the names that the waiting code mentions."""

import contextlib
from collections import deque
from collections.abc import Generator, Sequence

from stackreel.sampler.cpython.live import LiveFrame, LiveFrames, unwrap_cell
from stackreel.sampler.cpython.locks import Wanted, inner_lock
from stackreel.sampler.cpython.objects import Objects
from stackreel.sampler.linux.memory import Unreadable

_MAX_FRAMES = 4
_MAX_OBJECTS = 24  # looked into for each frame
_MAX_NAME = 200


def find_name(live: LiveFrames, frames: Sequence[LiveFrame], wanted: Wanted) -> Generator[None, None, str]:
    """A global's or an attribute's name if there is one, else a local's, else "". Yields between steps."""
    objects, subject = live.objects, wanted.subject
    if not subject:
        return ""
    if wanted.kind == "import":
        return "import " + objects.text(objects.attribute(subject, "name"))[:_MAX_NAME]
    fallback = ""
    callers = [f for f in frames[wanted.caller :] if not f.site.code.file.endswith("/contextlib.py")]
    for frame in callers[:_MAX_FRAMES]:
        with contextlib.suppress(Unreadable):
            if name := _global_name(live, frame, subject):
                return name[:_MAX_NAME]
            scope = objects.named_values(frame.globals)
            mentioned = live.used_names(frame.site.code)
            variables = zip(live.local_names(frame.site.code), frame.locals, strict=False)
            local = {name: unwrap_cell(objects, value) for name, value in variables if value}
            fallback = fallback or next((name for name, value in local.items() if value == subject), "")
            queue = deque([*((name, scope[name]) for name in mentioned if name in scope), *local.items()])
            for _ in range(_MAX_OBJECTS):
                if not queue:
                    break
                yield
                with contextlib.suppress(Unreadable):
                    if name := _look_into(objects, *queue.popleft(), subject, mentioned, queue):
                        return name[:_MAX_NAME]
    return fallback


def _global_name(live: LiveFrames, frame: LiveFrame, subject: int) -> str:
    objects = live.objects
    entries = objects.entries(frame.globals)
    names = [
        objects.text(key) for key, value in zip(entries.keys, entries.values, strict=True) if value == subject
    ]
    if names[1:]:
        names.sort(key=lambda name: name not in live.used_names(frame.site.code))
    if names and names[0].startswith("_"):  # `_lock` alone would say little
        module = objects.text(objects.lookup(frame.globals, "__name__"))
        return f"{module}.{names[0]}".removeprefix("__main__.")
    return names[0] if names else ""


def _look_into(
    objects: Objects,
    label: str,
    value: int,
    subject: int,
    mentioned: list[str],
    queue: deque[tuple[str, int]],
) -> str:
    """The subject's name as a part of `value`. Parts that the code mentions join the queue."""
    symbols, kind = objects.symbols, objects.type_of(value)
    if value != subject and inner_lock(objects, value) == subject:
        return label
    bases = {base.address for base in objects.lineage(kind)}
    if symbols["PyDict_Type"] in bases and subject in objects.entries(value).values:
        return f"{label}[]"  # the key is a value of the program's, which is never recorded
    if kind.address in (symbols["PyList_Type"], symbols["PyTuple_Type"]):
        return f"{label}[]" if subject in objects.items(value) else ""
    for owner_name, parts in objects.namespaces(value):
        owner_name = owner_name or label
        for name, part in parts.items():
            if part == subject:
                return f"{owner_name}.{name}"
            if name in mentioned:
                queue.append((f"{owner_name}.{name}", part))
    return ""
