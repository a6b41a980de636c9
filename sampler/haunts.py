"""The few stacks that a thread keeps waiting at, as pools and event loops do, recognised without a walk.

On a server most changes are of this kind, and what they cost is the memory that they touch while caches
are cold. Here all of a tick's threads share one system call, and each costs two comparisons: about a
third of a copy and a walk, on the `server` shape.
"""

from collections.abc import Callable

from stackreel.sampler.cpython.code import Code
from stackreel.sampler.cpython.copier import CHUNK, EXC_INFO, TOP, Copier, Copy
from stackreel.sampler.cpython.interpreter import Interpreter
from stackreel.sampler.cpython.walker import Walker
from stackreel.sampler.linux.memory import pack_ranges
from stackreel.sampler.linux.syscalls import Wait
from stackreel.sampler.records import Frame

_MAX_TAIL = 12  # frames
_MAX_HAUNTS = 12
_SLEEP = (Frame("[time.sleep]"),)


class Haunt:
    """A stack. Its tail is what comes after the thread's trunk."""

    __slots__ = ("depth", "frames", "headers", "placed", "seen", "sleeps", "tail", "usual_wait")

    def __init__(self, interpreter: Interpreter, data: bytes, walker: Walker, trunk_length: int) -> None:
        self.placed, self.frames, placed = walker.placed[:], walker.frames[:], walker.placed[trunk_length:]
        self.tail, self.depth = self.frames[self.placed[trunk_length - 1][4] :], placed[-1][4]
        site, _, at, stop, *_ = placed[-1]
        self.sleeps = interpreter.callees.at(site, data, at, stop, False) == _SLEEP
        callee = (at + site.callable_at, at + site.callable_at + 8) if self.sleeps else ()
        self.headers: Callable[[bytes], tuple[int, ...]]
        self.headers = interpreter.frame_headers([frame[2] for frame in placed], callee).unpack_from
        self.seen = self.headers(data)
        # Set where the thread sleeps or waits for a condition. With the GIL free, that is its state.
        self.usual_wait: Wait | None = None


class Haunts:
    """The trunk is the frames that have stayed the same, byte for byte, from one wait to the next."""

    __slots__ = (
        "_codes", "_interpreter", "_state", "by_top", "chunk", "good_through", "in_step", "no_generator",
        "size", "status_at", "trunk", "trunk_depth", "trunk_length", "vector",
    )  # fmt: skip

    def __init__(self, copier: Copier) -> None:
        self._interpreter, self._state = copier.interpreter, copier.state
        self.trunk = b""
        self.trunk_length = self.trunk_depth = 0  # in placed frames, and in visible ones
        self.by_top: dict[int, list[Haunt]] = {}  # of the data stack
        self.chunk = 0  # as the thread state has it at each
        self.no_generator = copier.no_generator
        self.in_step = False  # the walker's stack begins with the trunk
        self.vector = b""  # what to read: the data stack, then the thread state
        self.status_at = self.size = self.good_through = 0
        self._codes: set[Code] = set()

    def learn(self, walker: Walker, copy: Copy) -> None:
        """The walker has just walked this copy, of a waiting thread."""
        data, aim, status = copy
        placed = walker.placed
        if len(aim.chunks) != 1 or status[EXC_INFO] != aim.no_generator or not walker.ends_at(status[TOP]):
            return
        if not self.in_step:
            length = min(walker.unchanged, len(placed) - 1)
            if len(placed) - length > _MAX_TAIL or not length:
                return
            self._forget()
            self.trunk_length, self.trunk_depth = length, placed[length - 1][4]
            self.trunk, self.in_step = data[: placed[length - 1][3]], True
        if not 0 < len(placed) - self.trunk_length <= _MAX_TAIL:
            return
        if any(haunt.headers(data) == haunt.seen for haunt in self.by_top.get(status[TOP], ())):
            return
        if sum(map(len, self.by_top.values())) >= _MAX_HAUNTS or status[CHUNK] != self.chunk:
            self._forget()
        self.chunk = status[CHUNK]
        haunt = Haunt(self._interpreter, data, walker, self.trunk_length)
        self.by_top.setdefault(status[TOP], []).append(haunt)
        self._codes.update(frame[0].code for frame in placed)
        self.good_through = min(code.good_through for code in self._codes)
        self.status_at = max(self.status_at, placed[-1][3])
        state_range = self._interpreter.status_ranges(self._state)[0]
        self.size = self.status_at + state_range[1]
        self.vector = pack_ranges([(status[CHUNK], self.status_at), state_range])

    def renew(self, epoch: int) -> bool:
        """Checks the code objects, whose entries have expired."""
        if good := self._interpreter.codes.check(self._codes, epoch):
            self.good_through = min(code.good_through for code in self._codes)
        else:
            self.drop()
        return good

    def drop(self) -> None:
        self._forget()
        self.trunk, self.in_step = b"", False

    def _forget(self) -> None:
        self.by_top.clear()
        self._codes.clear()
        self.vector, self.status_at = b"", 0
