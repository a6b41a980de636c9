"""Summaries give what a scan of every record gives, whichever of them exist."""

import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reels import LOCKED, OFFSET, START, Reel, ask, random_steps

from stackreel.daemon.query import totals
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.summarize import summarize_folder
from stackreel.daemon.store.sources import plan_folder

HOUR = 3600 * SECOND
CHUNKS = 60  # one for each 20 minutes, with its first 3 seconds recorded


def fill(folder, count=CHUNKS):
    folder.mkdir()
    for number in range(count):
        start = START + number * HOUR // 3
        reel = Reel(start).record("gap", None, start - OFFSET, start - OFFSET + 5, "a test")
        threads = {f"pool-{n}": random_steps(number * 10 + n, 3) for n in range(2)}
        reel.process(threads, pid=100 + number // 7, cpu_share=(0.5, 1.3)[number % 2], native={"blas": 999})
        reel.process({"MainThread": random_steps(-number, 3)}, "feed", 500)
        reel.save(folder, f"{start}-{start + 3 * SECOND}.reel")
    return folder


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """The same chunks, without summaries and with them."""
    plain = fill(tmp_path_factory.mktemp("store") / "plain")
    summarized = shutil.copytree(plain, plain.with_name("summarized"))
    summarize_folder(str(summarized))
    return plain, summarized


def test_a_long_range_reads_few_files_and_only_the_chunks_at_its_ends(stores):
    planned = list(plan_folder(str(stores[1]), START + SECOND, START + 19 * HOUR + SECOND, summaries=True))
    assert [len(source.chunks) for source in planned] == [1, 1, 1, 3, 3, 3, 3, 3, 18, 18, 3, 1]
    assert [source.is_summary for source in planned] == [False] + [True] * 10 + [False]


QUESTIONS = [
    ("folded", {}),
    ("top", {"limit": 0}),
    ("top", {"by": "thread", "limit": 0}),
    ("top", {"by": "task", "limit": 0}),
    ("series", {"points": 50, "marks": False}),
]
MOMENTS = st.builds(
    lambda chunk, into: START + chunk * HOUR // 3 + into,
    st.integers(0, CHUNKS - 1),
    st.integers(0, 2 * SECOND),
)
FILTERS = st.sampled_from([{}, {"service": "feed"}, {"pids": (500,)}, {"thread": "pool-1"}])


@settings(max_examples=40)
@given(st.sampled_from(QUESTIONS), MOMENTS, MOMENTS, st.sampled_from(["cpu", "wall", "gil"]), FILTERS)
def test_summaries_and_a_scan_agree(stores, question, one, other, mode, chosen):
    query, options = question
    selection = {"since": min(one, other), "until": max(one, other) + SECOND, "mode": mode} | chosen
    scanned, summarized = (ask(query, store, options, **selection) for store in stores)
    assert summarized == scanned


def test_summaries_are_used(stores, tmp_path):
    store = shutil.copytree(stores[1], tmp_path / "store")
    for chunk in store.glob("*.reel"):
        chunk.write_bytes(b"")
    assert ask("top", store, since=START) == ask("top", stores[0], since=START)


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-40], lambda data: data[:99] + b"x" + data[100:], lambda _: b""]
)
def test_a_damaged_summary_is_passed_over(stores, tmp_path, harm):
    store = shutil.copytree(stores[1], tmp_path / "store")
    for summary in sorted(store.glob("*.summary"))[::2]:
        summary.write_bytes(harm(summary.read_bytes()))
    assert ask("top", store, since=START) == ask("top", stores[0], since=START)
    pauses = [
        [mark for mark in ask("series", each, since=START)["marks"] if mark["kind"] == "gc"]
        for each in (store, *stores)
    ]
    assert pauses[0] == pauses[1] == pauses[2] != []


def test_a_roll_up_does_not_stand_for_a_chunk_that_is_gone(stores, tmp_path):
    answers = []
    for original in stores:
        store = shutil.copytree(original, tmp_path / original.name)
        os.unlink(sorted(store.glob("*.reel"))[25])
        answers.append(ask("top", store, since=START))
    assert answers[0] == answers[1] != ask("top", stores[0], since=START)


def test_a_summary_that_merged_threads_is_not_used_to_select_one(tmp_path, monkeypatch):
    store = fill(tmp_path / "store", 2)
    expected = ask("top", store, since=START), ask("top", store, since=START, thread="pool-1")
    with monkeypatch.context() as patch:
        patch.setattr(totals, "MAX_THREADS", 1)
        summarize_folder(str(store))
    assert ask("top", store, since=START)["total"] == expected[0]["total"]
    assert ask("top", store, since=START, thread="pool-1") == expected[1]


def test_a_summary_remembers_that_a_wait_was_for_a_queue_written_in_c(tmp_path):
    reel = Reel().process({"worker": [(100, "consume", LOCKED)]})
    ((thread, (step,), *_),) = reel.seconds[0]
    reel.record(
        "wait_sites", reel.writer.process[thread.process], [(reel.writer.stack[step.stack], "Queue", "")]
    )
    chunk = reel.save(tmp_path, f"{START}-{START + SECOND}.reel")
    summarize_folder(str(tmp_path))
    assert ask("top", chunk, mode="wall")["idle"] == SECOND
    chunk.write_bytes(b"")
    assert ask("top", tmp_path, mode="wall", since=START)["idle"] == SECOND
