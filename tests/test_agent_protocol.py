"""The formats of exact traces, and a daemon that is sent what no agent sends."""

import contextlib
import itertools
import math
import os
import socket
import time

import msgpack
import pytest
from agents import Traced, counts
from daemons import running_daemon
from hypothesis import given
from hypothesis import strategies as st
from judges import HOSTILE_NAMES, is_text
from support import wait_until

from stackreel.daemon.agents import wire
from stackreel.daemon.agents.records import SessionState
from stackreel.daemon.agents.replay import CHECKPOINT, Replay, count_entries, name
from stackreel.daemon.agents.session import Session

methods = st.integers(0, 3) | st.just(wire.MAX_METHODS - 1)
trees = st.recursive(st.just([]), lambda below: st.lists(st.tuples(methods, below), max_size=4))
HEAD = [0.5, 4096.0]  # origin and span


def entry(method, time, head=HEAD):
    return -((method + 1) * head[1] + time - head[0])


def feed(replay, values):
    return replay.feed([*HEAD, *values], latest=4000)


def events_and_calls(tree, clock, stack=()):
    """Yields each event, with the call that it ends. Checkpoints and exits by name are mixed in."""
    for method, below in tree:
        start = next(clock)
        yield [entry(method, start)], None
        inner = 0
        for event, call in events_and_calls(below, clock, (*stack, method)):
            inner += call[3] - call[2] if call and call[5] == len(stack) + 1 else 0
            yield event, call
        if start % 3 == 0:
            yield [CHECKPOINT, *map(name, (*stack, method)), next(clock)], None
        end = next(clock)
        call = method, wire.NESTED * (method in stack), start, end, inner, len(stack)
        yield [name(method), end] if start % 2 else [end], call


@given(trees, st.integers(1, 5))
def test_replay_pairs_events_however_they_are_cut_into_batches(tree, size):
    steps = list(events_and_calls(tree, itertools.count(1.0)))
    replay, found = Replay(), []
    for first in range(0, len(steps), size):
        found += feed(replay, [value for event, _ in steps[first : first + size] for value in event])
    assert found == [call[:5] for _, call in steps if call]
    assert not replay.stack
    assert count_entries(wire.pack_values([value for event, _ in steps for value in event])) == len(found)


def test_a_checkpoint_ends_and_begins_calls_as_lower_bounds():
    replay = Replay()
    ended = feed(replay, [entry(1, 1.0), entry(2, 2.0), CHECKPOINT, name(1), name(3), 5.0, 6.0])
    assert ended == [(2, wire.UNFINISHED, 2.0, 2.0, 0.0), (3, wire.UNSTARTED, 5.0, 6.0, 0.0)]
    assert feed(replay, [name(9), 7.0]) == []
    assert replay.close(8.0) == [(1, wire.UNFINISHED, 1.0, 8.0, 1.0)]


def test_times_outside_the_range_count_as_its_edges():
    events = [entry(1, 1.0), entry(2, 2.0), 4.0, entry(2, 5.0), 7.0, 9.0]
    expected = [(2, 0, 3.0, 4.0, 0.0), (2, 0, 5.0, 6.0, 0.0), (1, 0, 3.0, 6.0, 2.0)]
    assert feed(Replay(since=3.0, until=6.0), events) == expected


@given(st.lists(st.floats() | st.sampled_from([0.0, entry(0, 1.5), name(0), 1.0, 2.0])))
def test_replay_of_garbage_gives_ordered_calls_or_an_error(values):
    with contextlib.suppress(ValueError):
        assert all(start <= end for _, _, start, end, _ in feed(Replay(), values))


numbers = st.integers(0, 3) | st.integers(-(2**63), 2**63 - 1)
messages = st.builds(
    wire.pack,
    st.integers(wire.HELLO, wire.ENDED + 1),
    first=numbers,
    second=numbers,
    text=st.lists(st.text(max_size=4) | st.just("7"), max_size=8),
    data=st.lists(st.floats() | st.just(1.0), max_size=8).map(wire.pack_values),
)


@given(st.sampled_from([wire.ALL, wire.LONG, wire.LOCKING]), st.lists(messages | st.binary(max_size=60)))
def test_any_message_is_refused_or_becomes_a_record_of_its_own_process(mode, packed):
    session = Session(SessionState(42, 1, "trace", mode, [], 0, 0, 1, 1), lambda tid: tid)
    for each in [wire.pack(wire.STARTED, data=wire.pack_values([time.monotonic()])), *packed]:
        with contextlib.suppress(ValueError):
            session.accept(wire.Message(each))
    records = msgpack.Unpacker()
    records.feed(session.take(1 << 20))
    assert {record[1] for record in records} == {42}
    assert session.state.start <= session.state.until <= time.monotonic() * 1e6 + 1


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("protocol")) as running:
        yield running


def test_an_agent_cannot_report_on_another_process(targets, daemon):
    target = Traced(targets, daemon)
    with target.trace(calls="all") as trace, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.settimeout(30)
        stranger.connect(daemon.socket + wire.SOCKET_SUFFIX)
        stranger.send(wire.pack(wire.HELLO, first=wire.VERSION, second=target.pid))
        number = target.play("session_number")
        stranger.send(wire.pack(wire.ENDED, number, data=wire.pack_values([time.monotonic()])))
        assert stranger.recv(100) == b""
        target.play("flood", 3)
    assert counts(daemon, trace)["leaf"] == 3


def test_what_an_agent_sends_is_checked(targets, daemon):
    target = Traced(targets, daemon)
    trace = target.start(calls="all", functions=["nothing"])
    number, now = target.play("session_number"), time.monotonic()

    def send(kind, first=0, second=0, text=(), values=()):
        target.play("send", wire.pack(kind, number, first, second, text, wire.pack_values(values)).hex())

    rows = [field for each in HOSTILE_NAMES for field in (each, "/app/main.py", "1", "")]
    send(wire.METHODS, text=rows)
    head = [now - 1, 4096.0]
    good = [value for method in (0, 1, 2, 3, 999) for value in (entry(method, now, head), now)]
    send(wire.EVENTS, os.getpid(), 1, [HOSTILE_NAMES[3]], head + good)
    for bad in ([now, now - 1], [math.nan], [-math.inf], [good[0], now + 1e6]):
        send(wire.EVENTS, 7, 1, values=head + bad)
    exact = daemon.query("top", trace=trace)["exact"]
    assert exact["sessions"][0]["damaged"] == 4
    assert {row["name"] for row in exact["rows"]} == {*HOSTILE_NAMES, "[damaged]"}
    assert is_text(daemon.run("top", "--trace", trace).stdout)

    send(wire.LOCKS, 7, 1, values=[0.0] * 7)
    (problem,) = wait_until(lambda: daemon.call("trace_list")[-1]["problems"][:1])
    assert "cut off because a batch is malformed" in problem
