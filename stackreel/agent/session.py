"""One trace's calls or locks in this process: its deadline, and what has been told to the daemon."""

from __future__ import annotations

from time import monotonic

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from .buffers import Buffer
    from .link import Link

LATE_SECONDS = 1000  # by which a stop may come after the deadline, as when C code keeps the GIL
ROWS_TO_A_MESSAGE = 16  # so that the longest rows fit


class MethodTable:
    """Numbers functions, or places in them. Any thread may add to it without a lock."""

    def __init__(self) -> None:
        # The first row stands for all that come after the table is full.
        self.rows: list[tuple[str, str, str, str]] = [("[other]", "", "0", "")]
        self._numbers: dict[tuple[str, str, str, str], int] = {}

    def number(self, name: str, file: str, line: int, label: str) -> int:
        row = name[: wire.MAX_TEXT], file[-wire.MAX_TEXT :], str(line), label[: wire.MAX_TEXT]
        if row not in self._numbers:
            # Leaves room for threads that pass this test at the same time.
            if (known := len(self.rows)) >= wire.MAX_METHODS - 1024:
                return 0
            self.rows.append(row)
            self._numbers.setdefault(row, self.rows.index(row, known))
        return self._numbers[row]


class Session:
    """Its methods need the link's lock."""

    def __init__(self, link: Link, start: wire.Message) -> None:
        seconds, self.threshold = wire.unpack_values(start.data)
        self.link = link
        self.id = start.session
        self.mode, *self.filters = start.text
        self.started = monotonic()
        self.deadline = self.started + seconds
        # For entry events. The half keeps every mark from being zero, and all sums of these are exact.
        self.origin = self.started // 1 - 0.5
        self.span = float(1 << int(max(0, seconds) + LATE_SECONDS).bit_length())
        self.dropped = 0
        self._rows_sent = 0

    def tell(
        self, kind: int, first: int = 0, second: int = 0, text: str = "", values: Sequence[float] = ()
    ) -> None:
        self.link.post(wire.pack(kind, self.id, first, second, [text], wire.pack_values(values)))

    def batch(self, kind: int, buffer: Buffer, data: bytes) -> bytes:
        return wire.pack(kind, self.id, buffer.tid, buffer.sequence, [buffer.name], data)

    def define(self, table: MethodTable) -> None:
        while rows := table.rows[self._rows_sent : self._rows_sent + ROWS_TO_A_MESSAGE]:
            fields = [field for row in rows for field in row]
            self.link.post(wire.pack(wire.METHODS, self.id, self._rows_sent, text=fields))
            self._rows_sent += len(rows)

    def send_rows(self, kind: int, table: MethodTable, buffer: Buffer, values: list[float]) -> None:
        width = wire.CALL_FIELDS if kind == wire.CALLS else wire.LOCK_FIELDS
        for first in range(0, len(values), wire.MAX_VALUES):
            part = values[first : first + wire.MAX_VALUES]
            if self.link.has_room():
                self.define(table)
                self.link.post(self.batch(kind, buffer, wire.pack_values(part)))
            else:
                # An unfinished row comes again, so nothing is lost with it.
                self.dropped += sum(not int(flags) & wire.UNFINISHED for flags in part[1::width])
