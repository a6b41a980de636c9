"""From a copy of a thread's memory to the stack that it proves (3.11+).

Frames lie side by side in the data stack, with the remains of returned frames after them. The thread
state is copied some hundred nanoseconds later, which is several calls later, so it cannot say where a
running stack ends. The walk therefore goes up from the root and lets each frame speak for itself:

- A frame that has returned rests on its return instruction, or from 3.14 has lost its code.
- Up to 3.13, `stacktop` is -1 exactly while a frame executes, or waits for a call through C.
- A frame that links straight to its caller needs a caller whose instruction can do that, and whose
  value stack names no other function.

A frame entered from C links to an entry frame on the C stack (3.12+). Those are not copied, but their
addresses fall with depth, which places the running generators among the other frames.
"""

import struct
from collections.abc import Sequence

from stackreel.sampler.cpython.bytecode import (
    CALLS,
    ENTERS_C,
    INLINES,
    ITERATES,
    PRELUDE,
    RETURNS,
    SHIM,
    STARTS,
)
from stackreel.sampler.cpython.code import Site
from stackreel.sampler.cpython.copier import EXC_INFO, TOP, Aim, Copy
from stackreel.sampler.cpython.generators import Generator, read_generator, running_generators
from stackreel.sampler.cpython.interpreter import Interpreter
from stackreel.sampler.records import CUT, Frame

# What the thread could do during the copy: run on, nothing but be caught halfway through a call, nothing.
MOVING, HELD, WAITING = range(3)

FOREVER = 1 << 62
_EXECUTING = -1
_MAX_C_STEP = 256 << 10  # of the C stack, between one entry frame and the next
_MAX_DRIFT = 1024  # of the top of the data stack, between two ranges of one copy

# A frame of the stack: its site; its address; where its bytes start and stop in the copy; the depth of
# the visible stack with it; the nearest entry frame below it; `stacktop`, or from 3.14 `stackpointer`.
Placed = tuple[Site, int, int, int, int, int, int]


class Walker:
    """One thread's stack. Each walk starts after the frames whose bytes have not changed since the last."""

    __slots__ = (
        "_borrowed",
        "_data",
        "_entry",
        "_floor",
        "_good_through",
        "_interpreter",
        "_lasting",
        "_reusable",
        "frames",
        "moved",
        "placed",
        "unchanged",
    )

    def __init__(self, interpreter: Interpreter, below: Sequence[Frame] = ()) -> None:
        """`below` is the thread's stack in the interpreter from which it entered this one."""
        self._floor = len(below)
        self._interpreter = interpreter
        self._data = b""
        self._entry = 0
        self._lasting = False  # two more looks at the thread state also found a generator running
        self.unchanged = 0  # placed frames that the last walk found the same, byte for byte
        self._reusable = 0  # leading frames that stand as long as the copy is the same up to their end
        self._good_through = FOREVER  # the earliest epoch at which the code of one of those expires
        self.placed: list[Placed] = []
        self.frames = list(below)
        self._borrowed = False  # those two lists are not ours to change
        self.moved = False  # the last walk found a frame changed, if only in a variable

    def walk(self, copy: Copy, epoch: int, mode: int) -> tuple[int, int]:
        """Updates `frames`. Says how many were left alone, and how many show no sign of being new calls."""
        data, aim, status = copy
        if self._borrowed:
            self.placed, self.frames, self._borrowed = self.placed[:], self.frames[:], False
        placed, old_data = self.placed, self._data
        same = self._count_unchanged(data, status[TOP], epoch)
        common = placed[same - 1][4] if same else self._floor
        old, self._data = placed[same:], data
        del placed[same:], self.frames[common:]
        self._extend(data, aim, status, epoch, mode)
        return common, self._count_kept(old, old_data, placed[same:], 0, common)

    def jump(self, data: bytes, same: int, common: int, placed: list[Placed], frames: list[Frame]) -> int:
        """Takes over what an earlier walk found, whose first `same` frames are as now. Returns `kept`."""
        old, old_data, self._data = self.placed, self._data, data
        self.placed, self.frames, self._borrowed = placed, frames, True
        self._reusable = same
        return self._count_kept(old, old_data, placed, same, common)

    def ends_at(self, top: int) -> bool:
        """Whether the stack is whole, lies in the data stack alone, and fills it up to `top`."""
        return self._reusable == len(self.placed) > 0 and self.placed[-1][1] + self.placed[-1][0].size == top

    def begins_with(self, data: bytes, count: int) -> bool:
        return self._reusable >= count > 0 and self._data.startswith(data)

    def _count_kept(
        self, old: list[Placed], old_data: bytes, new: list[Placed], index: int, kept: int
    ) -> int:
        self.moved = True
        while index < len(old) and index < len(new):
            was, was_address, was_at, was_stop, _, _, _ = old[index]
            site, address, at, stop, depth, _, _ = new[index]
            if was.code is not site.code or was_address != address or site.unit < was.loop_start:
                return kept
            kept = depth
            # A frame does not change while it waits for its callee, so if it did, that call has ended.
            if was is not site or old_data[was_at:was_stop] != self._data[at:stop]:
                return kept
            index += 1
        self.moved = len(old) != len(new)
        return kept

    def _count_unchanged(self, data: bytes, top: int, epoch: int) -> int:
        placed, old, same_start = self.placed, memoryview(self._data), data.startswith
        low, high = 0, self._reusable
        hint = self.unchanged
        if 0 < hint <= high:  # the answer is mostly last time's, which two probes confirm
            if not same_start(old[: placed[hint - 1][3]]):
                high = hint - 1
            elif hint == high or not same_start(old[: placed[hint][3]]):
                low = high = hint
            else:
                low = hint + 1
        while low < high:
            middle = low + high >> 1
            if same_start(old[: placed[middle][3]]):
                low = middle + 1
            else:
                high = middle
        while low and 0 <= placed[low - 1][1] - top < _MAX_DRIFT:  # an exception can leave no trace
            low -= 1
        self.unchanged = low
        if low and self._good_through < epoch:
            codes = {frame[0].code for frame in placed[:low]}
            low *= self._interpreter.codes.check(codes, epoch)
            self._good_through = min([code.good_through for code in codes])
        if not low:
            self._good_through = FOREVER
        return low

    def _extend(self, data: bytes, aim: Aim, status: Sequence[int], epoch: int, mode: int) -> None:
        """Dense because it runs for each frame of each sample: it is most of the cost on `busy`."""
        interpreter, placed, frames = self._interpreter, self.placed, self.frames
        layout, codes, unpack = interpreter.layout, interpreter.codes, interpreter.frame_header.unpack_from
        sites, functions, good_through = codes.sites, codes.functions, self._good_through
        marked, header = layout.frame_stacktop >= 0, layout.frame_localsplus
        words = memoryview(data)[: aim.status_at].cast("Q")
        generators = running_generators(interpreter, data, aim, epoch) if aim.generators else []
        if generators:  # they were copied a moment after the frames, and may have started only then
            looks = (status[EXC_INFO], struct.unpack_from("Q", data, aim.size - 8)[0])
            self._lasting = mode != MOVING or aim.no_generator not in looks
        stack_top, reusable, doubtful, cut = status[TOP], FOREVER, FOREVER, False
        if placed:
            caller, caller_address, caller_at, resume, _, entry, caller_top = placed[-1]
            caller_role = caller.role
        else:
            caller_address, caller_role, caller_at, resume, entry, caller_top = -1, ENTERS_C, 0, 0, 0, -1

        for chunk in aim.chunks:
            if chunk is None:
                frames.append(CUT)
                reusable, entry = min(reusable, len(placed)), 0
                continue
            at, end, base = chunk
            newest = base == aim.chunk
            base -= at
            # The first slot of the first chunk is never used.
            at = max(resume, at + layout.chunk_data + (0 if words[at >> 3] else 8))
            end = (min(end, stack_top - base) if mode and newest else end) - header
            still = mode == WAITING or not newest
            while at <= end:
                code_word, previous, pointer, top, from_c = unpack(data, at)
                site = sites.get(pointer)
                if site is None or site.code_word != code_word or site.code.good_through < epoch:
                    if code_word <= 1 or (code_word & 6 and not still):
                        break
                    linked = (
                        previous == caller_address
                        or previous in aim.generators
                        or self._may_enter(entry, previous)
                    )
                    if base + at >= stack_top and not (still or linked):
                        break  # remains, which are not worth a read
                    site = codes.site(code_word, pointer, epoch, interpreter.tlbc_index(data, at))
                    if site is None:
                        cut = still or base + at + (0 if codes.orphaned else _MAX_DRIFT) < stack_top
                        break
                role = site.role
                if role & (RETURNS | PRELUDE):
                    if still:  # on its way in or out; a finalizer may run above it
                        at += site.size
                        reusable = min(reusable, len(placed))
                        continue
                    if role & PRELUDE or (marked and top != _EXECUTING):
                        break

                if previous != caller_address or from_c:
                    count, self._entry = len(placed), entry
                    generated = generators or previous in aim.generators
                    if role & STARTS and not still and (generated or not self._may_link(previous)):
                        break
                    if base + at >= stack_top and not (still or generated):
                        if not caller_role & ENTERS_C or (marked and caller_top != _EXECUTING):
                            break
                        if marked:
                            doubtful = min(doubtful, count)
                    if self._place_callers(previous, generators, data, aim, epoch):
                        reusable = min(reusable, count)
                    entry = self._entry
                elif not still:
                    if not caller_role & INLINES or caller_top == _EXECUTING:
                        break
                    function = words[at + layout.frame_function >> 3] & ~1
                    functions.add(function)
                    if caller_role & CALLS:
                        slot = caller_at + header + 8 * caller_top if marked else caller_top - base
                        if caller_at < slot < at:
                            called = (words[slot >> 3] or words[slot + 8 >> 3]) & ~1
                            if called != function and called in functions:
                                cut = not role & (STARTS | RETURNS)
                                break

                if top == _EXECUTING:
                    doubtful = FOREVER
                if not role & SHIM:
                    frames.append(site.frame)
                if site.code.good_through < good_through:
                    good_through = site.code.good_through
                caller_address, caller_role, caller_at, caller_top = base + at, role, at, top
                at += site.size
                placed.append((site, caller_address, caller_at, at, len(frames), entry, top))
            if cut:
                break

        if doubtful < len(placed):  # entered from C, past the top, and nothing executes: an exception left it
            del placed[doubtful:]
            del frames[placed[-1][4] if placed else self._floor :]
        self._reusable, self._good_through = min(reusable, len(placed)), good_through
        if cut:
            self._mark_cut()
        elif generators or status[EXC_INFO] != aim.no_generator:
            self._entry = entry
            self._place_leaves(generators, data, aim, status, mode)

    def _place_callers(
        self, link: int, generators: list[Generator], data: bytes, aim: Aim, epoch: int
    ) -> bool:
        """Places what stands between the last frame and one that links to `link`. True if anything does."""
        interpreter, count = self._interpreter, len(self.frames)
        if link == self._last_address():
            return False
        if link in aim.generators and any(link == generator.address for generator in generators):
            while (generator := generators.pop()).address != link:
                self._place_if_linked(generator, 0)
            if not self._place_if_linked(generator, 0):
                self._mark_cut()
                self._place(generator, generator.site.frame)
        elif link not in aim.generators and self._may_enter(self._entry, link):
            if generators and not (self._lasting or self._last_holds(generators[-1], data)):
                generators.clear()
            while generators and self._place_if_linked(generators[-1], link):
                generators.pop()
            self._entry = link
        elif stopped := read_generator(interpreter, data, aim, link, epoch):
            # It ran when its callee was copied and has moved on since, so its line is not known.
            if not self._last_holds(stopped, data):
                self._mark_cut()
            self._place(stopped, stopped.site.frame._replace(line=0))
        else:
            self._mark_cut()
        return len(self.frames) != count

    def _place_leaves(
        self, generators: list[Generator], data: bytes, aim: Aim, status: Sequence[int], mode: int
    ) -> None:
        """No frame vouches for these, and they were copied a moment after the data stack."""
        if mode == MOVING and self.placed:
            site, address, *_ = self.placed[-1]
            agrees = address + site.size == status[TOP] and status[EXC_INFO] != aim.no_generator
            if not (generators and self._last_holds(generators[-1], data)):
                if not (agrees and site.role & ENTERS_C):
                    return
                if generators and not self._lasting:
                    return
        while generators and self._place_if_linked(generators[-1], 0):
            generators.pop()
        layout = self._interpreter.layout
        innermost = status[EXC_INFO] - layout.gen_exc_state + layout.gen_iframe
        missed = status[EXC_INFO] != aim.no_generator and innermost not in aim.generators
        if (generators and mode) or (missed and self.placed and self.placed[-1][0].role & ITERATES):
            self._mark_cut()

    def _place_if_linked(self, generator: Generator, lowest_entry: int) -> bool:
        if generator.previous != self._last_address():
            if generator.previous <= lowest_entry or not self._may_enter(self._entry, generator.previous):
                return False
            self._entry = generator.previous
        self._place(generator, generator.site.frame)
        return True

    def _place(self, generator: Generator, frame: Frame) -> None:
        site, address, at, stop, _, top = generator
        self.frames.append(frame)
        self.placed.append((site, address, at, stop, len(self.frames), self._entry, top))

    def _may_link(self, address: int) -> bool:
        return address == self._last_address() or self._may_enter(self._entry, address)

    def _may_enter(self, outer: int, address: int) -> bool:
        """Whether an entry frame can lie at `address`, given the nearest one below it."""
        return self._interpreter.layout.frame_is_entry < 0 and (
            not outer or 0 < outer - address < _MAX_C_STEP
        )

    def _last_address(self) -> int:
        return self.placed[-1][1] if self.placed else 0

    def _last_holds(self, generator: Generator, data: bytes) -> bool:
        """Whether the last frame is at an instruction that iterates, and has this generator at hand."""
        if not self.placed:
            return False
        site, _, at, stop, *_ = self.placed[-1]
        layout = self._interpreter.layout
        slots = memoryview(data)[at + layout.frame_localsplus : min(stop, len(data) & ~7)].cast("Q")
        owner = generator.address - layout.gen_iframe
        return bool(site.role & ITERATES) and (owner in slots or owner | 1 in slots)

    def _mark_cut(self) -> None:
        if not self.frames or self.frames[-1] is not CUT:
            self.frames.append(CUT)
