"""pprof, speedscope and Perfetto, each read back by that format's own reader."""

import json
import re
from collections import Counter

import pytest
from daemons import stackreel
from hypothesis import given
from hypothesis import strategies as st
from judges import HOSTILE_NAMES, check_speedscope, go_pprof, is_text, perfetto_reader
from reels import ASLEEP, LOCKED, OFFSET, READING, RUNNING, START, Reel, ask, frames, random_steps

from stackreel.config.errors import StackreelError, printable
from stackreel.daemon.export import trace_events
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.chunks import Process, Thread
from stackreel.sampler.records import Frame, Kind

MS = 1000
HOSTILE = [Frame(name, f"/srv/{name}.py", 3, 1) for name in HOSTILE_NAMES]


@pytest.fixture(scope="module")
def reel(tmp_path_factory):
    """In one second `holder` keeps a lock for which `waiter` waits, and `other` works throughout."""
    made = Reel().process(
        {
            "holder": [
                (20, "<module>:9 refresh:11"),
                (10, "<module>:9 refresh:12"),
                (40, "<module>:9 refresh:13 socket.py@recv:5", READING),
                (10, "<module>:9 tidy:20"),
                (20, "<module>:9 tidy:20", RUNNING, 1),
            ],
            "waiter": [(30, "nap:30", ASLEEP), (40, "checkout:40", LOCKED), (30, "checkout:41")],
        }
    )
    made.process({HOSTILE_NAMES[3]: [(100, HOSTILE)]}, service=HOSTILE_NAMES[0], pid=200)
    key = made.writer.process[Process(100, "shop", "app.py", "3.13.0", 1)]
    took, waits = (made.writer.stack[made.stacks.add(frames(text))] for text in ("refresh:10", "checkout:40"))
    at = START - OFFSET
    holds = [
        (100, at + a * MS, at + b * MS, took, took, made.writer.state[READING], 0)
        for a, b in [(300, 500), (510, 690)]
    ]
    made.record(
        "contention",
        key,
        1,
        "Lock",
        "RATES",
        5 * MS,
        [(101, at + 300 * MS, at + 700 * MS, waits, False, False)],
        holds,
    )
    inner = [(100, at + 400 * MS, at + 450 * MS, took, False, False)]
    made.record("contention", key, 2, "Lock", "", 5 * MS, inner, [(0, *inner[0][1:3], 0, 0, 0, 0)])
    span, later = (at + 750 * MS, at + 900 * MS), at + 800 * MS
    queued, overtook = [(101, *span, waits, False, False)], [(100, later, span[1], took, 0, 0, 0)]
    made.record("contention", key, 3, "Lock", "QUEUE", 5 * MS, queued, overtook)
    made.record(Kind.SUSPENSIONS, key, at, [199_990, 100, 40, 850_000, 101, 25])
    made.record(Kind.GAP, None, at - 500 * MS, at, "the disk was full")
    return made.save(tmp_path_factory.mktemp("exports"))


def export(reel, form, *options):
    path = reel.with_suffix(f".{form}")
    assert is_text(stackreel("export", "--file", reel, "--format", form, "-o", path, *options).stderr)
    return path


def flat_and_cumulative(path, *options):
    listing = go_pprof(path, "-top", "-unit=ms", "-nodefraction=0", *options)
    rows = re.findall(r"^ *([\d.]+)(?:ms)? +\S+% +\S+% +([\d.]+)ms +\S+% +(.+)$", listing, re.MULTILINE)
    return {name: (float(flat), float(cumulative)) for flat, cumulative, name in rows}


def test_pprof_shows_cpu_first_with_functions_and_lines(reel):
    path = export(reel, "pprof", "shop")
    assert "Type: cpu" in go_pprof(path, "-top")
    assert flat_and_cumulative(path) == {
        "<module>": (0, 600),
        "refresh": (300, 300),
        "tidy": (300, 300),
        "checkout": (300, 300),
    }
    assert flat_and_cumulative(path, "-lines")["refresh /srv/app.py:12"] == (100, 100)
    raw = go_pprof(path, "-raw")
    assert "PeriodType: cpu nanoseconds\nPeriod: 10000000\n" in raw
    assert "Duration: 1s" in raw


def test_pprof_has_wall_time_and_labels(reel):
    path = export(reel, "pprof", "shop", "--mode", "wall")
    assert flat_and_cumulative(path)["refresh"] == (300, 700)
    assert flat_and_cumulative(path, "-tagfocus=state=lock") == {"checkout": (400, 400)}
    assert flat_and_cumulative(path, "-sample_index=cpu", "-tagfocus=thread=waiter") == {
        "checkout": (300, 300)
    }


def test_pprof_keeps_names_as_text(reel):
    path = export(reel, "pprof", "--pid", 200)
    assert set(flat_and_cumulative(path)) == set(map(printable, HOSTILE_NAMES))
    assert is_text(go_pprof(path, "-raw"))


def test_speedscope_fits_its_schema_and_has_each_thread(reel):
    text = export(reel, "speedscope", "--mode", "wall").read_text()
    document = check_speedscope(text)
    names = [frame["name"] for frame in document["shared"]["frames"]]
    profiles = {
        profile["name"]: {
            tuple(names[frame] for frame in sample): weight
            for sample, weight in zip(profile["samples"], profile["weights"], strict=True)
        }
        for profile in document["profiles"]
    }
    assert profiles["holder (shop, pid 100)"] == {
        ("<module>", "refresh"): 300 * MS,
        ("<module>", "refresh", "recv"): 400 * MS,
        ("<module>", "tidy"): 300 * MS,
    }
    assert profiles["all threads"][tuple(map(printable, HOSTILE_NAMES))] == SECOND
    assert [profile["endValue"] for profile in document["profiles"]] == [3 * SECOND, SECOND, SECOND, SECOND]
    assert is_text(text)


def test_exports_of_a_varied_recording_have_the_totals_of_top(tmp_path):
    reel = (
        Reel().process({f"t{seed}": random_steps(seed, 5) for seed in range(3)}, cpu_share=0.9).save(tmp_path)
    )
    for mode in ("cpu", "wall", "gil"):
        total = ask("top", reel, {"idle": True}, mode=mode)["total"]["time"]
        assert (
            check_speedscope(ask("speedscope", reel, mode=mode)["text"])["profiles"][0]["endValue"] == total
        )
        (tmp_path / "p").write_bytes(ask("pprof", reel, mode=mode)["data"])
        assert f" of {total}us total" in go_pprof(tmp_path / "p", "-top", "-unit=us")


@pytest.fixture(scope="module")
def sql(reel):
    text = export(reel, "perfetto").read_text()
    assert is_text(text)
    with perfetto_reader(text) as read:
        yield read


def slices(sql, thread):
    """Depth, name, and start and length in microseconds."""
    return sql(
        f"select depth, slice.name, ts / 1000 - {START} as start, dur / 1000 as length from slice "
        "join thread_track on track_id = thread_track.id join thread using (utid) "
        f"where thread.name = '{thread}' order by ts, depth"
    )


def test_perfetto_joins_samples_into_calls_and_shows_waits(sql):
    assert slices(sql, "holder") == [
        (0, "<module>", 0, 1000 * MS),
        (1, "refresh", 0, 700 * MS),
        (2, "recv", 300 * MS, 400 * MS),
        (3, "[I/O: recvfrom]", 300 * MS, 400 * MS),
        (1, "tidy", 700 * MS, 100 * MS),
        (1, "tidy", 800 * MS, 200 * MS),
    ]
    assert (1, "[waiting for a lock]", 300 * MS, 400 * MS) in slices(sql, "waiter")


def test_perfetto_has_an_arrow_from_holder_to_waiter(sql):
    assert slices(sql, "holder: contention") == [
        (0, "holds RATES", 300 * MS, 390 * MS),
        (1, "waits for a Lock", 400 * MS, 50 * MS),  # whose holder is unknown, so there is no arrow
        (0, "holds QUEUE", 800 * MS, 100 * MS),
    ]
    assert slices(sql, "waiter: contention")[:1] == [(0, "waits for RATES", 300 * MS, 400 * MS)]
    assert sql(
        "select a.name as source, b.name as target, extract_arg(a.arg_set_id, 'args.line') as line "
        "from flow join slice a on slice_out = a.id join slice b on slice_in = b.id"
    ) == [("holds RATES", "waits for RATES", 10), ("holds QUEUE", "[end of the wait]", 10)]


def test_perfetto_shows_suspensions_and_gaps(sql):
    assert slices(sql, "holder: suspensions") == [(0, "[held for a sample]", 199_990, 40)]
    assert slices(sql, "waiter: suspensions") == [(0, "[held for a sample]", 850_000, 25)]
    assert slices(sql, "recording: gaps") == [(0, "[the disk was full]", -500 * MS, 500 * MS)]


def test_perfetto_keeps_names_as_text(sql):
    names = sql(
        "select slice.name from slice join thread_track on track_id = thread_track.id "
        "join thread using (utid) where tid = 200 order by depth"
    )
    assert [name for (name,) in names[:3]] == list(map(printable, HOSTILE_NAMES[:3]))
    # Perfetto doubles the backslashes in a text that has one before a `u`.
    assert names[3][0].replace("\\\\", "\\") == printable(HOSTILE_NAMES[3])
    assert sql("select name from process where pid = 200")[0][0].startswith(HOSTILE_NAMES[0])


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 10)), max_size=20))
def test_slices_that_overlap_move_to_tracks_where_they_nest(spans):
    trace, thread = trace_events.Trace(), Thread(Process(1, "shop", "", "", 0), 1, "main", True)
    for start, length in spans:
        trace.add(thread, "calls", "f", start, start + length)
    events = [event for event in json.loads(trace.write())["traceEvents"] if event["ph"] == "X"]
    assert Counter((event["ts"], event["dur"]) for event in events) == Counter(spans)
    for a in events:
        for b in events:
            assert a["tid"] != b["tid"] or not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]


def test_a_trace_with_too_many_slices_is_refused(reel, monkeypatch):
    monkeypatch.setattr(trace_events, "MAX_SLICES", 5)
    with pytest.raises(StackreelError, match="over 5 slices; select less"):
        ask("perfetto", reel)


@pytest.mark.parametrize("query", ["pprof", "speedscope", "perfetto", "flame", "diff_side", "lanes"])
def test_an_empty_selection_says_why(reel, query):
    with pytest.raises(StackreelError, match="no service 'feed' was recorded"):
        ask(query, reel, service="feed")
