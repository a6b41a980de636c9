"""Threads that are running code in a subinterpreter, which may be another than the one they began in."""

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from stackreel.sampler.cpython.interpreter import Interpreter, ThreadState

_MAX_STATES = 1024


def states_in_use(
    interpreters: Sequence[Interpreter], idents: Sequence[int]
) -> Iterator[tuple[Interpreter, ThreadState]]:
    """Those that have a frame, each with the pthread id of the thread that runs it. Raises Unreadable.

    `idents` are those of all threads, sorted. The id is 0 for the main thread if it was told by its stack.
    """
    states = ((each, state) for each in interpreters for state in each.thread_states())
    for interpreter, state in itertools.islice(states, _MAX_STATES):
        layout, word = interpreter.layout, interpreter.memory.word
        if layout.thread_cframe < 0:
            if word(state.address + layout.thread_current_frame) not in (
                0,
                layout.thread_base_frame >= 0 and word(state.address + layout.thread_base_frame),
            ):
                yield interpreter, state
        elif word((cframe := word(state.address + layout.thread_cframe)) + layout.cframe_current_frame):
            # 3.11 and 3.12 lend an interpreter's first state to any thread. A pthread lies above its stack.
            above = bisect_right(idents, cframe)
            yield interpreter, state._replace(ident=idents[above] if above < len(idents) else 0)
