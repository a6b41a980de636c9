"""About a second of one process, as it is stored, and how to cut it at any moment."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from stackreel.daemon.query.selection import END_OF_TIME, SECOND
from stackreel.daemon.store.chunks import Chunk, Entry, Process, Thread, decode
from stackreel.sampler.records import CONTINUED, RUN_FIELDS, Activity, Samples, ThreadRuns

_LONGEST = 30 * 86400 * SECOND
_MOST_TICKS = 200_000


class Batch(NamedTuple):
    """The numbers in `samples` are the chunk's: look them up in `chunk.stack` and `chunk.state`."""

    process: Process
    chunk: Chunk
    block: int
    samples: Samples
    start: int  # wall time
    end: int

    @classmethod
    def decode(cls, chunk: Chunk, entry: Entry) -> "Batch":
        """Raises ValueError for a record that contradicts itself."""
        samples = decode(entry.fields, Samples)
        key, start, interval, ticks, missed, cpu, threads = samples
        start += chunk.offset
        length = (ticks + sum(missed[1::2])) * interval
        valid = interval > 0 and min(start, ticks, cpu, *missed) >= 0 and not len(missed) % 2
        if not (valid and ticks <= _MOST_TICKS and length < _LONGEST and start + length < END_OF_TIME):
            raise ValueError
        if missed[::2] != sorted(missed[::2]):
            raise ValueError
        for _, cpu, first_tick, runs, boosts in threads:
            lengths = runs[::RUN_FIELDS]
            if len(runs) % RUN_FIELDS or cpu < 0 or first_tick < 0:
                raise ValueError
            if runs and (min(lengths) < 0 or first_tick + sum(lengths) > ticks):
                raise ValueError
            if boosts and (len(boosts) % 2 or min(boosts) < 0 or max(boosts[::2]) >= len(lengths)):
                raise ValueError
        return cls(chunk.process[key], chunk, entry.block, samples, start, start + length)

    def thread(self, tid: int) -> Thread:
        return self.chunk.thread(self.samples.process, tid, self.block)

    def has_activity(self, stored: ThreadRuns, activity: Activity) -> bool:
        return not self.chunk.states_with[activity].isdisjoint(stored.runs[2::RUN_FIELDS])

    def slot_starts(self) -> Callable[[int], int]:
        """From a tick to the wall time at which its slot began."""
        start, interval, missed = self.start, self.samples.interval, self.samples.missed
        if not missed:
            return lambda tick: start + tick * interval
        indices, before = missed[::2], [0, *accumulate(missed[1::2])]
        return lambda tick: start + (tick + before[bisect_left(indices, tick + 1)]) * interval

    def holes(self, shortest: int) -> Iterator[tuple[int, int]]:
        """The wall times between which every slot was missed."""
        interval, missed, passed = self.samples.interval, self.samples.missed, 0
        for tick, count in zip(missed[::2], missed[1::2], strict=True):
            if count * interval >= shortest:
                start = self.start + (tick + passed) * interval
                yield start, start + count * interval
            passed += count

    def clip(self, since: int, until: int) -> "Batch | None":
        """The slots that begin in that range. Adjoining ranges add up to the whole, to the microsecond."""
        if since <= self.start and self.end <= until:
            return self
        key, _, interval, ticks, missed, cpu, threads = self.samples
        slots = (self.end - self.start) // interval
        low, high = (min(slots, max(0, -((self.start - edge) // interval))) for edge in (since, until))
        if low >= high:
            return None
        start, end = self.start + low * interval, self.start + high * interval
        slot_start = self.slot_starts()
        first, stop = (bisect_left(range(ticks), edge, key=slot_start) for edge in (start, end))

        kept_missed: list[int] = []
        passed = 0
        for tick, count in zip(missed[::2], missed[1::2], strict=True):
            if (inside := min(high, tick + passed + count) - max(low, tick + passed)) > 0:
                kept_missed += tick - first, inside
            passed += count

        def share(total: int) -> int:
            return total * high // slots - total * low // slots

        clipped = [_clip_runs(thread, first, stop, share(thread.cpu)) for thread in threads]
        samples = Samples(
            key, start - self.chunk.offset, interval, stop - first, kept_missed, share(cpu), clipped
        )
        return self._replace(samples=samples, start=start, end=end)


def _clip_runs(thread: ThreadRuns, first: int, stop: int, cpu: int) -> ThreadRuns:
    old_boosts = dict(zip(thread.boosts[::2], thread.boosts[1::2], strict=True))
    runs: list[int] = []
    boosts: list[int] = []
    tick = thread.first_tick
    for index, (ticks, stack, state, kept) in enumerate(zip(*[iter(thread.runs)] * RUN_FIELDS, strict=True)):
        if tick >= stop:
            break
        low, high = max(0, first - tick), min(ticks, stop - tick)
        if low < high:
            if boost := old_boosts.get(index):
                boosts += len(runs) // RUN_FIELDS, boost * high // ticks - boost * low // ticks
            runs += high - low, stack, state, CONTINUED if low else kept
        tick += ticks
    return ThreadRuns(thread.tid, cpu, max(0, thread.first_tick - first) if runs else 0, runs, boosts)
