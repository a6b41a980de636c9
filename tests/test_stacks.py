"""Stacks read from outside, against what the target itself says or what its code allows."""

import json
import os
import signal

import pytest
from daemons import record, running_daemon, stackreel
from sampling import is_impossible, python_stacks, runs_of
from support import CURRENT, OLD, VERSIONS, WORKLOADS, find_python, on_versions, wait_until


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("stacks"), '[sampling]\ncpu_budget = "50%"') as started:
        yield started


def dumped(daemon, pid):
    return {thread["name"]: thread for thread in daemon.query("dump", pids=[pid])["processes"][0]["threads"]}


def python_frames(thread):
    return [frame for frame in thread["stack"] if frame[1] or frame[0] == "[cut]"]


def check_against_traceback(daemon, target):
    truth = json.loads(target.ready)
    too_deep = truth.pop("too deep")["stack"]
    daemon.wait_for(target.pid)
    threads = wait_until(lambda: (found := dumped(daemon, target.pid)).keys() > truth.keys() and found)

    for name, expected in truth.items():
        stack = [[f, file.encode(errors="backslashreplace").decode(), n] for f, file, n in expected["stack"]]
        assert (threads[name]["tid"], python_frames(threads[name])) == (expected["tid"], stack), name
    deepest = python_frames(threads["too deep"])
    assert deepest[256:] == [["[cut]", "", 0], *too_deep[-256:]]
    has_heap_frames = too_deep[0][0] == "_bootstrap"
    assert deepest[0] == ["[cut]", "", 0] if has_heap_frames else deepest[:256] == too_deep[:256]
    assert threads["MainThread"]["tid"] == target.pid


@on_versions(VERSIONS)
def test_blocked_threads_equal_the_targets_own_traceback(python, targets, daemon):
    check_against_traceback(daemon, targets.start("blocked.py", python=python))


def test_each_wait_has_its_state_and_call_and_the_agents_thread_is_hidden(targets, daemon):
    pid = targets.start("spending.py", "states").pid
    daemon.wait_for(pid)
    expected = {
        "MainThread": ("lock", "futex"),
        "native": ("native", ""),
        "sleep": ("sleep", "clock_nanosleep"),
        "io": ("io", "read"),
        "lock": ("lock", "futex"),
    }

    def states():
        found = {name: (thread["activity"], thread["call"]) for name, thread in dumped(daemon, pid).items()}
        return {
            name: ("lock", call) if kind == "idle" else (kind, call) for name, (kind, call) in found.items()
        }

    wait_until(lambda: states() == expected)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: {kind for kind, _ in states().values()} == {"stopped"})
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: states()["native"] == ("native", "") and states()["io"] == ("io", "read"))


def test_a_sleeper_that_wakes_behind_a_c_call_waits_for_the_gil(targets, daemon):
    pid = targets.start("spending.py", "gil").pid
    daemon.wait_for(pid)
    wait_until(lambda: dumped(daemon, pid).get("behind", {}).get("activity") == "gil")
    hog = dumped(daemon, pid)["hog"]
    assert (hog["activity"], hog["gil"]) == ("sleep", True)


def test_threads_that_end_while_they_are_read_cost_the_process_nothing(targets, tmp_path):
    path = record(tmp_path, pid=targets.start("spending.py", "churn").pid, duration="2s", rate=2000)
    runs = [run for run, _ in runs_of(path)]
    assert len({run.thread.process for run in runs}) == 1
    assert len({run.thread.tid for run in runs}) > 20


@on_versions(["3.9", "3.11", "3.12", "3.13", "3.15"])
def test_a_reused_code_address_never_keeps_its_old_name(python, targets, tmp_path):
    target = targets.start("spending.py", "reuse", python=python)
    path = record(tmp_path, pid=target.pid, duration="1.2s", rate=200)
    target.kill()
    spans = {int(n): (float(start), float(end)) for n, start, end in map(str.split, target.stdout)}

    seen = set()
    for run, frames in runs_of(path):
        for frame in frames:
            if frame.name.startswith("made_") and (number := int(frame.name[5:])) in spans:
                start, end = spans[number]
                assert frame.first_line == number and frame.line in (number, 0)  # 0: it was returning
                assert run.start / 1e6 < end + 0.011 and run.end / 1e6 > start - 0.011
                seen.add(number)
    assert len(seen) >= 5


@on_versions([OLD[-1], *CURRENT])
@pytest.mark.parametrize("tree", ["f", "g"])
def test_stacks_that_change_while_they_are_read_stay_possible(python, tree, targets, tmp_path):
    target = targets.spawn(python, WORKLOADS / "torn.py", tree)
    target.stdout.readline()
    stacks = python_stacks(record(tmp_path, pid=target.pid, duration="0.8s", rate=2000))
    impossible = sum(count for names, count in stacks.items() if is_impossible(names))
    cut = sum(count for names, count in stacks.items() if "[cut]" in names)
    # The goals are in benchmarks/truth.py. Walking from `current_frame` gives over 2%.
    assert impossible <= 3 + 0.005 * stacks.total()
    # Up to 3.10 a generator forgets its caller when it yields, which cuts about a tenth of `g`.
    assert cut <= 5 + (0.25 if python == find_python(OLD[-1]) else 0.1) * stacks.total()
    assert any(len(names) >= 4 for names in stacks)


@on_versions(["3.11", "3.13", "3.15"])
def test_exact_stacks_are_all_possible_and_each_hold_is_recorded(python, targets, tmp_path):
    target = targets.spawn(python, WORKLOADS / "torn.py", "g")
    target.stdout.readline()
    path = record(tmp_path, pid=target.pid, duration="1s", rate=1000, exact=True)
    stacks = python_stacks(path)
    assert not [names for names in stacks if is_impossible(names)]
    events = json.loads(stackreel("export", "--file", path, "--format", "perfetto", "-o", "-").stdout)
    holds = [event for event in events["traceEvents"] if event.get("name") == "[held for a sample]"]
    assert len(holds) >= 0.9 * stacks.total() > 0
