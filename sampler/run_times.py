"""Telling from the scheduler's counters which of a process's threads have been on a CPU.

The process's CPU clock is the sum over its threads, so it says when to stop looking.
"""

import os
import time
from collections.abc import Callable, Iterable
from itertools import chain, zip_longest

from stackreel.sampler.linux.process import ENDED, Process
from stackreel.sampler.thread import Thread

Queue = dict[Thread, None]  # an ordered set


class RunTimes:
    def __init__(self, process: Process, on_ended: Callable[[Thread], None]) -> None:
        self._process = process
        self._on_ended = on_ended
        # Threads that ran lately, by the line at which they wait, the longest waiting first.
        self._queues: dict[int, Queue] = {}
        self._dormant: Queue = {}
        self._ran: list[Thread] = []  # and have yet to change queues
        self._total = 0  # nanoseconds that the threads were seen to use, those that have ended included
        self._unexplained = 0  # of the clock, when all threads were last read

    def add(self, thread: Thread) -> None:
        self._let_rest(thread)
        if self.read([thread]):
            self._ran.pop()
        self._unexplained -= thread.runtime  # or it would hide as much of other threads' time

    def remove(self, thread: Thread) -> None:
        del thread.queue[thread]

    def search(self, active: list[Thread], found: list[Thread], thorough: bool) -> bool:
        """Adds the threads that have run to `found`. False if some that is not listed must have run too.

        The clock lags for a thread that has only just got a CPU. `thorough` reads every lively one anyway.
        """
        if self._ran:
            self._requeue()
        clock = time.clock_gettime_ns(self._process.cpu_clock) - self._unexplained
        if active:
            found += self.read(active)
        queues = self._queues.values()
        if thorough:
            found += self.read(chain.from_iterable(queues))
        elif clock == self._total:
            return True
        else:
            # Those that wait at one line mostly wake in the order in which they came.
            for queue in queues:
                if queue:
                    found += self.read(queue, clock, in_turn=True)
                    if clock == self._total:
                        return True
            # Threads go on running meanwhile, and a stale clock would never be matched.
            clock = time.clock_gettime_ns(self._process.cpu_clock) - self._unexplained
            if clock == self._total:
                return True
            # Some pools hand work to the latest to come, so the search closes in from both ends.
            ends = chain.from_iterable(zip_longest(*map(reversed, queues), *queues))
            found += self.read(dict.fromkeys(filter(None, ends)), clock)
        if clock > self._total:
            found += self.read(self._dormant)
        self._unexplained += clock - self._total
        return clock <= self._total

    def read(self, threads: Iterable[Thread], enough: int = -1, in_turn: bool = False) -> list[Thread]:
        """Those that have run since they were last read.

        Stops once all threads' time adds up to `enough`, and with `in_turn` at the first that has not run.
        """
        pread, changed, gone = os.pread, [], []
        for thread in threads:
            try:
                line = pread(thread.schedstat_fd, 64, 0)
            except OSError:
                try:
                    line = self._process.read(thread.tid, "schedstat") if thread.schedstat_fd < 0 else b""
                except ENDED:
                    line = b""
            if line != thread.schedstat:
                if not line:
                    gone.append(thread)
                    continue
                thread.schedstat = line
                runtime = int(line.partition(b" ")[0])
                self._total += runtime - thread.runtime
                thread.runtime = runtime
                changed.append(thread)
                if self._total == enough:
                    break
            elif in_turn:
                break
        self._ran += changed
        for thread in gone:
            self._on_ended(thread)
        return changed

    def runs_alone(self, thread: Thread) -> bool:
        """Whether this thread's time explains all that the clock has gained."""
        clock = time.clock_gettime_ns(self._process.cpu_clock) - self._unexplained
        if clock != self._total:
            self.read((thread,))
        return clock == self._total

    def sort(self) -> list[Thread]:
        """Called before the threads' CPU time is billed. Returns those that have some."""
        self._requeue()
        lively = []
        for thread in [*chain.from_iterable(self._queues.values())]:
            if thread.runtime == thread.billed:
                self._let_rest(thread)
            else:
                lively.append(thread)
        self._queues = {line: queue for line, queue in self._queues.items() if queue}
        return lively

    def _requeue(self) -> None:
        queues = self._queues
        for thread in self._ran:
            if thread.schedstat:  # else it has been removed
                del thread.queue[thread]
                line = thread.leaf.line if thread.wait and thread.leaf else 0
                queue = thread.queue = queues[line] if line in queues else queues.setdefault(line, {})
                queue[thread] = None
        self._ran.clear()

    def _let_rest(self, thread: Thread) -> None:
        thread.queue.pop(thread, None)
        thread.queue, self._dormant[thread] = self._dormant, None
