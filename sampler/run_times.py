"""Telling from the scheduler's counters which of a process's threads have been on a CPU.

The process's CPU clock is the sum over its threads, so it says when to stop looking.
"""

import os
import time
from collections.abc import Callable, Iterable

from stackreel.sampler.linux.process import ENDED, Process
from stackreel.sampler.thread import Thread


class RunTimes:
    def __init__(self, process: Process, on_ended: Callable[[Thread], None]) -> None:
        self._process = process
        self._on_ended = on_ended
        self.lively: list[Thread] = []  # ran lately, the latest last; they are looked at first
        self._dormant: list[Thread] = []
        self._total = 0  # nanoseconds that the threads were seen to use, those that have ended included
        self._unexplained = 0  # of the clock, when all threads were last read

    def add(self, thread: Thread) -> None:
        self._dormant.append(thread)
        self.read([thread])
        self._unexplained -= thread.runtime  # or it would hide as much of other threads' time

    def remove(self, thread: Thread) -> None:
        (self.lively if thread in self.lively else self._dormant).remove(thread)

    def search(self, active: list[Thread], found: list[Thread], thorough: bool) -> bool:
        """Adds the threads that have run to `found`. False if some that is not listed must have run too.

        The clock lags for a thread that has only just got a CPU. `thorough` reads every lively one anyway.
        """
        clock = time.clock_gettime_ns(self._process.cpu_clock) - self._unexplained
        if active:
            found += self.read(active)
        if clock == self._total and not thorough:
            return True
        # Pools hand work to the thread that has waited longest, or shortest, and a thread that ran lately
        # is likely to again. So the search closes in from both ends of the order in which they last ran.
        lively = self.lively
        order, half = lively.copy(), len(lively) // 2
        order[::2], order[1::2] = lively[: half - 1 if half else None : -1], lively[:half]
        for thread in self.read(order, -1 if thorough else clock):
            lively.remove(thread)
            lively.append(thread)
            found.append(thread)
        if clock > self._total:
            for thread in self.read(self._dormant):
                self._dormant.remove(thread)
                lively.append(thread)
                found.append(thread)
        self._unexplained += clock - self._total
        return clock <= self._total

    def read(self, threads: Iterable[Thread], enough: int = -1) -> list[Thread]:
        """Those that have run since they were last read. Stops once all threads' time adds up to `enough`."""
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
        for thread in gone:
            self._on_ended(thread)
        return changed

    def runs_alone(self, thread: Thread) -> bool:
        """Whether this thread's time explains all that the clock has gained."""
        clock = time.clock_gettime_ns(self._process.cpu_clock) - self._unexplained
        if clock != self._total:
            self.read((thread,))
        return clock == self._total

    def sort(self) -> None:
        """Called before the threads' CPU time is billed."""
        threads = self._dormant + self.lively
        self.lively = [thread for thread in threads if thread.runtime != thread.billed]
        self._dormant = [thread for thread in threads if thread.runtime == thread.billed]
