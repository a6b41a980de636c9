"""The socket of a real daemon, under good, greedy and broken clients."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest
import uvloop
from daemons import running_daemon, sampled_spans
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Targets, wait_until

from stackreel.client import Client, StackreelError
from stackreel.daemon import server
from stackreel.daemon.methods import METHODS
from stackreel.daemon.query.selection import Selection


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Targets() as targets:
        target = targets.start("family.py")
        with running_daemon(tmp_path_factory.mktemp("protocol")) as started:
            started.wait_for(target.pid)
            started.target = target.pid
            yield started


def connect(daemon):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(daemon.socket)
    connection.settimeout(60)
    return connection


def request(method, number=1, **arguments):
    return msgpack.packb([0, number, method, [arguments]])


def answers(connection):
    """All that comes until the daemon closes the connection."""
    messages = msgpack.Unpacker()
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            messages.feed(data)
    return list(messages)


def exchange(daemon, *pieces):
    with connect(daemon) as connection:
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
            connection.shutdown(socket.SHUT_WR)
        return answers(connection)


def workers(daemon):
    pid = daemon.process.pid
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            if b"query.serve" in Path(f"/proc/{child}/cmdline").read_bytes():
                yield int(child)


def test_a_client_that_is_not_ours(daemon):
    from pynvim.msgpack_rpc import socket_session

    session = socket_session(daemon.socket)
    try:
        assert session.request("status")["pid"] == daemon.process.pid
        query = {"name": "folded", "selection": {"pids": [daemon.target], "mode": "wall"}}
        assert "family.py" in session.request("query", query)["text"]
        assert session.request("trace_start", {"duration": 0.1, "name": "theirs"})["pids"] == [daemon.target]
        session.error_wrapper = RuntimeError
        with pytest.raises(RuntimeError, match="there is no method"):
            session.request("nothing")
    finally:
        session.close()


def test_requests_are_answered_in_order_however_they_are_cut(daemon):
    data = request("ps", 7) + msgpack.packb([2, "hello", []]) + request("nothing", 8) + request("ps", 9)
    for pieces in ([data], [bytes([byte]) for byte in data]):
        replies = exchange(daemon, *pieces)
        assert [(reply[1], reply[2] is None) for reply in replies] == [(7, True), (8, False), (9, True)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "expected a MessagePack-RPC request"),
        (b"\xc1", "malformed"),
        (b"\x91" * 5000, "malformed"),
        (b"\xdd\xff\xff\xff\xff", "over 64 KiB"),
        (b"\x94\x00\x01\xa2\xff\xff\x90", "malformed"),
        (b"\xc6\x7f\xff\xff\xff" + bytes(1 << 20), "64 KiB"),
        (request("trace_stop", name="x" * server.MAX_MESSAGE), "64 KiB at most"),
        (request("ps") * 1000, f"over {server.MAX_WAITING} requests are waiting"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_bad_input_is_refused_and_told_why(daemon, data, expected):
    kind, number, error, result = exchange(daemon, data)[-1]
    assert (kind, number, result) == (1, 0, None) and expected in error


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(1 << 63), (1 << 64) - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=4)
    | st.sampled_from(["family", "*", "[", "all", 1, 0.01])
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=4)
SELECTIONS = st.dictionaries(st.sampled_from(Selection._fields), VALUES, max_size=2)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(sorted(METHODS.keys() - {"stop"})))
def test_any_arguments_get_a_result_or_a_reason(daemon, data, method):
    fields = dict.fromkeys(METHODS[method][0].__struct_fields__, SELECTIONS | VALUES)
    if method == "query":
        fields["name"] = SCALARS
    required = {name: fields.pop(name) | st.just(0.01) for name in ["duration"] if name in fields}
    arguments = data.draw(st.fixed_dictionaries(required, optional=fields) | VALUES)
    ((kind, number, error, result),) = exchange(daemon, msgpack.packb([0, 5, method, [arguments]]))
    assert (kind, number) == (1, 5) and (error is None or result is None)
    assert "failed" not in (error or "")


@settings(max_examples=200)
@given(st.binary(max_size=12), st.integers(0, 30), st.integers(0, 30))
def test_any_damage_to_a_request_harms_only_its_connection(daemon, noise, start, length):
    data = request("trace_stop", name="x") + request("trace_list")
    for kind, _, error, _ in exchange(daemon, data[:start] + noise + data[start + length :]):
        assert kind == 1 and "failed" not in (error or "")
    assert daemon.process.poll() is None


def test_a_hundred_clients_are_served_and_too_many_are_refused(daemon):
    for trace in daemon.call("trace_list"):
        daemon.call("trace_stop", name=trace["name"])
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(daemon)) for _ in range(100)]
        for number, connection in enumerate(connections):
            connection.sendall(request("ps", number))
            connection.shutdown(socket.SHUT_WR)
        for number, connection in enumerate(connections):
            ((_, answered, _, processes),) = answers(connection)
            assert answered == number and daemon.target in [process["pid"] for process in processes]
        for _ in range(server.MAX_CONNECTIONS):
            stack.enter_context(connect(daemon))
        with pytest.raises(StackreelError, match="128 connections"):
            daemon.call("ps")
        now = time.monotonic()
        wait_until(lambda: sampled_spans(daemon.directory, daemon.target)[-1][1] > now)
    wait_until(daemon.answers)


def test_a_query_stops_when_its_client_leaves(daemon):
    def caught_worker():
        with connect(daemon) as connection:
            connection.sendall(request("query", name="top"))
            for worker in wait_until(lambda: list(workers(daemon))):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGSTOP)
                    return worker
        return None

    worker = wait_until(caught_worker)
    wait_until(lambda: worker not in workers(daemon))


def test_a_client_cannot_name_a_file(daemon, tmp_path):
    path = str(tmp_path / "planted")
    for arguments in ({"file": path}, {"selection": {"file": path}}, {"options": {"output": path}}):
        with pytest.raises(StackreelError, match=r"file|output"):
            daemon.call("query", name="reel", **arguments)
    with pytest.raises(StackreelError, match="name"):
        daemon.call("trace_start", duration=1, name=path)
    assert not os.listdir(tmp_path)


def test_slow_clients_are_cut_off_and_a_patient_one_gets_a_large_answer(monkeypatch):
    """The server alone, so that its patience can be short."""
    monkeypatch.setattr(server, "PATIENCE", 0.3)
    large, released = bytes(8 << 20), []

    async def answer(request):
        request.until_sent.callback(released.append, request.method)
        request.notify("progress", [1, 2])
        return large

    def clients(place):
        with connect(place) as half_sent, connect(place) as deaf:
            half_sent.sendall(request("ps")[:-1])
            deaf.sendall(request("deaf"))
            assert "a message took over 0.3 s" in answers(half_sent)[0][2]
            wait_until(lambda: released == ["deaf"])
            assert answers(deaf) == [[2, "progress", [1, 1, 2]]]
        monkeypatch.setattr(server, "PATIENCE", 60)
        with Client(place.socket) as client:
            progress = []
            assert client.query("top", progress=lambda *done: progress.append(done)) == large
            assert progress == [(1, 2)]

    async def serve():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0stackreel-test-{os.getpid()}")
            listener.listen()
            serving = server.Server(answer, 100)
            serving.start(listener)
            await asyncio.to_thread(clients, SimpleNamespace(socket=listener.getsockname()))
            serving.stop_listening()

    uvloop.run(serve())


def test_the_client_gives_up_on_a_daemon_that_is_stopped(daemon):
    os.kill(daemon.process.pid, signal.SIGSTOP)
    try:
        with (
            Client(daemon.socket, timeout=0.2) as client,
            pytest.raises(StackreelError, match="did not answer"),
        ):
            client.status()
    finally:
        os.kill(daemon.process.pid, signal.SIGCONT)
