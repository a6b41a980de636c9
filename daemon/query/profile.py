"""Where the time of a selection went, as CPU, wall and GIL time. Served from summaries where they fit."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.states import ON_CPU
from stackreel.daemon.query.totals import ProcessTotals, read_totals
from stackreel.daemon.store.chunks import Process, Thread
from stackreel.daemon.store.stacks import NO_PYTHON, UNSAMPLED
from stackreel.sampler.records import Activity, Frame, State

K = TypeVar("K")


class Row(NamedTuple):
    """Microseconds. Several rows can have the same thread, stack and state."""

    thread: Thread  # in a profile that is not detailed, only its process means anything
    stack: int  # never empty
    state: State  # idleness is told
    wall: int
    cpu: int

    def weight(self, mode: str) -> int:
        if mode == "cpu":
            return self.cpu
        return self.wall if mode == "wall" or self.state.gil else 0


def read_rows(recording: Recording, detailed: bool = False) -> Iterator[Row]:
    """`detailed` tells threads and tasks apart, and takes longer."""
    for process, totals in read_totals(recording, detailed).processes.items():
        yield from rows_of(recording, process, totals)


def rows_of(recording: Recording, process: Process, totals: ProcessTotals) -> Iterator[Row]:
    """A process's CPU adds up to the kernel's count.

    The kernel calls a preempted thread running too. So where samples show more CPU than it counted,
    the excess was waiting for a CPU; where they show less, the rest is [unsampled].
    """
    stacks, native = recording.stacks, State(Activity.NATIVE)
    counted = totals.cpu
    sampled = 0
    for thread, sums in totals.threads.items():
        sampled += sum(weight for (_, state), weight in sums.weights.items() if state.activity in ON_CPU)
        if not thread.python and (cpu := min(sums.cpu, counted)):
            counted -= cpu
            yield Row(thread, stacks.add([Frame(f"[native thread {thread.name}]")]), native, 0, cpu)
    if counted > sampled:
        nobody = Thread(process, 0, UNSAMPLED.name, False)
        yield Row(nobody, stacks.add([UNSAMPLED]), native, 0, counted - sampled)
    scale = min(1.0, counted / max(1, sampled))
    for thread, sums in totals.threads.items():
        for (stack, state), weight in sums.weights.items():
            shown = stack or stacks.add([NO_PYTHON])
            if state.activity in ON_CPU:
                cpu = weight if scale == 1 else round(weight * scale)
                yield Row(thread, shown, state, cpu, cpu)
                if cpu < weight:
                    yield Row(thread, shown, State(Activity.RUNNABLE, *state[1:]), weight - cpu, 0)
            else:
                yield Row(thread, shown, recording.tell_idle(stack, state), weight, 0)


def read_profile(
    recording: Recording, key: Callable[[Row], K], idle: bool = True, detailed: bool = False
) -> dict[K, int]:
    """Microseconds in the selection's mode for each key, such as `lambda row: row.stack`."""
    mode = recording.selection.mode
    sums: defaultdict[K, int] = defaultdict(int)
    for row in read_rows(recording, detailed):
        if (weight := row.weight(mode)) and (idle or row.state.activity is not Activity.IDLE):
            sums[key(row)] += weight
    return dict(sums)


def folded(recording: Recording) -> dict[str, Any]:
    """The `folded` query: one line for each stack, root first."""
    stacks = recording.stacks
    profile = read_profile(recording, lambda row: row.stack)
    names = [_folded_name(frame) for frame in stacks.frame_table]
    lines: defaultdict[str, int] = defaultdict(int)
    for stack, weight in profile.items():
        lines[";".join([names[stacks.leaves[node]] for node in stacks.path(stack)])] += weight
    return {"text": "".join(f"{line} {weight}\n" for line, weight in sorted(lines.items()))}


def _folded_name(frame: Frame) -> str:
    name = f"{frame.name} ({frame.file}:{frame.line})" if frame.file else frame.name
    # The format has no escapes. A last frame that ends in a number would be taken for a second count.
    name = "".join(c if c.isprintable() else "?" for c in name).replace(";", ":")
    return name if name.endswith((")", "]")) else f"[{name}]"
