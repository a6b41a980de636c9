"""From payloads to chunks: definitions are decoded at once, other records when a query asks for them.

A recording is untrusted. Types are checked as records are decoded, a record that fails counts as
damage, and a number that was never defined stands for [damaged].
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgpack
import msgspec

from stackreel.config.errors import StackreelError
from stackreel.daemon.store.blocks import FORMAT, StoreKind
from stackreel.daemon.store.stacks import DAMAGED, Stacks
from stackreel.sampler import records
from stackreel.sampler.records import Activity, Frame, Kind, State

T = TypeVar("T")
K = TypeVar("K")

MALFORMED = (ValueError, TypeError, LookupError, RecursionError, msgpack.UnpackException)
# A chunk with more bytes of records than this is handed on in parts, which share its definitions.
PART_SIZE = 48 << 20
MAX_DEFINITIONS = 4_000_000
_LOST_STATE = State(Activity.SLEEP, DAMAGED.name)
_LATEST = 1 << 57  # microseconds; early enough for `datetime`, even when two are added


class Process(NamedTuple):
    """Equal in every chunk that has it. A pid that ran exec, or was enrolled again, is another one."""

    pid: int
    service: str
    program: str
    python: str
    enrolled: int  # monotonic


class Thread(NamedTuple):
    process: Process
    tid: int
    name: str
    python: bool  # it has a Python thread state

    @property
    def key(self) -> tuple[Process, int]:
        """Stays the same when the thread is renamed."""
        return self.process, self.tid

    @property
    def label(self) -> str:
        return self.name or f"thread {self.tid}"


class Entry(NamedTuple):
    """A record that is still packed."""

    kind: str
    key: int | None  # its first field, which names the process; None for all of them
    fields: bytes  # a msgpack array
    block: int
    written: int  # wall time of its block


class Memo(dict[K, T]):
    """A dictionary that computes what it lacks. A hit costs a third of a call to `functools.cache`."""

    def __init__(self, compute: Callable[[K], T]) -> None:
        self._compute = compute

    def __missing__(self, key: K) -> T:
        value = self[key] = self._compute(key)
        return value


_DECODERS: Memo[Any, Any] = Memo(msgspec.msgpack.Decoder)


def decode(fields: bytes, shape: type[T]) -> T:
    decoded: T = _DECODERS[shape].decode(fields)
    return decoded


class Chunk:
    """`stack[n]`, `state[n]`, `frame(n)` and `string(n)` give what the chunk's numbers stand for."""

    def __init__(self, stacks: Stacks, offset: int) -> None:
        self.offset = offset  # add it to a record's time to get wall time
        self.header: dict[str, Any] = {}
        self.entries: list[Entry] = []
        self.size = 0
        self.damage: list[tuple[int, int]] = []  # wall times between which something was lost
        self.process: Memo[int, Process] = Memo(lambda key: Process(0, DAMAGED.name, "", "", key))
        self.stack: Memo[int, int] = Memo(self._find_stack)  # a number in the query's Stacks
        self.state: Memo[int, State] = Memo(lambda _: _LOST_STATE)
        self.states_with: Memo[Activity, set[int]] = Memo(
            lambda activity: {number for number, state in self.state.items() if state.activity is activity}
        )
        self.stack[0] = 0
        self._stacks = stacks
        self._strings = {0: ""}
        self._frames: dict[int, tuple[int, ...]] = {}
        self._frame_numbers: Memo[int, int] = Memo(lambda number: stacks.frame_number(self.frame(number)))
        self._nodes: dict[int, tuple[int, ...]] = {}
        self._threads: dict[tuple[int, int], list[tuple[int, Thread]]] = {}

    def string(self, number: int) -> str:
        return self._strings.get(number, DAMAGED.name)

    def frame(self, number: int) -> Frame:
        if number not in self._frames or self._frames[number][0] not in self._strings:
            return DAMAGED
        name, file, line, first_line = self._frames[number]
        return Frame(self._strings[name], self.string(file), line, first_line)

    def thread(self, key: int, tid: int, block: int) -> Thread:
        """The thread as it was named at that block, or else as it was named first."""
        if not (history := self._threads.get((key, tid))):
            return Thread(self.process[key], tid, "", True)
        for since, thread in reversed(history):
            if since <= block:
                return thread
        return history[0][1]

    def _find_stack(self, number: int) -> int:
        known, nodes = self.stack, self._nodes
        unknown = []
        while number not in known:
            distance, frame = nodes.get(number, (0, 0))
            if distance <= 0:
                known[number] = self._stacks.add([DAMAGED])
                break
            unknown.append((number, frame))
            number -= distance
        stack = known[number]
        child, frame_numbers = self._stacks.child, self._frame_numbers
        for number, frame in reversed(unknown):
            stack = known[number] = child(stack, frame_numbers[frame])
        return stack

    def add(self, entry: Entry) -> None:
        if entry.kind == Kind.STRINGS:
            first, texts = decode(entry.fields, tuple[int, list[str]])
            _define(self._strings, first, texts)
        elif entry.kind in (Kind.FRAMES, Kind.STACKS):
            first, flat = decode(entry.fields, tuple[int, list[int]])
            table, width = (self._frames, 4) if entry.kind == Kind.FRAMES else (self._nodes, 2)
            _define(table, first, zip(*[iter(flat)] * width, strict=True))
        elif entry.kind == Kind.STATES:
            first, states = decode(entry.fields, tuple[int, list[State]])
            _define(self.state, first, states)
            self.states_with.clear()
        elif entry.kind == Kind.PROCESS:
            key, *fields = decode(entry.fields, records.Process)
            self.process[key] = Process._make(fields)
        elif entry.kind == Kind.THREADS:
            key, threads = decode(entry.fields, records.Threads)
            for tid, name, python in threads:
                history = self._threads.setdefault((key, tid), [])
                since = history.pop()[0] if history and not history[-1][1].name else entry.block
                history.append((since, Thread(self.process[key], tid, name, python)))
        else:
            self.entries.append(entry)
            self.size += len(entry.fields) + 200


def _define(table: dict[int, T], first: int, items: Iterable[T]) -> None:
    table.update(zip(itertools.count(first), itertools.islice(items, MAX_DEFINITIONS)))
    if len(table) > MAX_DEFINITIONS:
        raise StackreelError(f"a chunk has over {MAX_DEFINITIONS:,} definitions; Stackreel did not write it")


def read_chunks(payloads: Iterable[bytes | None], stacks: Stacks, name: str) -> Iterator[Chunk]:
    """A chunk that was handed on in part is emptied and used again, so take what you need at once."""
    chunk: Chunk | None = None
    identity: list[int] = []
    written = 0
    damaged = False
    for block, payload in enumerate(payloads):
        try:
            clock, entries = _split(payload or b"", block)
        except MALFORMED:
            damaged = True
            continue
        starts = bool(entries) and entries[0].kind == StoreKind.CHUNK
        if chunk and damaged:
            chunk.damage.append((min(written, clock[1]), clock[1]))
        if chunk is None or starts or clock[2:] != identity:
            if chunk:
                yield chunk
            first, chunk, identity = chunk is None, Chunk(stacks, clock[1] - clock[0]), clock[2:]
            if starts:
                chunk.header = _check_header(entries.pop(0), name)
            if not starts or (first and damaged):
                chunk.damage.append((clock[1], clock[1]))
        elif chunk.size > PART_SIZE:
            yield chunk
            chunk.entries, chunk.damage, chunk.size = [], [], 0
        damaged, written = False, clock[1]
        for entry in entries:
            try:
                chunk.add(entry)
            except MALFORMED:
                chunk.damage.append((written, written))
    if chunk:
        if damaged:
            chunk.damage.append((written, written))
        yield chunk


def _split(payload: bytes, block: int) -> tuple[list[int], list[Entry]]:
    unpacker = msgpack.Unpacker(max_buffer_size=len(payload) + 1)
    unpacker.feed(payload)
    kind, *clock = unpacker.unpack()
    if kind != StoreKind.CLOCK or not all(type(time) is int and 0 <= time < _LATEST for time in clock[:2]):
        raise ValueError
    entries = []
    while unpacker.tell() < len(payload):
        count = unpacker.read_array_header() - 1
        kind = unpacker.unpack()
        start = unpacker.tell()
        key = unpacker.unpack() if count else None
        for _ in range(count - 1):
            unpacker.skip()
        fields = _array_header(count) + payload[start : unpacker.tell()]
        entries.append(Entry(str(kind), key if type(key) is int else None, fields, block, clock[1]))
    return [clock[0], clock[1], *clock[2:]], entries


_array_header = functools.lru_cache(maxsize=64)(msgpack.Packer().pack_array_header)


def _check_header(entry: Entry, name: str) -> dict[str, Any]:
    try:
        (header,) = decode(entry.fields, tuple[dict[str, Any]])
    except MALFORMED:
        header = {}
    version = header.get("format")
    if type(version) is not int:
        raise StackreelError(f"{name} is not a Stackreel recording: its header has no format number")
    if version != FORMAT:
        raise StackreelError(
            f"{name} has format {version}, and this Stackreel reads format {FORMAT}; upgrade Stackreel"
        )
    return header
