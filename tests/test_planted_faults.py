"""Real servers under a real daemon, with delays that they time themselves."""

import contextlib
import shutil
import sys
import time

import pytest
from daemons import running_daemon
from planted_servers import Server, match
from support import WORKLOADS, Targets, require, wait_until

LONG = 400  # milliseconds
# A callback also parses and answers its request, and on a crowded machine that can take a while.
AROUND_THE_FAULT = 250_000


def now():
    return time.time_ns() // 1000


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("planted"), '[sampling]\ncpu_budget = "100%"') as daemon:
        yield daemon


@pytest.fixture(scope="module")
def servers(daemon):
    with Targets() as targets:
        started = {name: Server(name, daemon, targets) for name in ("asyncio", "uvloop", "gunicorn")}
        started["batch"] = Server("batch", daemon, targets, [sys.executable, WORKLOADS / "planted.py"])
        assert started["batch"].process.stdout.readline()
        for name in ("asyncio", "uvloop"):
            started[name].ask("in_anyio_thread", 1)
        started["gunicorn"].ask("blink_often", 3)
        for server in started.values():
            server.wait_until_recorded()
        yield started


def assert_found(truth, found):
    hit = match(truth, found)
    assert hit, (truth, found)
    assert (hit["function"], hit["line"]) == (truth["function"], truth["line"])
    assert -2 * hit["error"] <= hit["length"] - truth["length"] <= 2 * hit["error"] + AROUND_THE_FAULT
    return hit


def within_three_tries(check, *arguments):
    """The goal is to find 95% of delays, not all. benchmarks/stalls.py measures the share."""
    for _ in range(2):
        with contextlib.suppress(AssertionError):
            return check(*arguments)
    return check(*arguments)


def busy_threads(server):
    processes = server.daemon.query("dump", pids=server.pids)["processes"]
    threads = [thread for process in processes for thread in process["threads"]]
    assert threads
    return [thread["stack"][-1:] for thread in threads if thread["activity"] != "idle"]


@pytest.mark.parametrize("name", ["asyncio", "uvloop", "gunicorn"])
def test_a_server_without_requests_is_idle_in_every_thread(servers, name):
    wait_until(lambda: not busy_threads(servers[name]))


def test_pools_without_jobs_are_idle(servers):
    # The job's main thread reads its input.
    wait_until(lambda: [stack[0][0] for stack in busy_threads(servers["batch"]) if stack] == ["batch"])


def test_uwsgi_without_requests_is_idle(daemon, targets):
    uwsgi = require(shutil.which("uwsgi_python3"), "uWSGI")
    options = "--master --processes 1 --threads 2 --http-socket {socket} --module planted:wsgi"
    server = Server("uwsgi", daemon, targets, [uwsgi, *options.split()])
    server.ask("blink_often", 3)
    server.wait_until_recorded()
    wait_until(lambda: not busy_threads(server))


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_stalls_are_found_with_their_line_and_length(servers, daemon, loop):
    server, since = servers[loop], now()
    causes = {"nap": {"sleep"}, "spin": {"cpu", "runnable"}, "receive": {"io"}}
    for fault in causes:
        server.ask(fault, LONG)
    server.ask("in_anyio_thread", 100)
    found = daemon.query("stalls", pids=server.pids, since=since)["longest"]
    for fault, expected in causes.items():
        assert assert_found(server.truths(fault)[-1], found)["cause"] in expected

    pid = f"--pid={server.truths('nap')[-1]['pid']}"
    assert f"asgi > nap  planted.py:{server.truths('nap')[-1]['line']}" in daemon.run("stalls", pid).stdout
    why = daemon.json("why", pid)["findings"]
    assert ("stall", "nap") in [(each["kind"], each["place"] and each["place"]["function"]) for each in why]


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_busy_loop_is_not_stalled(servers, daemon, loop):
    since = now()
    pid = servers[loop].ask("hurry", 1000)
    assert (
        daemon.query("top", {"charge_to_caller": True}, pids=[pid], since=since)["rows"][0]["name"] == "hurry"
    )
    # A crowded machine can stall any loop for a moment, but not for most of the second.
    assert daemon.query("stalls", {"threshold": 700_000}, pids=[pid], since=since)["count"] == 0


def test_slow_calls_in_requests_across_recycled_workers(servers, daemon):
    server, since, pids = servers["gunicorn"], now(), set()

    def ask_a_fresh_worker(fault):
        first = server.ask("blink_often", 0)
        while server.ask("blink_often", 0) == first:
            pass
        server.wait_until_recorded()
        pids.add(server.ask(fault, LONG))
        return daemon.query("slow", pids=list(pids), since=since)["longest"]

    def check(fault, cause):
        found = ask_a_fresh_worker(fault)
        hit = assert_found(server.truths(fault)[-1], found)
        assert (hit["cause"], hit["in_request"]) == (cause, True)

    for fault, cause in {"nap": "sleep", "receive": "io", "await_future": "lock"}.items():
        within_three_tries(check, fault, cause)
    found = ask_a_fresh_worker("blink_often")
    assert not [call for call in found if call["called"] == "blink" and call["length"] > 300_000]
    rows = daemon.query("top", {"limit": 0}, mode="wall", pids=list(pids), since=since)["rows"]
    waits = {row["name"]: row["total"] for row in rows}
    assert min(waits["receive"]["io"], waits["await_future"]["lock"], waits["nap"]["sleep"]) > 0


def run_job(server, fault):
    since = now()
    print(fault, LONG, file=server.process.stdin, flush=True)
    assert server.process.stdout.readline() == "done\n"
    return {"pids": server.pids, "since": since}, server.truths(fault)[-1]


def test_a_c_call_that_keeps_the_gil_is_named(servers, daemon):
    def check():
        selection, truth = run_job(servers["batch"], "hog")
        answer = daemon.query("gil", **selection)
        assert (wait := match(truth, answer["longest"])), answer
        assert wait["holder"]["tid"] == truth["pid"] not in [waiter["tid"] for waiter in wait["waiters"]]
        assert (wait["holder"]["function"], wait["holder"]["line"]) == ("hog", truth["line"])
        assert answer["holders"][0]["function"] == "hog"
        assert wait["length"] > truth["length"] - 100_000

    within_three_tries(check)


def test_waits_behind_a_c_call_are_whole_when_the_budget_is_short(targets, tmp_path):
    target = targets.start("hogged.py")
    with running_daemon(tmp_path, '[sampling]\ncpu_budget = "1%"') as daemon:
        daemon.wait_for(target.pid)
        wait_until(
            lambda: (row := daemon.processes()[target.pid])["waiting_rate"] < (row["rate"] or 0) / 1.5, 60
        )

        def check():
            since = now()
            print(2, file=target.stdin, flush=True)
            assert target.stdout.readline() == "done\n"
            waits = daemon.query("gil", pids=[target.pid], since=since)["longest"]
            assert [wait["holder"]["function"] for wait in waits if wait["length"] > 500_000] == ["hog"]
            wait = max(waits, key=lambda each: each["length"])
            assert abs(wait["length"] - 2_000_000) <= 3 * wait["error"] + AROUND_THE_FAULT

        within_three_tries(check)


def test_a_long_collection_in_a_pool_worker_is_found(servers, daemon):
    def check():
        selection, truth = run_job(servers["batch"], "collect")
        answer = daemon.query("gc", {"threshold": truth["length"] // 3}, **selection)
        assert_found(truth, answer["longest"])
        assert (answer["triggers"][0]["function"], answer["triggers"][0]["line"]) == (
            "collect",
            truth["line"],
        )

    within_three_tries(check)


def test_why_puts_a_deadlock_first(servers, daemon):
    job = servers["batch"].process
    print("deadlock 0", file=job.stdin, flush=True)
    assert job.stdout.readline() == "done\n"
    wait_until(lambda: daemon.query("hang", {"stuck": False}, pids=[job.pid])["deadlocks"])
    lines = daemon.run("why", "--pid", job.pid).stdout.splitlines()
    first = lines[lines.index("") + 1]
    assert "DEADLOCK" in first
    assert "cross  planted.py:" in first
    assert lines[-1] == f"next: stackreel hang planted --pid {job.pid}"
