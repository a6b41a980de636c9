"""speedscope's JSON: a sampled profile for each thread, after one of all threads together."""

import json
from collections import Counter, defaultdict
from typing import Any

from stackreel.config.errors import printable
from stackreel.daemon.query.profile import read_profile
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.chunks import Memo, Thread
from stackreel.sampler.records import Frame

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def speedscope(recording: Recording) -> dict[str, Any]:
    """The `speedscope` query."""
    stacks = recording.stacks
    together: Counter[int] = Counter()
    threads: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for (thread, stack), weight in read_profile(recording, lambda row: row[:2], detailed=True).items():
        together[stack] += weight
        threads[_thread_title(thread)][stack] += weight

    # speedscope draws a box for each frame, so a frame is a function and not a line.
    functions: dict[Frame, int] = {}
    number_of = Memo[int, int](
        lambda frame: functions.setdefault(stacks.frame_table[frame]._replace(line=0), len(functions))
    )
    sample_of = Memo[int, tuple[int, ...]](
        lambda stack: tuple([number_of[stacks.leaves[node]] for node in stacks.path(stack)])
    )

    def profile(name: str, weights: Counter[int]) -> dict[str, Any]:
        merged: Counter[tuple[int, ...]] = Counter()
        for stack, weight in weights.items():
            merged[sample_of[stack]] += weight
        samples = sorted(merged)
        return {
            "type": "sampled",
            "name": printable(name),
            "unit": "microseconds",
            "startValue": 0,
            "endValue": merged.total(),
            "samples": samples,
            "weights": [merged[sample] for sample in samples],
        }

    profiles = [] if len(threads) == 1 else [profile("all threads", together)]
    profiles += [profile(*each) for each in sorted(threads.items(), key=lambda each: -each[1].total())]
    services = sorted({process.service for process in recording.coverage().processes})
    frames = [
        {"name": printable(name)} | ({"file": printable(file), "line": first_line} if file else {})
        for name, file, _, first_line in functions
    ]
    document = {
        "$schema": _SCHEMA,
        "name": printable(f"{', '.join(services[:3])}: {recording.selection.mode} time"),
        "exporter": "stackreel",
        "activeProfileIndex": 0,
        "shared": {"frames": frames},
        "profiles": profiles,
    }
    return {"text": json.dumps(document, separators=(",", ":")) + "\n"}


def _thread_title(thread: Thread) -> str:
    return f"{thread.label} ({thread.process.service}, pid {thread.process.pid})"
