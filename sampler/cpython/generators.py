"""Generators and coroutines in a copy. Their frames are on the heap, inside the objects (3.11+)."""

import struct
from typing import NamedTuple

from stackreel.sampler.cpython.code import Site
from stackreel.sampler.cpython.copier import GENERATOR_COPY, Aim
from stackreel.sampler.cpython.interpreter import Interpreter

_word = struct.Struct("Q").unpack_from


class Generator(NamedTuple):
    site: Site
    address: int  # of its frame
    at: int  # where the frame's bytes start and stop in the copy
    stop: int
    previous: int
    top: int


def read_generator(
    interpreter: Interpreter, data: bytes, aim: Aim, address: int, epoch: int
) -> Generator | None:
    """The generator whose frame is at `address`, running or not, if the copy holds one there."""
    layout, codes = interpreter.layout, interpreter.codes
    if not (at := aim.generators.get(address)):
        return None
    start = at - layout.gen_iframe
    if _word(data, start + layout.object_type)[0] not in interpreter.generator_types:
        return None
    code_word, previous, pointer, top, _ = interpreter.frame_header.unpack_from(data, at)
    site = codes.sites.get(pointer)
    if site and code_word <= 1:  # from 3.14 one that has finished keeps only its instruction pointer
        code_word = site.code_word
    if site is None or site.code_word != code_word or site.code.good_through < epoch:
        site = codes.site(code_word, pointer, epoch, interpreter.tlbc_index(data, at))
    if site is None:
        return None
    return Generator(site, address, at, min(at + site.size, start + GENERATOR_COPY), previous, top)


def running_generators(interpreter: Interpreter, data: bytes, aim: Aim, epoch: int) -> list[Generator]:
    """Innermost first. Each links its exception state to that of the next one out, or to the thread's."""
    layout = interpreter.layout
    to_state = layout.gen_exc_state - layout.gen_iframe
    link, flag = to_state + layout.exc_previous_item, layout.gen_frame_state - layout.gen_iframe
    inner = {}
    for address, at in aim.generators.items():
        outer = _word(data, at + link)[0]
        if outer and (outer not in inner or data[at + flag] == layout.gen_executing):
            inner[outer] = address
    running, item = [], aim.no_generator
    while address := inner.pop(item, 0):
        # Cython's coroutines join the chain too, and have no frame.
        if (generator := read_generator(interpreter, data, aim, address, epoch)) and generator.previous:
            running.append(generator)
        item = address + to_state
    running.reverse()
    return running
