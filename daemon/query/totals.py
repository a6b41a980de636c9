"""Sums of weights and of the kernel's CPU counts. They add up exactly, so summaries store them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stackreel.daemon.query.batches import Batch
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.store.chunks import Chunk, Memo, Process, Thread
from stackreel.daemon.store.summaries import StoredTotals, SummaryKind
from stackreel.sampler.records import RUN_FIELDS, Activity, State

MAX_THREADS = 4000  # for each process; further ones count as one
OTHER_THREADS = "[other threads]"
_NUMBERS = re.compile(r"[0-9a-f]{8}[0-9a-f-]*|\d+")


@dataclass(slots=True)
class ThreadTotals:
    cpu: int = 0
    weights: defaultdict[tuple[int, State], int] = field(default_factory=lambda: defaultdict(int))


@dataclass(slots=True)
class ProcessTotals:
    cpu: int = 0
    threads: dict[Thread, ThreadTotals] = field(default_factory=dict)


class Totals:
    def __init__(self, detailed: bool) -> None:
        """Without `detailed`, threads and tasks are not told apart."""
        self.detailed = detailed
        self.processes: defaultdict[Process, ProcessTotals] = defaultdict(ProcessTotals)
        self.has_all_threads = True

    def add(self, process: Process, thread: Thread, cpu: int, rows: Iterable[tuple[int, State, int]]) -> None:
        threads = self.processes[process].threads
        if not self.detailed:
            thread = Thread(process, 0, "" if thread.python else thread.name, thread.python)
        if thread not in threads and (len(threads) >= MAX_THREADS or thread.name == OTHER_THREADS):
            thread, self.has_all_threads = Thread(process, 0, OTHER_THREADS, thread.python), False
        totals = threads.get(thread) or threads.setdefault(thread, ThreadTotals())
        totals.cpu += cpu
        weights = totals.weights
        for stack, state, weight in rows:
            weights[stack, state] += weight

    def coarse(self) -> "Totals":
        totals = Totals(detailed=False)
        plain = Memo(totals.plain)
        for process, sums in self.processes.items():
            totals.processes[process].cpu = sums.cpu
            for thread, own in sums.threads.items():
                rows = ((stack, plain[state], weight) for (stack, state), weight in own.weights.items())
                totals.add(process, thread, own.cpu, rows)
        return totals

    def plain(self, state: State) -> State:
        """Without what only tells one moment from another, such as the number in `Task-12`."""
        return state._replace(turned=False, task=_NUMBERS.sub("*", state.task) if self.detailed else "")

    def add_chunk(self, recording: Recording, chunk: Chunk, batches: Iterable[Batch]) -> None:
        stack_of = chunk.stack
        state_of = Memo[int, State](lambda number: self.plain(chunk.state[number]))
        for thread, (cpu, weights) in self._sum_batches(batches).items():
            rows = (
                (stack_of[stack], state_of[state], weight)
                for (stack, state), weight in weights.items()
                if state_of[state].activity is not Activity.SKIPPED
            )
            self.add(thread.process, thread, cpu[0], rows)
        if "summary" not in chunk.header:
            return
        selection = recording.selection
        kind = SummaryKind.THREAD_TOTALS if self.detailed or selection.thread else SummaryKind.TOTALS
        for record in recording.records_in(chunk, kind, StoredTotals):
            _, process_cpu, threads = record.fields
            if selection.thread:
                threads = [thread for thread in threads if selection.has_thread(*thread[:2])]
                process_cpu = sum(thread[3] for thread in threads)
            self.processes[record.process].cpu += process_cpu
            for tid, name, python, thread_cpu, flat in threads:
                stacks, states = map(stack_of.__getitem__, flat[::3]), map(state_of.__getitem__, flat[1::3])
                thread = Thread(record.process, tid, name, python)
                self.add(record.process, thread, thread_cpu, zip(stacks, states, flat[2::3], strict=False))

    def _sum_batches(
        self, batches: Iterable[Batch]
    ) -> dict[Thread, tuple[list[int], defaultdict[tuple[int, int], int]]]:
        """By the chunk's own numbers. Every run of a scan passes through here."""
        sums: dict[Thread, tuple[list[int], defaultdict[tuple[int, int], int]]] = defaultdict(
            lambda: ([0], defaultdict(int))
        )
        for batch in batches:
            interval = batch.samples.interval
            self.processes[batch.process].cpu += batch.samples.cpu
            together = None if self.detailed else sums[Thread(batch.process, 0, "", True)]
            for tid, cpu, _, runs, boosts in batch.samples.threads:
                if together and runs:
                    cpu_sum, weights = together
                else:
                    thread = batch.thread(tid)
                    cpu_sum, weights = sums[
                        thread._replace(python=True) if runs and not thread.python else thread
                    ]
                cpu_sum[0] += cpu
                for ticks, stack, state, _ in zip(*[iter(runs)] * RUN_FIELDS, strict=False):
                    weights[stack, state] += ticks * interval
                for index, boost in zip(*[iter(boosts)] * 2, strict=False) if boosts else ():
                    weights[runs[index * RUN_FIELDS + 1], runs[index * RUN_FIELDS + 2]] += boost
        return sums


def read_totals(recording: Recording, detailed: bool = False) -> Totals:
    totals = Totals(detailed)
    for chunk, batches in recording.scan(summaries=True):
        totals.add_chunk(recording, chunk, batches)
    return totals
