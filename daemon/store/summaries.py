"""The records of a summary. It is a closed chunk with these in place of samples, and times in wall time."""

from enum import StrEnum
from typing import NamedTuple

# Raised whenever summaries would come out differently, which makes readers pass over the older ones.
SUMMARY_VERSION = 1
SERIES_STEP = 10_000_000


class SummaryKind(StrEnum):
    PRESENCE = "presence"  # process, first, last, microseconds sampled, ticks
    TOTALS = "totals"  # StoredTotals, with all Python threads as one and no tasks
    THREAD_TOTALS = "thread_totals"  # StoredTotals
    SERIES = "series"  # process, then flat: number of the step since 1970, and a number for each column
    MARKS = "marks"  # StoredMarks
    END = "end"  # a summary without it is cut


class StoredTotals(NamedTuple):
    process: int
    cpu: int  # counted by the kernel
    # Kernel id, name, whether it runs Python, the kernel's CPU count, and flat rows of stack, state, weight.
    threads: list[tuple[int, str, bool, int, list[int]]]


class StoredMarks(NamedTuple):
    process: int
    marks: list[tuple[str, int, int, str]]  # kind, start, end, text
