"""`trace start --locks`, from real programs through a real daemon to the answers."""

import json
from collections import Counter

import pytest
from agents import SCRIPT, WITH_AGENT, Traced, line_of
from daemons import running_daemon
from judges import perfetto_reader


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("locks")) as running:
        yield running


def locks(daemon, trace):
    return daemon.query("locks", {"limit": 2000}, trace=trace)


@pytest.mark.parametrize("version", WITH_AGENT)
def test_every_operation_with_its_line_and_its_owner(targets, daemon, version):
    target = Traced(targets, daemon, version)
    with target.trace(locks=True) as name:
        truths = {take: target.play("contended", take) for take in ("by_with", "by_acquire")}
        target.play("every_lock_use")
        target.play("hammer")
    exact = locks(daemon, name)["exact"]
    by_lock = {(row["lock"], row["condition"]): row for row in exact["locks"]}
    expected = {
        "RATES_LOCK": 4,
        "Books.lock": 14,
        "failed": 5,
        "stack": 1,
        "ready": 2,
        "jobs": 2,
        "busy": 1500,
    }
    for lock, count in expected.items():
        assert (lock, by_lock[lock, False]["acquired"], by_lock[lock, False]["released"]) == (
            lock,
            count,
            count,
        )
    assert (by_lock["RATES_LOCK", False]["waits"], by_lock["RATES_LOCK", False]["failed"]) == (4, 2)
    assert not any(by_lock[lock, False]["waits"] for lock in ("Books.lock", "failed", "ready", "jobs"))

    conditions = {row["lock"]: row for row in exact["lines"] if row["condition"]}
    assert conditions["ready"]["line"] == line_of("ready.wait(") and conditions["ready"]["waited"] >= 50_000
    assert (conditions["jobs"]["file"], conditions["jobs"]["line"]) == (str(SCRIPT), line_of("jobs.get("))

    for take, truth in truths.items():
        (wait,) = [each for each in exact["waits"] if each["line"] == truth["asked"]]
        assert (wait["thread"], wait["lock"], wait["failed"]) == (take, "RATES_LOCK", False)
        assert (wait["holder"]["thread"], wait["holder"]["took"]["line"]) == ("holder", truth["took"])
    hammered = [each for each in exact["waits"] if each["lock"] == "busy"]
    assert hammered and all(each["holder"] and each["holder"]["tid"] != each["tid"] for each in hammered)
    assert target.play("instrumented") == []


def test_it_supplies_the_holder_that_samples_cannot_prove(targets, daemon):
    target = Traced(targets, daemon)
    with target.trace(rate=200) as sampled:
        target.play("contended", "by_with")
    with target.trace(rate=200, locks=True) as traced:
        truth = target.play("contended", "by_with")
    assert locks(daemon, sampled)["episodes"][0]["holder"] is None
    # The first episode may seem to reach into the second trace.
    episodes = [each for each in locks(daemon, traced)["episodes"] if each["end"] - each["start"] > 200_000]
    holder = max(episodes, key=lambda each: each["end"])["holder"]
    assert (holder["thread"], holder["took"]["line"]) == ("holder", truth["took"])
    assert "held by holder" in daemon.run("locks", "--trace", traced).stdout


@pytest.mark.parametrize("watching", [False, True])
def test_a_lock_from_before_the_trace_has_a_holder_only_under_run_locks(targets, daemon, watching):
    target = Traced(targets, daemon, run=["run", *["--locks"] * watching])
    took = target.play("take_early")
    with target.trace(locks=True) as name:
        target.play("want_early")
    (wait,) = [each for each in locks(daemon, name)["exact"]["waits"] if each["lock"] == "EARLY_LOCK"]
    assert wait["ongoing"] and wait["thread"] == "latecomer"
    assert (wait["holder"] and wait["holder"]["took"]["line"]) == (took if watching else None)


def test_locks_stay_traced_when_two_other_tools_share_an_event(targets, daemon):
    target = Traced(targets, daemon)
    with target.trace(locks=True) as name:
        target.play("every_lock_use")
        with target.trace(calls="all"), target.trace(calls="ring"):
            target.play("every_lock_use")
    (row,) = [row for row in locks(daemon, name)["exact"]["locks"] if row["lock"] == "Books.lock"]
    assert (row["acquired"], row["released"]) == (28, 28)


@pytest.mark.parametrize("version", ["3.12", "3.15"])  # 3.14 leaves such locks locked by itself
def test_a_signal_handler_that_raises_leaves_no_lock_locked(targets, daemon, version):
    target = Traced(targets, daemon, version)
    with target.trace(locks=True):
        target.play("warm_up_locks")
        assert target.play("alarmed_in_locks") == 0


def test_perfetto_draws_an_arrow_from_holder_to_waiter(targets, daemon):
    target = Traced(targets, daemon)
    with target.trace(calls="all", locks=True) as name:
        target.play("contended", "by_with")
    text = daemon.query("perfetto", trace=name)["text"]
    names = Counter(each["name"] for each in json.loads(text)["traceEvents"] if each.get("cat") == "locks")
    assert (names["holds RATES_LOCK"], names["waits for RATES_LOCK"]) == (2, 1)
    with perfetto_reader(text) as sql:
        thread = "(select thread.name from thread_track join thread using (utid) where thread_track.id = {})"
        arrows = sql(
            f"select {thread.format('a.track_id')}, a.name, {thread.format('b.track_id')}, b.name from flow"
            " join slice a on a.id = slice_out join slice b on b.id = slice_in"
            " where b.name = 'waits for RATES_LOCK' and b.category = 'locks'"
        )
        assert arrows == [("holder: locks", "holds RATES_LOCK", "by_with: locks", "waits for RATES_LOCK")]
        assert sql("select depth from slice where category = 'calls' and name = 'in_threads'") == [(3,)]
