import signal
import sys
import time

import pytest
from daemons import running_daemon, stackreel
from support import CURRENT, ROOT, TARGETS, Targets, find_python, marked_lines, require, wait_until

sys.path.append(str(ROOT / "benchmarks"))
import locks as benchmark

VERSIONS = [*CURRENT, "3.14t"]
UNHURRIED = '[sampling]\ncpu_budget = "50%"'
LINES = marked_lines(TARGETS / "lock_scenes.py")

# Scene: the kind of lock and its name.
PROVED = {
    "plain": ("Lock", "PLAIN"),
    "rlock": ("RLock", "REENTRANT"),
    "try": ("Lock", "TRIED"),
    "except": ("Lock", "HANDLED"),
    "contextmanager": ("Lock", "MANAGED"),
    "attribute": ("Lock", "Books.ledger_lock"),
    "class": ("Lock", "Books.registry_lock"),
    "dict": ("Lock", "SHARDS[]"),
    "timed": ("Lock", "TIMED"),
    "condition": ("RLock", "CHANGED"),
    "behind_wait": ("Lock", "TAKEN_OVER"),
    "running": ("Lock", "SPUN"),
    "beside": ("Lock", "BESIDE"),
    "logging": ("RLock", "StuckHandler.lock"),
    "import": ("import", "import slow_import"),
    "bare_rlock": ("RLock", "BARE_REENTRANT"),
}
UNPROVED = ["bare", "let_go", "unlocked", "helper", "argument", "method", "step"]
UNPROVED += ["relaxed", "alias", "late", "hopeful"]
GUARDS = {"guard": "guard-holder", "outer_guard": "guards-holder", "inner_guard": "guards-holder"}
CONDITIONS = {
    "Event": ("Event", "READY"),
    "Semaphore": ("Semaphore", "SLOTS"),
    "Queue": ("Queue", "JOBS"),
    "Future": ("Future", "RESULT"),
    "join": ("join", ""),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("locks"), UNHURRIED) as running:
        yield running


def by_scene(answer):
    return {each["waits"][0]["thread"].removesuffix("-waiter"): each for each in answer["episodes"]}


@pytest.fixture(scope="module", params=VERSIONS)
def scenes(request, daemon):
    python = require(find_python(request.param), f"CPython {request.param}")
    with Targets() as targets:
        process = targets.start("lock_scenes.py", python=python)
        daemon.wait_for(int(process.ready))

        def settled():
            answer = daemon.query("locks", {"limit": 100}, pids=[process.pid])
            episodes = by_scene(answer)
            held = all(
                episodes.get(scene, {}).get("holder") for scene in [*PROVED, *GUARDS, "orphaned", "shared"]
            )
            told = {line["kind"] for line in answer["lines"]} >= CONDITIONS.keys()
            return held and told and episodes.keys() >= set(UNPROVED) and answer

        daemon.wait_for(process.pid)
        yield process, wait_until(settled, 60)


def test_waiter_lock_and_holder_are_named(scenes):
    episodes = by_scene(scenes[1])
    for scene, lock in PROVED.items():
        episode = episodes[scene]
        (wait,), holder = episode["waits"], episode["holder"]
        assert (episode["kind"], episode["lock"], holder["thread"]) == (*lock, f"{scene}-holder")
        assert episode["ongoing"]
        assert wait["timed"] == (scene == "timed")
        assert wait["line"] == LINES.get(f"wait {scene}", LINES["took contextmanager"]), scene
        if f"took {scene}" in LINES:
            assert holder["took"]["line"] == LINES[f"took {scene}"], scene
        if scene != "running":
            assert (holder["doing"]["line"], holder["call"]) == (LINES["stay"], "read"), scene
    assert episodes["bare_rlock"]["holder"]["took"] is None
    assert episodes["orphaned"]["holder"]["thread"] == "a thread that has ended"
    assert "secret" not in str(scenes[1])


def test_acquire_with_try_and_finally_proves_a_holder(scenes):
    for scene, thread in GUARDS.items():
        holder = by_scene(scenes[1])[scene]["holder"]
        assert (holder["thread"], holder["took"]["line"]) == (thread, LINES[f"took {scene}"])


def test_a_holder_in_another_process(scenes):
    episode = by_scene(scenes[1])["shared"]
    assert (episode["kind"], episode["lock"]) == ("multiprocessing.Lock", "SHARED")
    assert episode["holder"]["pid"] == int(scenes[0].ready)
    assert episode["holder"]["took"]["line"] == LINES["took shared"]


def test_a_holder_that_cannot_be_proved_is_unknown(scenes):
    episodes = by_scene(scenes[1])
    for scene in UNPROVED:
        assert (episodes[scene]["holder"], episodes[scene]["holders"]) == (None, 0), scene


def test_conditions_are_not_contention(scenes):
    lines = {line["line"]: line for line in scenes[1]["lines"]}
    for scene, what in CONDITIONS.items():
        line = lines[LINES[f"wait {scene}"]]
        assert (line["kind"], line["lock"], line["contention"]) == (*what, False)
    assert lines[LINES["wait plain"]]["contention"] is True
    assert by_scene(scenes[1]).keys() == {*PROVED, *GUARDS, *UNPROVED, "orphaned", "shared"}


def test_slow_holders_are_stuck_and_no_deadlock(scenes, daemon):
    def stuck():
        answer = daemon.query("hang", {"threshold": 200_000, "limit": 100}, pids=[scenes[0].pid])
        assert not answer["deadlocks"]
        return next(
            (each for each in answer["stuck"] if each["threads"] == ["plain-waiter"] and each["ongoing"]),
            None,
        )

    found = wait_until(stuck)
    assert (found["lock"], found["holder"]["thread"], found["line"]) == (
        "PLAIN",
        "plain-holder",
        LINES["wait plain"],
    )


@pytest.mark.parametrize("scenes", CURRENT[-1:], indirect=True)
def test_the_command_and_an_exported_file(scenes, daemon, tmp_path):
    file = tmp_path / "plain.reel"
    daemon.run("export", "--pid", scenes[0].pid, "--thread", "plain-waiter", "--format", "reel", "-o", file)
    text = stackreel("locks", "--file", file).stdout
    assert "so far  PLAIN, 1 waiter" in text
    assert f"held by plain-holder, taken in hold  lock_scenes.py:{LINES['took plain']}" in text
    assert f"in wait  lock_scenes.py:{LINES['wait plain']}" in text
    assert "TRIED" not in text
    assert "no deadlock" in stackreel("hang", "--file", file).stdout


@pytest.mark.parametrize("python", VERSIONS, indirect=True)
def test_deadlocks(daemon, targets, python):
    process = targets.start("deadlocks.py", python=python)
    daemon.wait_for(process.pid)
    began = time.time()
    print(file=process.stdin, flush=True)

    def found():
        deadlocks = daemon.query("hang", pids=[process.pid])["deadlocks"]
        cycles = {frozenset(each["thread"] for each in deadlock["cycle"]): deadlock for deadlock in deadlocks}
        behind = {each["thread"] for deadlock in deadlocks for each in deadlock["behind"]}
        return len(deadlocks) >= 7 and behind == {"auditor", "MainThread"} and cycles

    cycles = wait_until(found, 60)
    expected = ["poster reindexer", "twice", "submitter pool_0", "joiner joined", "forth back"]
    expected += ["gatherer all_0", "collector each_0"]
    assert cycles.keys() == {frozenset(names.split()) for names in expected}
    deadlock = cycles[frozenset({"poster", "reindexer"})]
    assert began - 1 < deadlock["start"] / 1e6 < time.time()
    poster = next(each for each in deadlock["cycle"] if each["thread"] == "poster")
    lines = marked_lines(TARGETS / "deadlocks.py")
    assert (poster["line"], poster["holds"]["took"]["line"]) == (lines["wants index"], lines["took ledger"])

    text = " ".join(daemon.run("hang", "--pid", process.pid, status=3).stdout.split())
    assert "poster holds Books.ledger_lock, wants INDEX_LOCK" in text
    assert "MainThread (joins poster)" in text
    assert "twice holds AGAIN, wants AGAIN" in text
    logged = [
        line
        for line in daemon.log.read_text().splitlines()
        if "eadlock" in line and f" {process.pid}" in line
    ]
    assert len(logged) == 7


def test_a_deadlock_stands_while_its_process_is_stopped(daemon, targets):
    process = targets.spawn(
        sys.executable, "-c", "import threading\nwith (lock := threading.Lock()), lock: pass"
    )
    daemon.wait_for(process.pid)
    wait_until(lambda: daemon.query("hang", pids=[process.pid])["deadlocks"])
    process.send_signal(signal.SIGSTOP)
    until = (time.time() + 2.5) * 1e6
    wait_until(lambda: daemon.query("top", pids=[process.pid])["coverage"]["last"] > until)
    daemon.run("hang", "--pid", process.pid, status=3)


@pytest.mark.parametrize("program", ["gunicorn", "spawn"])
def test_planted_faults_have_no_wrong_holder(tmp_path, targets, program):
    with running_daemon(tmp_path, UNHURRIED) as daemon:
        log = benchmark.start_program(targets, program, sys.executable, tmp_path)
        wait_until(lambda: log.exists() and log.stat().st_size and daemon.processes(), 60)
        since = time.time()

        def enough():
            answer = daemon.query("locks", {"limit": 1000, "lines": False})
            outcomes = benchmark.score(log, answer, since, time.time())
            time.sleep(0.3)
            return outcomes["found"] >= 20 and outcomes

        assert not wait_until(enough, 90)["WRONG HOLDER"]
