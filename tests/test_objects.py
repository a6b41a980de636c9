import contextlib
import ctypes
import functools
import json
import os

from hypothesis import given, settings
from hypothesis import strategies as st
from support import VERSIONS, on_versions

from stackreel.sampler.cpython import names
from stackreel.sampler.cpython.code import CodeCache
from stackreel.sampler.cpython.finder import find_runtime
from stackreel.sampler.cpython.live import LiveFrames
from stackreel.sampler.cpython.objects import MAX_TEXT, Objects
from stackreel.sampler.cpython.tasks import Task, TaskReader
from stackreel.sampler.linux.memory import Memory, Unreadable


def start(targets, threads, **options):
    process = targets.start("objects.py", threads, **options)
    runtime, memory = find_runtime(process.pid), Memory(process.pid)
    targets.callback(memory.close)
    interpreter = memory.word(runtime.address + runtime.layout.runtime_interpreters_head)
    return process, json.loads(process.ready), Objects(memory, runtime), interpreter


def rename(process, line):
    print(line, file=process.stdin, flush=True)
    return int(process.stdout.readline())


@on_versions(VERSIONS)
def test_objects_and_thread_names(targets, python):
    process, told, objects, interpreter = start(targets, 3, python=python)
    expected = [text[:MAX_TEXT].replace("\udcff", "\\udcff") for _, text in told["texts"]]
    assert [objects.text(address) for address, _ in told["texts"]] == expected
    assert objects.texts([8, told["data"], *(address for address, _ in told["texts"])]) == ["", "", *expected]
    assert objects.bytes(told["data"]) == bytes(range(256))
    assert [objects.integer(item) for item in objects.items(told["numbers"])] == [0, 7, 1 << 47]

    assert objects.integer(objects.lookup(told["mapping"], "key299")) == 299
    assert objects.lookup(told["mapping"], "key7") == objects.lookup(told["mapping"], "key") == 0
    assert objects.text(objects.lookup(told["general"], "name")) == "text"
    assert objects.lookup(objects.module(interpreter, "__main__"), "data") == told["data"]
    for instance in told["instances"]:
        attributes = objects.attributes(instance)
        assert objects.texts([attributes["first"], attributes["second"]]) == ["one", "two"]
        assert objects.attribute(instance, "unset") == 0
    assert [objects.type_of(at).name for at in told["instances"][2:]] == ["Plain", "Mixed", "OnBuiltin"]

    reader = names.ThreadNames(objects, interpreter)
    assert reader.read() == {int(ident): name for ident, name in told["names"].items()}
    # The second line's last name takes the address that the first line's had.
    for line in ("job-0 job-1", "job-2 job-3", "job-4 job-5 job-6"):
        ident = rename(process, line)
        assert reader.read()[ident] == line.split()[-1]


def test_many_threads_are_named_and_checked_in_turn(targets):
    process, told, objects, interpreter = start(targets, 300)
    reader = names.ThreadNames(objects, interpreter)
    assert len(reader.read()) == names.MAX_NAMED
    assert reader.is_behind
    reader.read()
    assert reader.read() == {int(ident): name for ident, name in told["names"].items()}
    assert not reader.is_behind
    ident = rename(process, "renamed")
    assert [reader.read()[ident] for _ in range(300 // names.MAX_CHECKED + 1)][-1] == "renamed"


WORDS = 48


@settings(max_examples=300)
@given(st.data())
def test_garbage_is_unreadable_and_nothing_worse(data):
    """Objects in this process whose fields are true types, pointers to one another, or anything."""
    runtime = own_runtime()
    block = (ctypes.c_uint64 * WORDS)()
    base = ctypes.addressof(block)
    word = st.one_of(
        st.sampled_from([*runtime.symbols.values(), id(Objects)]),
        st.integers(0, WORDS - 1).map(lambda n: base + 8 * n),
        st.integers(0, 255),
        st.integers(0, 2**64 - 1),
    )
    block[:] = data.draw(st.lists(word, min_size=WORDS, max_size=WORDS))
    with contextlib.closing(Memory(os.getpid())) as memory:
        objects = Objects(memory, runtime)
        readers = [
            objects.text,
            objects.bytes,
            objects.integer,
            objects.items,
            objects.attributes,
            objects.entries,
        ]
        tasks = TaskReader(LiveFrames(objects, CodeCache(objects), int), base)
        starts = range(base, base + 4 * WORDS, 8)
        assert len(tasks.follow([Task(at, at, at, at) for at in starts] + tasks.read(starts))) >= len(starts)
        for address in range(base, base + 4 * WORDS, 8):
            for read in (*readers, lambda at: objects.lookup(at, "key")):
                with contextlib.suppress(Unreadable):
                    if isinstance(value := read(address), str):
                        assert len(value.encode()) <= 6 * MAX_TEXT


@functools.cache
def own_runtime():
    return find_runtime(os.getpid())
