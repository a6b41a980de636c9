"""Files are untrusted: cut, damaged, malformed or from a newer Stackreel."""

import contextlib
import re
import subprocess
import sys

import msgpack
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from reels import OFFSET, START, Reel, ask, folded, random_steps
from support import ROOT

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.table import QUERIES
from stackreel.daemon.store import chunks, payloads, stacks
from stackreel.daemon.store.blocks import Clock, pack_block, pack_header, pack_record, split_blocks

OURS = ["top", "dump", "folded", "reel", "series", "stalls", "slow", "gc", "gil", "why"]


def blocks_of(reel):
    raw = zstandard.decompress(reel.data())
    return [raw[span.start : span.end] for span in split_blocks(raw)]


def numbered(seconds, start=START, prefix="second"):
    """Each second is spent in a function of its own."""
    return blocks_of(Reel(start).process({"MainThread": [(100, f"{prefix}_{n}") for n in range(seconds)]}))


def frames_of(blocks):
    return [zstandard.ZstdCompressor(write_checksum=True).compress(block) for block in blocks]


def names(path):
    return sorted(stack.split()[0] for stack in folded(path, mode="wall"))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("reading") / "scratch.reel"


@pytest.mark.parametrize("compressed", [False, True])
def test_a_cut_at_any_byte_costs_only_what_follows(scratch, compressed):
    pieces = frames_of(numbered(3)) if compressed else numbered(3)
    data = b"".join(pieces)
    ends = [sum(map(len, pieces[: count + 1])) for count in range(3)]
    for cut in range(ends[0], len(data) + 1):
        scratch.write_bytes(data[:cut])
        whole = sum(end <= cut for end in ends)
        # A frame that lacks only its checksum still gives its block.
        assert names(scratch) in ([f"second_{n}" for n in range(whole + extra)] for extra in {0, compressed})
        assert ask("top", scratch)["coverage"]["damaged"] == (cut not in ends)


@given(st.booleans(), st.integers(1, 3), st.integers(0, 10_000), st.integers(1, 255))
def test_damage_in_the_middle_costs_only_that_block(scratch, compressed, victim, position, flip):
    pieces = [bytearray(piece) for piece in (frames_of(numbered(5)) if compressed else numbered(5))]
    pieces[victim][position % len(pieces[victim])] ^= flip
    scratch.write_bytes(b"".join(pieces))
    found = names(scratch)
    assert [name for name in found if name != f"second_{victim}"] == [
        f"second_{n}" for n in range(5) if n != victim
    ]
    assert len(found) == 5 or ask("top", scratch)["coverage"]["damaged"]


def test_stacks_whose_definitions_were_lost_say_so(scratch):
    blocks = blocks_of(Reel().process({"MainThread": [(100, "a"), (100, "b"), (100, "b c")]}))
    scratch.write_bytes(blocks[0] + b"noise" + blocks[2])
    assert folded(scratch) == {"a (/srv/app.py:1)": SECOND, "[damaged];c (/srv/app.py:1)": SECOND}


def test_a_chunk_that_lost_its_header_does_not_borrow_its_neighbours_names(scratch):
    second = blocks_of(Reel(START + 10 * SECOND).process({"MainThread": [(200, "other")]}, "feed"))
    scratch.write_bytes(b"".join(frames_of([*numbered(1), second[1]])))
    assert folded(scratch, mode="wall") == {"second_0 (/srv/app.py:1)": SECOND, "[damaged]": SECOND}
    assert ask("top", scratch)["coverage"]["damaged"]


def test_an_export_still_says_that_its_source_was_damaged(scratch, tmp_path):
    scratch.write_bytes(b"".join(numbered(3))[:-5])
    (tmp_path / "copy.reel").write_bytes(ask("reel", scratch)["data"])
    assert ask("top", tmp_path / "copy.reel")["coverage"]["damaged"]


def test_a_newer_format_is_refused(scratch):
    scratch.write_bytes(pack_block(Clock(1, 1), pack_record("chunk", {"format": 2})))
    with pytest.raises(StackreelError, match="has format 2, and this Stackreel reads format 1; upgrade"):
        ask("top", scratch)


@pytest.mark.parametrize("content", [b"", b"main;work 10\n", zstandard.compress(b"text")])
def test_another_kind_of_file_is_refused(scratch, content):
    scratch.write_bytes(content)
    with pytest.raises(StackreelError, match="is not a Stackreel recording"):
        ask("top", scratch)


def test_a_frame_that_expands_without_end_is_passed_over(scratch, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_FRAME", 1 << 20)
    first, second = frames_of(numbered(2))
    scratch.write_bytes(first + zstandard.compress(bytes(200 << 20)) + second)
    assert names(scratch) == ["second_0", "second_1"]


def test_a_huge_chunk_is_read_in_parts_with_the_same_result(scratch, monkeypatch):
    scratch.write_bytes(Reel().process({f"t{n}": random_steps(n, 8) for n in range(3)}).data())
    whole = [ask(query, scratch, mode="wall") for query in ("folded", "slow")]
    monkeypatch.setattr(chunks, "PART_SIZE", 1000)
    monkeypatch.setattr("stackreel.daemon.store.reader.PART_SIZE", 1000)
    assert [ask(query, scratch, mode="wall") for query in ("folded", "slow")] == whole


def test_past_the_limit_on_stacks_totals_stay(scratch, monkeypatch):
    scratch.write_bytes(Reel().process({"MainThread": random_steps(1, 20)}).data())
    whole = folded(scratch, mode="wall")
    monkeypatch.setattr(stacks, "MAX_STACKS", 10)
    limited = folded(scratch, mode="wall")
    assert sum(limited.values()) == sum(whole.values())
    assert len(limited) <= 20 < len(whole)
    assert any(stack.endswith("[cut]") for stack in limited)


def _records():
    packed = [span.payload for span in split_blocks(b"".join(blocks_of(_mixed())))]
    unpacker = msgpack.Unpacker()
    unpacker.feed(b"".join(packed))
    return [record for record in unpacker if record[0] not in ("clock", "chunk")]


def _mixed():
    reel = Reel().process({f"t{n}": random_steps(n, 2) for n in range(2)}, missed=[3, 1], native={"blas": 5})
    return (
        reel.record("gap", None, 5, 9, "why")
        .record("exit", 1, 10**9)
        .record("suspensions", 1, 10**9, [1, 100, 5])
    )


def _places(value, path=()):
    yield path
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _places(item, (*path, index))


WRONG = st.sampled_from(
    [-1, 0, 1, 3, 10**6, 1 << 40, (1 << 64) - 1, -(1 << 63), None, True, 1.5, "", b"\xff", [], [0], {}]
)


@settings(max_examples=250)
@given(st.lists(st.tuples(st.sampled_from(list(_places(_records()))[1:]), WRONG), min_size=1, max_size=3))
def test_no_value_in_any_field_gives_a_traceback(scratch, changes):
    records = _records()
    for (*path, last), value in changes:
        with contextlib.suppress(LookupError, TypeError):
            holder = records
            for index in path:
                holder = holder[index]
            holder[last] = value
    clock = Clock(START + 2 * SECOND - OFFSET, START + 2 * SECOND)
    scratch.write_bytes(pack_block(clock, pack_header("test") + b"".join(map(msgpack.packb, records))))
    for query in OURS:
        assert query in QUERIES
        try:
            answer = ask(query, scratch, mode="wall")
        except StackreelError as error:
            assert "\n" not in str(error)
        else:
            assert 0 <= answer["coverage"]["share"] <= 1


def test_the_script_in_the_docs_reads_a_chunk(tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "format.md").read_text(), re.DOTALL)
    assert len(script.splitlines()) <= 10
    assert "stackreel" not in script
    path = tmp_path / "two.reel"
    path.write_bytes(b"".join(frames_of(numbered(2))))
    printed = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, check=True
    ).stdout
    assert printed.count("['samples', 1, ") == 2
    assert "second_1" in printed
