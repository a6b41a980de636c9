"""Builds trace-event JSON, which Perfetto reads. Times are microseconds since 1970.

The format has one track for each thread id, on which slices must nest. Here a thread has any number of
named tracks, each written as a thread of its own, and a slice that does not nest moves to a spare one.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stackreel.config.errors import StackreelError, printable
from stackreel.daemon.store.chunks import Memo, Process, Thread

MAX_SLICES = 1_000_000
_FIRST_MADE_UP_ID = 10_000_000  # above any id that the kernel gives out

# Perfetto shows a `\u` escape as it is written, so text stays UTF-8.
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(slots=True, eq=False, repr=False)
class Slice:
    """Its end may be moved until the trace is written."""

    name: str
    start: int
    end: int
    category: str
    details: Mapping[str, Any] | None
    track: "list[Slice]"
    place: str = ""  # its pid and tid in JSON, once it has them


class Trace:
    def __init__(self) -> None:
        self._threads: dict[tuple[Process, int], Thread] = {}
        self._tracks: defaultdict[tuple[Process, int, str], list[Slice]] = defaultdict(list)
        self._arrows: list[tuple[Slice, Slice, str]] = []
        self._count = 0

    def add(
        self,
        thread: Thread,
        track: str,
        name: str,
        start: int,
        end: int,
        details: Mapping[str, Any] | None = None,
        category: str = "",
    ) -> Slice:
        """In any order, but of two slices with the same times the outer one first.

        The track "" is the thread itself. The category is the track's name unless one is given.
        Details are texts and numbers.
        """
        self._count += 1
        if self._count > MAX_SLICES:
            raise StackreelError(
                f"the trace would have over {MAX_SLICES:,} slices; select less time or fewer threads"
            )
        if thread.name or thread.key not in self._threads:
            self._threads[thread.key] = thread
        slices = self._tracks[thread.process, thread.tid, track]
        added = Slice(name, start, max(start, end), category or track, details, slices)
        slices.append(added)
        return added

    def arrow(self, source: Slice, target: Slice, name: str) -> None:
        """`target` has no slices inside it, and ends after `source` begins."""
        if source.start > target.start:
            # Perfetto points every arrow at the slice that began later, so this one needs a later head.
            start = max(target.start, target.end - 1)
            target = replace(target, name="[end of the wait]", start=start, details=None)
            target.track.append(target)
        self._arrows.append((source, target, name))

    def write(self) -> str:
        return '{"displayTimeUnit":"ms","traceEvents":[\n' + ",\n".join(self._events()) + "\n]}\n"

    def _events(self) -> Iterator[str]:
        quoted = Memo[str, str](lambda text: _to_json(printable(text)))
        arguments = Memo(_arguments)
        made_up = _FIRST_MADE_UP_ID
        named: set[int] = set()
        for index, ((process, tid, track), slices) in enumerate(sorted(self._tracks.items())):
            if process.pid not in named:
                named.add(process.pid)
                yield _metadata("process_name", f'"pid":{process.pid}', name=process.service)
            label = self._threads[process, tid].label + (track and f": {track}")
            for spare, layer in enumerate(_nest(slices)):
                made_up += 1
                place = f'"pid":{process.pid},"tid":{made_up if track or spare else tid}'
                yield _metadata("thread_name", place, name=label + (f" ({spare + 1})" if spare else ""))
                yield _metadata("thread_sort_index", place, sort_index=index)
                for each in layer:
                    each.place = place
                    details = arguments[tuple(each.details.items())] if each.details else ""
                    yield (
                        f'{{"ph":"X","name":{quoted[each.name]},"cat":{quoted[each.category]},{place},'
                        f'"ts":{each.start},"dur":{each.end - each.start}{details}}}'
                    )
        for number, (source, target, name) in enumerate(self._arrows, 1):
            # Perfetto ties each end to the slice that began last, even if that has ended. So an arrow
            # leaves before the source's children begin.
            leaves, arrives = source.start, max(target.start, target.end - 1)
            if leaves <= arrives:
                common = f'"name":{quoted[name]},"cat":"arrow","id":{number}'
                yield f'{{"ph":"s",{common},{source.place},"ts":{leaves}}}'
                yield f'{{"ph":"f","bp":"e",{common},{target.place},"ts":{arrives}}}'


def _metadata(kind: str, place: str, **details: Any) -> str:
    return f'{{"ph":"M","name":"{kind}",{place}{_arguments(tuple(details.items()))}}}'


def _arguments(details: tuple[tuple[str, Any], ...]) -> str:
    cleaned = {key: printable(value) if isinstance(value, str) else value for key, value in details}
    return f',"args":{_to_json(cleaned)}'


def _nest(slices: list[Slice]) -> list[list[Slice]]:
    """Layers in which any two slices are apart or one inside the other."""
    layers: list[tuple[list[Slice], list[int]]] = []
    for each in sorted(slices, key=lambda each: (each.start, -each.end)):
        for layer, ends in layers:
            while ends and ends[-1] <= each.start:
                ends.pop()
            if not ends or each.end <= ends[-1]:
                layer.append(each)
                ends.append(each.end)
                break
        else:
            layers.append(([each], [each.end]))
    return [layer for layer, _ in layers]
