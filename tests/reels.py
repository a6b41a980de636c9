"""Recordings made to order, for tests that need exact numbers. Real ones come from tests/daemons.py."""

import collections
import random

from stackreel.daemon.query.selection import SECOND, Selection
from stackreel.daemon.query.table import execute
from stackreel.daemon.store.blocks import Clock
from stackreel.daemon.store.chunks import Process, Thread
from stackreel.daemon.store.rewriting import ChunkWriter
from stackreel.daemon.store.stacks import Stacks
from stackreel.sampler.records import CONTINUED, Activity, Frame, Kind, Samples, State, ThreadRuns

START = 1_700_006_400 * SECOND  # a midnight in UTC
OFFSET = START - 1000 * SECOND
INTERVAL = 10_000
TICKS = SECOND // INTERVAL
LIBRARY = "/usr/lib/python3.13/"

RUNNING = State(Activity.PYTHON, gil=True)
ASLEEP = State(Activity.SLEEP, "clock_nanosleep")
READING = State(Activity.IO, "recvfrom")
POLLING = State(Activity.IO, "epoll_wait")
LOCKED = State(Activity.LOCK, "futex")
WANTS_GIL = State(Activity.GIL, "futex")
COLLECTING = State(Activity.GC, gil=True)
SKIPPED = State(Activity.SKIPPED)

Step = collections.namedtuple("Step", "ticks stack state kept boost", defaults=[RUNNING, None, 0])


def frames(text):
    """`main:3 json/decoder.py@decode:7 [gc]`: own functions in app.py, a library's, and a bracket."""
    made = []
    for word in text.split():
        file, _, rest = word.rpartition("@")
        name, _, line = rest.partition(":")
        file = LIBRARY + file if file else "/srv/app.py"
        made.append(Frame(word) if word.startswith("[") else Frame(name, file, int(line or 1), 1))
    return made


class Reel:
    """A chunk. Each thread is a list of Steps; `kept` defaults to the functions that did not change."""

    def __init__(self, start=START):
        self.start = start
        self.stacks = Stacks()
        self.writer = ChunkWriter(self.stacks, {"host": "test"}, start)
        self.seconds = collections.defaultdict(list)

    def process(
        self, threads, service="shop", pid=100, cpu_share=1.0, native=None, missed=(), python="3.13.0"
    ):
        """The kernel counts `cpu_share` of the sampled CPU, and `native` µs a second for threads by name."""
        process = Process(pid, service, "app.py", python, 1)
        for tid, (name, steps) in enumerate(threads.items(), pid):
            for second, part in enumerate(self._by_second([Step(*step) for step in steps])):
                self.seconds[second].append(
                    (Thread(process, tid, name, True), part, cpu_share, native, missed)
                )
        return self

    def _by_second(self, steps):
        seconds, room, previous = [], 0, []
        for ticks, text, state, kept, boost in steps:
            stack = frames(text) if isinstance(text, str) else text
            if kept is None:
                pairs = enumerate(zip(stack, previous, strict=False))
                kept = next((n for n, (a, b) in pairs if a.name != b.name), min(len(stack), len(previous)))
            previous = previous if state == SKIPPED else stack
            while ticks:
                if not room:
                    seconds.append([])
                    room = TICKS
                taken = min(room, ticks)
                seconds[-1].append(Step(taken, self.stacks.add(stack), state, kept, boost))
                ticks, room, kept, boost = ticks - taken, room - taken, CONTINUED, 0
        return seconds

    def record(self, kind, *fields):
        self.writer.add(kind, *fields)
        return self

    def data(self):
        for second, parts in sorted(self.seconds.items()):
            start = self.start + second * SECOND
            for process in dict.fromkeys(part[0].process for part in parts):
                self._add_samples(
                    process, start - OFFSET, [part for part in parts if part[0].process == process]
                )
            self.writer.end_block(Clock(start + SECOND - OFFSET, start + SECOND))
        self.seconds.clear()
        return self.writer.finish()

    def _add_samples(self, process, start, parts):
        writer, threads = self.writer, []
        for thread, steps, cpu_share, _, _ in parts:
            writer.name_thread(thread)
            runs = [n for s in steps for n in (s.ticks, writer.stack[s.stack], writer.state[s.state], s.kept)]
            boosts = [n for index, step in enumerate(steps) if step.boost for n in (index, step.boost)]
            on_cpu = [step for step in steps if step.state.activity in ("python", "native", "gc")]
            cpu = round(sum(step.ticks * INTERVAL + step.boost for step in on_cpu) * cpu_share)
            threads.append(ThreadRuns(thread.tid, cpu, 0, runs, boosts))
        *_, native, missed = parts[0]
        for tid, (name, cpu) in enumerate((native or {}).items(), process.pid + 50):
            writer.name_thread(Thread(process, tid, name, False))
            threads.append(ThreadRuns(tid, cpu, 0, [], []))
        ticks = max(sum(step.ticks for step in part[1]) for part in parts)
        cpu = sum(thread.cpu for thread in threads)
        writer.add(
            Kind.SAMPLES,
            *Samples(writer.process[process], start, INTERVAL, ticks, list(missed), cpu, threads),
        )

    def save(self, folder, name="test.reel"):
        (folder / name).write_bytes(self.data())
        return folder / name


def random_steps(seed, seconds):
    """A thread that does a bit of everything."""
    chance, steps, left = random.Random(seed), [], seconds * TICKS
    while left:
        ticks = min(left, chance.choice([1, 1, 2, 5, 30, 140]))
        names = [f"f{chance.randrange(4)}:{chance.randrange(1, 4)}" for _ in range(chance.randrange(1, 4))]
        state = chance.choice([RUNNING, RUNNING, ASLEEP, READING, LOCKED, WANTS_GIL, SKIPPED, COLLECTING])
        boost = 0 if state == SKIPPED else chance.choice([0, 0, 7, 12_345])
        state = state._replace(task=chance.choice(["", "", "Task-7"]), turned=chance.random() < 0.3)
        steps.append(Step(ticks, " ".join(names) + " [gc]" * (state.activity == "gc"), state, None, boost))
        left -= ticks
    return steps


def ask(query, path, options=None, **selection):
    return execute(query, [str(path)], Selection(**selection), options)


def folded(path, **selection):
    lines = ask("folded", path, **selection)["text"].splitlines()
    return {stack: int(weight) for stack, _, weight in (line.rpartition(" ") for line in lines)}
