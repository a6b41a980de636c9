"""Getting the agent into a program, and its keeping out of that program's way."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from agents import WITH_AGENT, Traced, agent_threads, counts, top
from daemons import refusal, running_daemon, stackreel
from support import ROOT, STACKREEL, TARGETS, on_versions, require, wait_until


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("loading")) as running:
        yield running


def why_not(daemon, target, *options):
    target.wait_until_recorded()
    arguments = "--pid", target.pid, "--duration", "9s", "--socket", daemon.socket
    return refusal("trace", "start", *arguments, *options)


def can_be_traced(target):
    with target.trace(calls="all") as name:
        target.play("flood", 5)
    return counts(target.daemon, name)["leaf"] == 5


@on_versions(["3.8", "3.11", *WITH_AGENT])
def test_a_program_sees_no_difference(python, daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "STACKREEL_SOCKET": daemon.socket}
    plain, launched = (
        subprocess.run([*prefix, python, TARGETS / "surroundings.py"], env=environment, capture_output=True)
        for prefix in ([], [STACKREEL, "run", "--"])
    )
    assert (launched.returncode, launched.stderr) == (plain.returncode, plain.stderr) == (7, b"")
    expected, seen = json.loads(plain.stdout), json.loads(launched.stdout)
    assert seen.pop("kernel threads") - expected.pop("kernel threads") == bool(expected["tools"])
    assert seen == expected and seen["sitecustomize"] == str(tmp_path / "sitecustomize.py")


def test_run_passes_on_what_it_was_given():
    shown = ["grep", "SigIgn", "/proc/self/status"]
    assert stackreel("run", *shown).stdout == subprocess.check_output(shown, text=True)
    given = stackreel("run", "--", "/usr/bin/env", env={"LANG": "C"}).stdout.splitlines()
    assert [line.partition("=")[0] for line in given] == ["LANG", "PYTHONPATH"]
    assert "No such file" in stackreel("run", "--", "no-such-program", status=127).stderr
    assert "import stackreel.agent" in refusal("run", "--", "python3", "-I", "-c", "pass")


def test_an_import_loads_one_agent_and_samples_do_not_show_it(targets, daemon):
    target = Traced(targets, daemon, run=(), env=os.environ | {"STACKREEL_SOCKET": daemon.socket})
    assert "stackreel run" in why_not(daemon, target, "--calls", "all")
    target.play("load_agent", ROOT)
    assert can_be_traced(target)

    launched = Traced(targets, daemon)
    launched.play("load_agent", ROOT)
    assert len(agent_threads(launched.pid)) == 1
    with launched.trace(calls="all") as name:
        launched.play("handler")
    threads = daemon.query("top", {"by": "thread", "idle": True}, trace=name, mode="wall")["rows"]
    assert [row["name"] for row in threads] == ["MainThread"]


def test_a_dormant_agent_never_wakes(targets, daemon):
    target = Traced(targets, daemon)
    assert can_be_traced(target)
    schedstat = Path(f"/proc/{target.pid}/task/{agent_threads(target.pid)[0]}/schedstat")

    def sleeps_through_work():
        before = schedstat.read_text()
        target.play("slow_ones")
        return schedstat.read_text() == before

    wait_until(sleeps_through_work)
    assert target.play("tools") == [None] * 6


def test_an_old_python_is_named_with_the_way_forward(targets, daemon):
    message = why_not(daemon, Traced(targets, daemon, "3.11"), "--locks")
    assert "runs Python 3.11" in message and "3.12" in message and "stackreel slow" in message
    assert not any(trace["running"] and trace["locks"] for trace in daemon.call("trace_list"))


def test_a_child_forked_during_a_trace_joins_it(targets, daemon):
    target = Traced(targets, daemon)
    daemon.wait_for(target.pid)
    name = daemon.json("trace", "start", "traced", "--duration", "99s", "--calls", "all", "--rate", "50")[
        "name"
    ]
    child = target.play("fork")
    wait_until(lambda: "stackreel" in target.play("tools"))
    target.play("flood", 9)
    assert counts(daemon, name, pids=[child])["leaf"] == 9
    assert "leaf" not in counts(daemon, name, pids=[target.pid])
    daemon.call("trace_stop", name=name)


@pytest.mark.parametrize("version", ["3.12", "3.14"])
def test_workers_of_multiprocessing_report_before_they_end(targets, daemon, version):
    target = Traced(targets, daemon, version)
    daemon.wait_for(target.pid)
    name = daemon.json("trace", "start", "traced", "--duration", "99s", "--calls", "all")["name"]
    target.play("work_in_children")
    assert not [each for each in daemon.call("trace_stop", name=name)["problems"] if "went away" in each]
    assert counts(daemon, name)["leaf"] == 300
    shown = daemon.run("top", "--trace", name, "-n", "0").stdout
    assert "processes joined later" in shown
    assert "Agent." not in shown.partition("from samples")[0]


def test_it_finds_a_daemon_that_starts_or_restarts_later(targets, tmp_path):
    with running_daemon(tmp_path, start=False) as daemon:
        target = Traced(targets, daemon)
        daemon.start()
        target.start(calls="all", locks=True)
        daemon.stop(signal.SIGKILL)
        wait_until(lambda: target.play("tools") == [None] * 6)
        daemon.start()
        assert can_be_traced(target)


def test_it_leaves_alone_the_descriptors_that_a_program_took_over(targets, daemon, tmp_path):
    target = Traced(targets, daemon, env=os.environ | {"SCRATCH": str(tmp_path / "own")})
    target.start(calls="all")
    numbers = target.play("close_everything")
    assert len(numbers) > 1
    target.play("flood", 50_000)
    wait_until(lambda: len(os.listdir(f"/proc/{target.pid}/fd")) >= 3 + len(numbers) + 3)
    assert can_be_traced(target)
    assert target.play("sizes", *numbers) == [0] * len(numbers)


@pytest.mark.parametrize("version", ["3.12", "3.15"])
def test_other_tools_are_left_alone(targets, daemon, version):
    target = Traced(targets, daemon, version)
    target.play("watch_lines")
    assert target.play("lines_seen") == 1
    with target.trace(calls="all", functions=["flood"], locks=True):
        target.play("flood", 5)
    assert can_be_traced(target)
    assert target.play("lines_seen") == 1
    target.play("take_tools")
    assert "in use (by rival)" in why_not(daemon, target, "--calls", "all")


@pytest.mark.parametrize("version", ["3.14", "3.15", "3.14t"])
def test_attaching_to_a_running_process(targets, daemon, version):
    target = Traced(targets, daemon, version, run=(), stderr=subprocess.PIPE)
    assert "--attach" in why_not(daemon, target, "--calls", "all")
    # The main thread is in a join, so another has to load the agent.
    target.begin("spin_in_a_thread")
    name = daemon.json(
        "trace", "start", "--pid", target.pid, "--duration", "99s", "--calls", "all", "--locks", "--attach"
    )["name"]
    assert target.process.stdout.readline()
    target.play("every_lock_use")
    assert counts(daemon, name)["Books.post"] == 7
    assert daemon.query("locks", trace=name)["exact"]["lines"]
    assert daemon.run("attach", target.pid).stdout == f"pid {target.pid} already has the agent\n"
    assert target.process.communicate() == ("", "") and target.process.returncode == 0


def test_attaching_to_a_process_that_sleeps(targets, daemon):
    target = Traced(targets, daemon, "3.14", run=())
    before = set(Path("/tmp").glob("stackreel-agent-*"))
    assert "when its main thread wakes" in refusal("attach", target.pid, "--socket", daemon.socket)
    (script,) = set(Path("/tmp").glob("stackreel-agent-*")) - before
    target.play("flood", 1)
    assert can_be_traced(target)
    assert not script.exists()


def test_attaching_says_why_it_cannot(targets, daemon):
    assert "3.14 or later" in refusal("attach", Traced(targets, daemon, "3.13", run=()).pid)
    closed = Traced(targets, daemon, "3.14", run=(), env=os.environ | {"PYTHON_DISABLE_REMOTE_DEBUG": "1"})
    assert "turned off" in refusal("attach", closed.pid)
    assert "not running CPython" in refusal("attach", targets.spawn("cat").pid)


def test_threads_in_a_pid_namespace_get_their_ids_on_the_host(targets, daemon):
    unshare = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"]
    require(subprocess.run([*unshare, "true"], capture_output=True).returncode == 0, "unshare")
    target = Traced(targets, daemon, prefix=unshare)
    target.pid = int(Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text())
    with target.trace(calls="all") as name:
        target.play("handler")
    assert counts(daemon, name, thread=str(target.pid))["fetch"] == 1
    assert top(daemon, name)["exact"]["sessions"][0]["pid"] == target.pid


@on_versions(["3.12", "3.15"])
def test_value_stack_slots_are_inside_their_frames(python):
    """The agent reads objects from these slots, so they are checked on a good deal of real code."""
    done = subprocess.run([python, TARGETS / "with_slots.py", ROOT], capture_output=True, text=True)
    assert done.stderr == ""
    assert int(done.stdout) > 50
