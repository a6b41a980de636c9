"""`trace start --calls`, from real programs through a real daemon to the answers."""

import json
import os
import signal

import pytest
from agents import SCRIPT, WITH_AGENT, Traced, calls_in, counts, line_of, top
from daemons import refusal, running_daemon, stackreel
from support import wait_until


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("calls")) as running:
        yield running


@pytest.fixture
def target(targets, daemon):
    return Traced(targets, daemon)


@pytest.mark.parametrize("version", WITH_AGENT)
def test_counts_equal_cprofiles(targets, daemon, version):
    target = Traced(targets, daemon, version)
    with target.trace(calls="all") as name:
        # Without a GIL, cProfile can crash a threaded program.
        theirs = target.play("threaded" if version.endswith("t") else "counted")
    rows = calls_in(top(daemon, name))
    assert {function: rows[function]["calls"] for function in theirs} == theirs
    assert len(theirs) > 9 or version.endswith("t")
    assert [rows[each]["calls"] for each in ("fibonacci", "failing", "brief")] == [120 * 109, 120 * 5, 30]
    # Every entry has met its exit, except for the calls that were on the stack all along.
    assert {function for function, row in rows.items() if row["at_least"]} == {"<module>", "converse"}
    assert rows["fibonacci"]["total"] == pytest.approx(rows["fibonacci"]["self"], abs=2)
    assert counts(daemon, name, thread="brief") == {"brief": 30, "leaf": 30}
    assert target.play("instrumented") == []
    assert target.play("tools") == [None] * 6


@pytest.mark.parametrize("version", ["3.12", "3.13", "3.15"])
@pytest.mark.parametrize("options", [{"calls": "all"}, {"calls": "long"}, {"locks": True}], ids=str)
def test_a_program_that_reaches_the_recursion_limit(targets, daemon, version, options):
    target = Traced(targets, daemon, version)
    with target.trace(**options) as name:
        assert target.play("overflow") == [[str(SCRIPT)], True]
    if mode := options.get("calls"):
        rows = calls_in(top(daemon, name))
        assert (rows["doze"]["calls"], rows["doze"]["at_least"]) == (5, False)
        assert rows["doze"]["total"] >= 250_000
        assert mode == "long" or rows["leaf"]["calls"] == 5000


def test_a_long_call_from_before_the_trace_counts_once(target, daemon):
    with target.trace(calls="long") as name:
        wait_until(lambda: "converse" in calls_in(top(daemon, name)))
        target.play("handler")
    answer = top(daemon, name)
    (session,) = answer["exact"]["sessions"]
    assert calls_in(answer)["converse"]["total"] <= session["end"] - session["start"] + 1


def test_calls_that_were_on_the_stack_are_lower_bounds(target, daemon):
    target.play("park")
    with target.trace(calls="all") as name:
        target.play("handler")
    answer = top(daemon, name)
    rows, (session,) = calls_in(answer), answer["exact"]["sessions"]
    for function in ("parked", "converse"):
        assert (rows[function]["calls"], rows[function]["at_least"]) == (0, True)
        assert 300_000 <= rows[function]["total"] <= session["end"] - session["start"] + 1
    assert not rows["fetch"]["at_least"] and rows["fetch"]["self"] >= 300_000
    assert rows["handler"]["total"] - rows["handler"]["self"] >= 300_000
    assert "≥" in daemon.run("top", "--trace", name).stdout


@pytest.mark.parametrize("version", ["3.12", "3.14", "3.14t"])
def test_filters_and_what_they_disabled_coming_back(targets, daemon, version):
    target = Traced(targets, daemon, version)

    def traced(**filters):
        with target.trace(calls="all", **filters) as name:
            target.play("mixed")
        return {row["name"]: row["calls"] for row in top(daemon, name)["exact"]["rows"] if row["calls"]}

    assert traced(functions=["f*ing", "mixed"], modules=["traced"]) == {"failing": 200, "mixed": 1}
    library = traced(modules=["contextlib", "asyncio"], exclude=["asyncio.base_*", "__exit__"])
    assert library["suppress.__enter__"] == 920 and library["sleep"]
    assert not {"mixed", "suppress.__exit__", "BaseEventLoop._run_once"} & library.keys()
    assert traced()["fibonacci"] == 40 * 109


def test_a_ring_keeps_the_last_calls_until_a_dump(target, daemon):
    with target.trace(calls="ring") as name:
        target.play("handler")
        target.play("flood", 200_000)
        target.play("last_words")
        assert "trace dump" in daemon.run("top", "--trace", name).stdout
        daemon.run("trace", "dump", name)
        dumped = counts(daemon, name)
        assert dumped.keys() == {"leaf", "last_words"} and 20_000 < dumped["leaf"] < 35_000
        assert calls_in(top(daemon, name))["flood"]["at_least"]
        target.play("last_words")
    assert counts(daemon, name) == {"leaf": dumped["leaf"] + 1, "last_words": 2}
    assert "when it ended" in refusal("trace", "dump", name, "--socket", daemon.socket)


def test_long_keeps_slow_calls_and_samples_supply_the_muted(target, daemon):
    with target.trace(calls="long", threshold=0.2, rate=200) as name:
        truth = target.play("slow_ones")
    answer = daemon.query("slow", {"threshold": 200_000}, trace=name)
    found = {call["called"]: call for call in answer["longest"]}
    fetch, cached = found["fetch"], found["cached"]
    assert (fetch["exact"], fetch["error"], fetch["via"]) == (True, 0, "handler")
    assert 300_000 <= fetch["length"] <= truth["handler"] * 1e6
    assert [caller for caller, _ in fetch["callers"]][-3:] == ["slow_ones", "timed", "handler"]
    assert (cached["exact"], cached["muted"], cached["line"]) == (False, True, line_of("sleep(0.6)"))
    assert cached["error"] > 0
    assert [call["called"] for call in answer["longest"]].count("fetch") == 1
    assert counts(daemon, name) == {"slow_ones": 1, "timed": 2, "handler": 1, "fetch": 1}
    assert "muted" in daemon.run("slow", "--trace", name).stdout


def test_a_pool_that_waits_for_work_is_no_slow_call(target, daemon):
    with target.trace(calls="long") as name:
        target.play("pooled")
    answer = daemon.query("slow", {"threshold": 290_000}, trace=name, thread="ThreadPool*")
    assert [call["called"] for call in answer["longest"] if call["exact"]] == ["fetch"]


def test_exceptions_from_a_signal_handler_leave_calls_paired(target, daemon):
    with target.trace(calls="all") as name:
        target.play("alarmed")
    answer = daemon.query("slow", {"threshold": 290_000, "limit": 1000}, trace=name)
    (fetch,) = [call for call in answer["longest"] if call["called"] == "fetch" and call["exact"]]
    assert [caller for caller, _ in fetch["callers"]] == ["<module>", "converse", "alarmed", "handler"]


def test_overlapping_traces_do_not_disturb_each_other(target, daemon):
    with target.trace(calls="all") as everything:
        target.play("flood", 3)
        with target.trace(calls="all", functions=["leaf"]) as narrow:
            target.play("flood", 4)
        target.play("flood", 5)
    assert counts(daemon, narrow) == {"leaf": 4}
    assert counts(daemon, everything) == {"leaf": 12, "flood": 3}
    both = daemon.query("top", {"calls": True, "limit": 0}, pids=[target.pid])
    assert calls_in(both)["leaf"]["calls"] == 12
    assert both["exact"]["sessions"][0]["overlapped"] == [narrow]


def test_a_program_that_exits_loses_nothing(target, daemon):
    name = target.start(calls="all")
    target.process.communicate("flood 30000\n")
    answer = top(daemon, name)
    assert calls_in(answer)["leaf"]["calls"] == 30_000
    assert answer["exact"]["sessions"][0]["problem"] == ""
    assert daemon.call("trace_stop", name=name)["problems"] == []


def test_a_program_that_is_killed_is_said_to_lack_its_end(target, daemon):
    name = target.start(calls="all")
    target.process.kill()
    wait_until(lambda: "end may be missing" in daemon.run("top", "--trace", name).stdout)


def test_a_file_and_a_perfetto_trace_have_the_calls(target, daemon, tmp_path):
    with target.trace(calls="all", modules=["traced"]) as name:
        target.play("handler")
    daemon.run("export", "--trace", name, "--format", "reel", "-o", file := tmp_path / "calls.reel")
    copied = json.loads(stackreel("top", "--file", file, "--json").stdout)
    assert calls_in(copied)["fetch"] == calls_in(top(daemon, name))["fetch"]
    events = json.loads(stackreel("export", "--file", file, "--format", "perfetto", "-o", "-").stdout)
    calls = {each["name"]: each for each in events["traceEvents"] if each.get("cat") == "calls"}
    assert list(calls) == ["<module>", "converse", "handler", "leaf", "fetch"]
    assert len({each["tid"] for each in calls.values()}) == 1  # they nest
    assert calls["converse"]["args"]["began earlier"] and calls["fetch"]["dur"] >= 300_000


def test_a_thousand_traces_leave_nothing_behind(target, daemon):
    target.wait_until_recorded()
    kinds = [{"calls": "all"}, {"calls": "ring"}, {"calls": "long"}, {"calls": "all", "modules": ["traced"]}]

    def cycle(times):
        with daemon.client() as client:
            for number in range(times):
                options = kinds[number % 4] | {"locks": number % 25 == 0, "rate": 50}
                name = client.start_trace(100, pids=[target.pid], **options)["name"]
                target.play("brief")
                assert client.stop_trace(name)["problems"] == []
        return target.play("memory")

    cycle(4)  # imports, and turns the collector off so that cycles count
    before, after = cycle(100), cycle(1000)
    assert after["files"] == before["files"]
    assert after["bytes"] - before["bytes"] < 30_000


def test_a_daemon_that_stands_still_costs_counted_events_and_no_time(targets, tmp_path):
    with running_daemon(tmp_path) as daemon:
        target = Traced(targets, daemon)
        name = target.start(calls="all", functions=["leaf"])
        os.kill(daemon.process.pid, signal.SIGSTOP)
        target.play("flood", 2_000_000)
        os.kill(daemon.process.pid, signal.SIGCONT)
        daemon.call("trace_stop", name=name)
        answer = wait_until(lambda: (found := top(daemon, name))["exact"]["sessions"][0]["ended"] and found)
        dropped = answer["exact"]["sessions"][0]["dropped"]
        assert dropped > 0 and calls_in(answer)["leaf"]["calls"] + dropped == 2_000_000

        # The agent keeps the deadline by itself.
        target.start(duration=1, calls="all", locks=True)
        os.kill(daemon.process.pid, signal.SIGSTOP)
        wait_until(lambda: target.play("tools") == [None] * 6)


def test_every_chunk_stands_alone_and_a_flood_ends_at_its_limit(targets, tmp_path):
    with running_daemon(tmp_path, storage='max_size = "16MiB"') as daemon:
        target = Traced(targets, daemon)
        name = target.start(calls="all")
        wait_until(lambda: target.play("flood", 50_000) or "stackreel" not in target.play("tools"), 60)
        (problem,) = daemon.call("trace_stop", name=name)["problems"]
        assert "stopped early, at 2MiB" in problem and "--module" in problem
        total = counts(daemon, name)["leaf"]
        daemon.stop()
    answers = [
        json.loads(stackreel("top", "--file", chunk, "--json", "-n", "0").stdout)
        for chunk in daemon.directory.glob("*/*.reel")
    ]
    parts = [calls_in(answer) for answer in answers if answer["exact"] and "leaf" in calls_in(answer)]
    assert len(parts) > 1 and all("converse" in part for part in parts)
    assert abs(sum(part["leaf"]["calls"] for part in parts) - total) <= len(parts)


def test_options_that_do_not_fit_together(daemon):
    start = "trace", "start", "--duration", "1s", "--socket", daemon.socket
    assert "--calls long" in refusal(*start, "--threshold", "5ms")
    assert "add --calls" in refusal(*start, "--module", "json")
    assert "--pid" in stackreel(*start, "--calls", "all", "--attach", status=2).stderr
