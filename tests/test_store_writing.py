"""The store's writer, closing and retention, on real files and with no sampler."""

import os
import random
import shutil
import threading
import time
from pathlib import Path

import pytest
from daemons import stored_chunks

from stackreel.config.settings import Storage
from stackreel.daemon.housekeeping import Housekeeping, close_ended
from stackreel.daemon.store import retention, writing
from stackreel.daemon.store.blocks import FRAME_SIZE, ZSTD_MARK, Clock, pack_block, pack_record, split_blocks
from stackreel.daemon.store.closing import close_chunk
from stackreel.daemon.store.paths import ChunkFile, list_chunks
from stackreel.daemon.store.writing import Store

OWNER = 7


@pytest.fixture
async def store(tmp_path):
    return Store(Storage(str(tmp_path), max_age=86400 * 7, max_size=1 << 30, chunk_duration=10**9))


async def drain(store, number, padding=b"", wait=5):
    fresh = store.begin_block()
    store.commit([(OWNER, pack_record("note", number, padding))])
    await store.flush([OWNER], wait)
    return OWNER in fresh


def found(store, kind):
    return [
        [r[1:] for r in records if r[0] == kind] for _, records in stored_chunks(store.settings.directory)
    ]


def notes(store):
    return [[fields[0] for fields in chunk] for chunk in found(store, "note")]


async def test_chunks_stand_alone_and_are_compressed_in_frames(store):
    for number in range(6):
        await drain(store, number, b"x" * (FRAME_SIZE // 2))
    store.commit([], full=[OWNER])
    assert await drain(store, 6)
    assert not await drain(store, 7)
    await close_ended(store)
    (closed, first), (still_open, second) = stored_chunks(store.settings.directory)
    assert notes(store) == [[0, 1, 2, 3, 4, 5], [6, 7]]
    assert [record[0] for record in first[:2] + second[:2]] == ["clock", "chunk"] * 2
    assert Path(closed.path).read_bytes().count(ZSTD_MARK) == 3
    assert closed.start < first[0][2] <= closed.end and still_open.end is None
    assert {os.stat(path).st_mode & 0o077 for path in (closed.path, still_open.path, closed.folder)} == {0}
    await store.close(5)


async def test_what_does_not_compress_is_kept_beside_what_does(store):
    paddings = [random.Random(1).randbytes(FRAME_SIZE), b"x" * FRAME_SIZE]
    for number, padding in enumerate(paddings):
        await drain(store, number, padding)
    await store.close(5)
    await close_ended(store)
    ((closed, records),) = stored_chunks(store.settings.directory)
    assert [record[2] for record in records if record[0] == "note"] == paddings
    assert os.stat(closed.path).st_size < 1.01 * FRAME_SIZE


def test_a_chunk_cut_at_any_byte_keeps_its_whole_blocks(tmp_path):
    blocks = [pack_block(Clock(n, 1000 + n), pack_record("note", n)) for n in range(3)]
    data = b"".join(blocks)
    for length in range(len(data) + 1):
        chunk = ChunkFile(str(tmp_path), 1)
        Path(chunk.path).write_bytes(data[:length])
        whole = sum(data[:length].startswith(b"".join(blocks[: n + 1])) for n in range(3))
        assert sum(span.payload is not None for span in split_blocks(data[:length])) == whole
        closed = close_chunk(chunk)
        assert list_chunks(str(tmp_path)) == ([chunk._replace(end=999 + whole)] if whole else [])
        if closed:
            os.unlink(closed.path)


@pytest.mark.parametrize("step", ["fsync", "replace", "unlink"])
async def test_a_crash_while_closing_counts_nothing_twice(store, monkeypatch, step):
    await drain(store, 1)
    await store.close(5)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, step, lambda *_: exit())
        close_chunk(*list_chunks(store.stream(OWNER).folder))
    assert notes(store) == [[1]]
    Housekeeping(store).resume()
    await close_ended(store)
    assert notes(store) == [[1]]
    assert [Path(name).suffix for name in os.listdir(store.stream(OWNER).folder)] == [".reel"]


async def test_a_slow_disk_costs_bounded_memory_and_leaves_a_gap(store):
    await drain(store, 0)
    stalled = threading.Event()
    store.disk.run_in_executor(None, lambda: stalled.wait(30))
    size = writing.MAX_BACKLOG // 4
    for number in range(1, 50):
        await drain(store, number, b"x" * size, wait=0)
    assert store.stream(OWNER).backlog < writing.MAX_BACKLOG + 2 * size
    stalled.set()
    await store.flush([OWNER], 20)
    assert await drain(store, 50)
    assert notes(store) == [[0, 1, 2, 3, 4], [50]]
    [], [(process, start, end, reason)] = found(store, "gap")
    assert (process, reason) == (None, "the store's disk is too slow") and start < end
    await store.close(5)


async def test_writing_goes_on_after_the_store_is_deleted(store):
    await drain(store, 0)
    shutil.rmtree(store.settings.directory)
    await drain(store, 1)
    await store.stream(OWNER).current.sync()
    assert await drain(store, 2)
    assert notes(store) == [[2]]
    await store.close(5)


@pytest.mark.parametrize("step", [3600, -3600])
async def test_a_clock_step_ends_the_chunk(store, monkeypatch, step):
    await drain(store, 0)
    monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + step * 10**9)
    assert await drain(store, 1)
    assert notes(store) == ([[0], [1]] if step > 0 else [[1], [0]])
    offsets = sorted(wall - monotonic for ((monotonic, wall, _),) in found(store, "clock"))
    assert offsets[1] - offsets[0] == pytest.approx(3600e6, abs=1e5)
    gaps = [(end - start) / 1e6 for chunk in found(store, "gap") for _, start, end, _ in chunk]
    assert gaps == pytest.approx([3600] if step > 0 else [], abs=0.1)
    await store.close(5)


async def test_a_clock_that_jumps_a_year_deletes_nothing(store, monkeypatch):
    await drain(store, 0)
    monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 365 * 86400 * 10**9)
    await drain(store, 1)
    await close_ended(store)
    await Housekeeping(store).enforce_retention()
    assert notes(store) == [[0], [1]]
    store.stepped_at -= 2 * 3600 * 10**6
    await Housekeeping(store).enforce_retention()
    assert notes(store) == [[1]]
    await store.close(5)


def fill(directory, sizes):
    for name, size in sizes.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(b"x" * size)
    return lambda: sorted(str(path.relative_to(directory)) for path in directory.glob("*/*"))


def test_retention_by_age_takes_summaries_along_and_nothing_else(tmp_path):
    gone = ["0/10-19.reel", "0/10-19.summary", "0/10-29-2.summary", "0/5-9.summary"]
    kept = ["0/1.open", "0/20-29.reel", "0/20-29.summary", "0/notes.txt", "saved/10-19.reel"]
    left = fill(tmp_path, dict.fromkeys(gone + kept, 10))
    assert retention.enforce(str(tmp_path), oldest=25, max_size=1000) == {0: 30}
    assert left() == kept


def test_retention_by_size_takes_from_the_largest_owner(tmp_path):
    flood = {f"2/{start}-{start + 1}.reel": 100 for start in range(50, 70, 2)}
    left = fill(tmp_path, {"1/10-11.reel": 100, "1/12-13.reel": 100, "2/70.open": 100} | flood)
    assert retention.enforce(str(tmp_path), oldest=0, max_size=500) == {1: 200, 2: 300}
    assert left() == ["1/10-11.reel", "1/12-13.reel", "2/66-67.reel", "2/68-69.reel", "2/70.open"]
