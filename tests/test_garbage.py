"""The frame readers on a stopped interpreter whose memory the test scribbles on, and then restores."""

import contextlib
import os
import random
import signal
import struct
import time
from pathlib import Path

from support import on_versions, wait_until

from stackreel.sampler.cpython.finder import find_runtime
from stackreel.sampler.cpython.walker import HELD, MOVING, WAITING
from stackreel.sampler.linux.memory import Unreadable
from stackreel.sampler.linux.process import Process
from stackreel.sampler.records import Activity, State
from stackreel.sampler.roster import Roster


def stack_of(thread, mode):
    thread.record(0, State(Activity.PYTHON), thread.copier.take(), mode)
    return thread.walker.frames.copy()


def enrolled(process, runtime):
    roster = Roster(process, runtime)
    roster.refresh()
    return roster


def words_in_use(thread):
    """The addresses of words in a thread's state, data stack, generators, frames and code objects."""
    layout, state = thread.copier.interpreter.layout, thread.copier.state
    ranges = [(state, layout.thread_unique_id + 8)]
    ranges += [(start, min(size, 32)) for start, size in struct.iter_unpack("QQ", thread.copier.aim.vector)]
    for site, address, *_ in thread.walker.placed[-12:]:
        ranges += [(max(address - 64, address & ~4095), 144), site.code.proof[0]]
    return [at & ~7 for start, size in ranges for at in range(start, start + size, 8)]


@on_versions(["3.9", "3.11", "3.13", "3.15", "3.14t"])
def test_garbage_raises_only_unreadable_and_costs_bounded_time(python, targets):
    pid = targets.start("blocked.py", python=python).pid
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(" T " in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")))
    start_time = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    runtime, chance, damaged = find_runtime(pid), random.Random(7), 0
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(contextlib.closing(Process(pid, start_time)))
        writable = stack.enter_context(open(f"/proc/{pid}/mem", "r+b", buffering=0)).fileno()
        clean = stack.enter_context(contextlib.closing(enrolled(process, runtime)))
        truth = {tid: stack_of(thread, WAITING) for tid, thread in clean.threads.items()}
        places = {tid: words_in_use(clean.threads[tid]) for tid in truth if len(truth[tid]) < 200}

        for _ in range(150):
            tid = chance.choice(sorted(places))
            saved = {at: process.memory.word(at) for at in chance.sample(places[tid], chance.choice([4, 40]))}
            for at, old in saved.items():
                lengths = [0, 1, 2**17, 2**31 - 1, 2**63, 2**64 - 8, chance.getrandbits(64)]
                links = [at, at - 8, old + 2, old ^ 8, chance.choice(places[tid]), *[*saved.values()][:2]]
                os.pwrite(writable, struct.pack("Q", chance.choice(lengths + links) % 2**64), at)
            started = time.thread_time()
            with contextlib.closing(enrolled(process, runtime)) as fresh:
                for thread in (fresh.threads[tid], clean.threads[tid]):
                    for mode in (MOVING, HELD, WAITING) if thread.copier else ():
                        with contextlib.suppress(Unreadable):
                            damaged += stack_of(thread, mode) != truth[tid]
            assert time.thread_time() - started < 5
            for at, old in saved.items():
                os.pwrite(writable, struct.pack("Q", old), at)

        with contextlib.closing(enrolled(process, runtime)) as fresh:
            assert {tid: stack_of(thread, WAITING) for tid, thread in fresh.threads.items()} == truth
    assert damaged > 50
