"""The queries by name, and the one way to run them. A module is imported only when it is needed."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_type_hints

import msgspec

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.emptiness import explain_emptiness
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.store.reader import Progress
from stackreel.daemon.store.sources import is_folder

# "module:function" below stackreel.daemon. The function takes a Recording, then its options as annotated
# keyword arguments, and returns a dictionary of plain data.
QUERIES = {
    "folded": "query.profile:folded",
    "reel": "query.excerpt:reel",
    "why": "query.why:why",
    "top": "query.top:top",
    "dump": "query.dump:dump",
    "gc": "query.collector:gc",
    "gil": "query.gil:gil",
    "stalls": "query.stalls:stalls",
    "slow": "query.slow:slow",
    "locks": "query.locks:locks",
    "hang": "query.hang:hang",
    "tasks": "query.tasks:tasks",
    "series": "query.series:series",
    "flame": "query.flame:flame",
    "diff_side": "query.diff:diff_side",
    "lanes": "query.lanes:lanes",
    "pprof": "export.pprof:pprof",
    "speedscope": "export.speedscope:speedscope",
    "perfetto": "export.perfetto:perfetto",
    "pyroscope": "export.pyroscope:pyroscope",
}

# To these, a range with no samples is no error, and their answer then has no "coverage".
MAY_BE_EMPTY = {"pyroscope"}

# Functions from a Recording to its Marks, for the time series. They run whenever a chunk closes.
MARKERS: list[str] = [
    "query.locks:lock_marks",
    "query.hang:deadlock_marks",
    "query.stalls:marks",
    "query.collector:marks",
]

# For `export --format reel`: a kind of record, and the function that copies its selected part. See
# query/excerpt.py. A kind that is not here is left out.
COPIERS: dict[str, str] = {
    "gap": "query.excerpt:copy_gap",
    "exit": "query.excerpt:copy_exit",
    "contention": "query.wait_excerpts:copy_contention",
    "wait_sites": "query.wait_excerpts:copy_wait_sites",
    "deadlock": "query.wait_excerpts:copy_deadlock",
    "tasks": "query.wait_excerpts:copy_tasks",
    "suspensions": "query.excerpt:copy_suspensions",
    "exact_session": "query.exact_excerpts:copy_session",
    "exact_methods": "query.exact_excerpts:copy_definitions",
    "exact_muted": "query.exact_excerpts:copy_definitions",
    "exact_batch": "query.exact_excerpts:copy_batch",
}


@functools.cache
def load(name: str) -> Callable[..., Any]:
    module, _, attribute = name.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(f"stackreel.daemon.{module}"), attribute)
    return function


def find_query(name: str) -> Callable[..., Any]:
    if name not in QUERIES:
        raise StackreelError(f"there is no query {name!r}; there are {', '.join(sorted(QUERIES))}")
    return load(QUERIES[name])


def execute(
    name: str,
    paths: Sequence[str],
    selection: Selection,
    options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Runs a query over .reel files or owners' folders. The answer also has "mode" and "coverage"."""
    query = find_query(name)
    arguments = _check_options(name, query, options or {})
    selection = selection.with_defaults(whole=bool(paths) and not any(map(is_folder, paths)))
    if selection.span[0] >= selection.span[1]:
        raise StackreelError("the range ends before it begins; --since must be earlier than --until")
    recording = Recording(paths, selection, progress)
    answer: dict[str, Any] = query(recording, **arguments)
    coverage = recording.coverage()
    if not coverage.processes and name in MAY_BE_EMPTY:
        return answer
    if not coverage.processes or (selection.thread and not coverage.has_thread):
        raise StackreelError(explain_emptiness(recording))
    return {"mode": selection.mode, "coverage": coverage.report(selection)} | answer


def _check_options(name: str, query: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    types = get_type_hints(query) if options else {}
    known = [key for key in list(types)[1:] if key != "return"]
    checked = {}
    for key, value in options.items():
        if key not in known:
            raise StackreelError(f"{name} has no option {key!r}; it has {', '.join(known) or 'none'}")
        try:
            checked[key] = msgspec.convert(value, types[key])
        except msgspec.ValidationError as error:
            raise StackreelError(f"option {key!r} of {name} is wrong: {error}") from None
    return checked
