"""Discovery, traces and the control commands, against one real daemon."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from daemons import ask, needs_root, refusal, running_daemon, stored_chunks
from support import TARGETS, Targets, wait_until

from stackreel.client import StackreelError

FAMILY = TARGETS / "family.py"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    settings = f"""
        [sampling]
        cpu_budget = "0%"
        [[targets]]
        service = "shop"
        parent = {os.getpid()}
        command = "*family.py*--shop*"
        [[targets]]
        parent = {os.getpid()}
    """
    with running_daemon(tmp_path_factory.mktemp("daemon"), settings) as started:
        yield started


@pytest.fixture(scope="module")
def shop(daemon):
    with Targets() as targets:
        process = targets.start("family.py", "--shop", "--password=hunter2")
        daemon.wait_for(process.pid)
        yield process


def refused(daemon, *arguments):
    return refusal("--socket", daemon.socket, *arguments)


def test_children_and_recycled_workers_share_the_service(daemon, shop, targets, tmp_path):
    (tmp_path / "helper.py").write_text("import time; time.sleep(100)")
    batch = targets.start("family.py")
    recycled = ask(shop, "fork")
    children = [
        ask(batch, order) for order in ("fork", "spawn", f"run {sys.executable} {tmp_path}/helper.py")
    ]
    not_python = ask(batch, "run sleep 100")
    assert [daemon.wait_for(pid)["service"] for pid in children] == ["family"] * 3
    assert daemon.wait_for(children[2])["program"] == "helper.py"
    assert daemon.wait_for(recycled)["service"] == "shop"
    assert not_python not in daemon.processes()

    os.kill(recycled, signal.SIGKILL)
    successor = ask(shop, "fork")
    assert daemon.wait_for(successor)["service"] == "shop"
    os.kill(successor, signal.SIGKILL)
    assert daemon.query("top", service="shop")["coverage"]["processes"] == 3
    wait_until(lambda: not {recycled, successor} & daemon.processes().keys())


def test_exec_into_and_out_of_python(daemon, targets, tmp_path):
    (tmp_path / "second.py").write_text("import os; input(); os.execvp('sleep', ['sleep', '100'])")
    process = targets.spawn("sh", "-c", f"read go; exec {sys.executable} {FAMILY}")
    assert "not running CPython" in refused(
        daemon, "trace", "start", "--pid", process.pid, "--duration", "1s"
    )
    ask(process, "go")
    assert daemon.wait_for(process.pid)["service"] == "family"
    print("exec", sys.executable, tmp_path / "second.py", file=process.stdin, flush=True)
    wait_until(lambda: daemon.wait_for(process.pid)["service"] == "second")
    assert "family.py" not in daemon.query("folded", service="second")["text"]
    print(file=process.stdin, flush=True)
    wait_until(lambda: process.pid not in daemon.processes())
    assert process.pid not in [each["pid"] for each in daemon.call("status")["uncovered"]]


@needs_root
def test_a_reused_pid_is_another_process(tmp_path):
    """In a PID namespace, where the daemon needs no [[targets]] and the next pid can be chosen."""
    (tmp_path / "first.py").write_text("print(flush=True); input()")
    (tmp_path / "second.py").write_text("print(flush=True); input()")
    with running_daemon(tmp_path, "# no [[targets]]", prefix=["unshare", "-pf", "--mount-proc"]) as daemon:
        unshare = daemon.process.pid
        inside = Path(f"/proc/{unshare}/task/{unshare}/children").read_text().strip()
        run = f"echo 499 > /proc/sys/kernel/ns_last_pid; {sys.executable} {tmp_path}"
        with Targets() as targets:
            script = f"read go; {run}/first.py; {run}/second.py; :"
            shell = targets.spawn("nsenter", "-p", "-m", "-t", inside, "sh", "-c", script)

            def start_next():
                """With the daemon stopped, so that it takes no pid itself and never sees this one free."""
                os.kill(int(inside), signal.SIGSTOP)
                wait_until(lambda: ") T " in Path(f"/proc/{inside}/stat").read_text())
                print(file=shell.stdin, flush=True)
                shell.stdout.readline()
                os.kill(int(inside), signal.SIGCONT)

            start_next()
            assert daemon.wait_for(500)["service"] == "first"
            start_next()
            wait_until(lambda: daemon.wait_for(500)["service"] == "second")
            assert list(daemon.processes()) == [500]
            assert "first.py" not in daemon.query("folded", service="second")["text"]
            assert "second.py" not in daemon.query("folded", service="first")["text"]


def test_a_query_sees_up_to_now(daemon, shop):
    """A query that saw only the periodic drains would be this fresh one time in five."""
    ages = []
    for _ in range(5):
        asked = time.time_ns() // 1000
        ages.append(asked - daemon.query("top", pids=[shop.pid])["coverage"]["last"])
    assert sorted(ages)[2] < 200_000, ages


def test_no_argument_is_recorded_or_shown(daemon, shop):
    shown = [daemon.run(command).stdout for command in ("ps", "status")]
    assert f"{shop.pid}" in shown[0] and "family.py" in shown[0]
    stored = repr(list(stored_chunks(daemon.directory)))
    assert "family.py" in stored
    assert "hunter2" not in "".join([stored, *shown, daemon.log.read_text()])


def test_status(daemon, shop):
    wait_until(lambda: daemon.call("status")["cores"])
    status = daemon.json("status")
    assert (status["pid"], status["rate"], status["admin"]) == (daemon.process.pid, 50, True)
    assert status["cores"] > 0 and status["memory"] > 10**7 and status["store"]["size"] > 0
    assert status["processes"] >= 1 and 0 < status["rate_reached"] < 60


def test_the_daemon_keeps_no_command_line_or_query_code(daemon):
    code = "import sys, stackreel.daemon.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"click", "elftools", "zstandard", "stackreel.daemon.query.recording"} & set(loaded)
    assert b"stackreel.daemon" in Path(f"/proc/{daemon.process.pid}/cmdline").read_bytes()


def test_traces_stop_at_their_own_deadlines(daemon, shop):
    def planned():
        return daemon.processes()[shop.pid]["planned_rate"]

    with daemon.client() as client:
        client.start_trace(1, service="shop", name="long", rate=400)
        client.stop_trace("long")
        long = client.start_trace(60, service="shop", name="long", rate=100)
        short = daemon.json("trace", "start", "--pid", shop.pid, "--duration", "2s", "--rate", "500")
        assert (short["name"], short["pids"], short["end"] - short["start"]) == ("trace-1", [shop.pid], 2e6)
        wait_until(lambda: planned() == 100)
        assert time.time() * 1e6 > short["end"] - 10_000
        assert [trace["running"] for trace in client.traces()] == [False, True, False]
        assert "long  " in daemon.run("trace", "list").stdout
        assert "stopped after" in daemon.run("trace", "stop", "long").stdout
        assert planned() == 50

        coverage = client.query("top", {"trace": "trace-1"})["coverage"]
        assert (coverage["since"], coverage["until"]) == (short["start"], short["end"])
        assert coverage["interval"] < 4000
        assert client.query("top", {"trace": "long"})["coverage"]["since"] == long["start"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["trace", "start", "--pid", 4194305, "--duration", "1s"], "no process has pid 4194305; "),
        (["trace", "start", "--pid", os.getpid(), "--duration", "1s"], "no [[targets]] entry matches it; "),
        (["trace", "start", "nothing", "--duration", "1s"], "no service nothing "),
        (["trace", "start", "shop", "--duration", "1s", "--name", "../x"], "a trace's name has "),
        (["trace", "stop", "nothing"], "there is no trace called nothing; "),
        (["top", "--pid", os.getpid()], "no [[targets]] entry matches it; "),
    ],
)
def test_one_line_with_cause_and_remedy(daemon, shop, arguments, expected):
    assert expected in refused(daemon, *arguments)


def test_reload_applies_good_settings_and_survives_bad_ones(tmp_path, targets):
    first, second = targets.start("family.py"), targets.start("family.py")
    with running_daemon(tmp_path, f"[[targets]]\npid = {first.pid}") as daemon:
        daemon.wait_for(first.pid)
        assert "not covered: no [[targets]] entry matches it" in daemon.run("status").stdout

        daemon.configure("[sampling]\nrat = 20")
        daemon.reload()
        assert "sampling.rat: unknown key" in daemon.call("status")["settings_problem"]
        assert daemon.processes()[first.pid]["planned_rate"] == 50

        daemon.configure(f'[sampling]\nrate = 20\n[[targets]]\npid = {second.pid}\nservice = "new"')
        daemon.reload()
        process = daemon.wait_for(second.pid)
        assert (process["service"], process["planned_rate"]) == ("new", 20)
        wait_until(lambda: first.pid not in daemon.processes())
        assert not daemon.call("status")["settings_problem"]


def test_sigterm_writes_everything_and_traces_outlive_the_daemon(tmp_path, targets):
    process = targets.start("family.py")
    with running_daemon(tmp_path) as daemon:
        daemon.wait_for(process.pid)
        daemon.call("trace_start", duration=600, name="kept")
        daemon.query("top")
        assert daemon.stop() == 0
        assert "exit" in [record[0] for _, records in stored_chunks(daemon.directory) for record in records]
        assert not list(daemon.directory.glob("*/*.open")) and not os.listdir(daemon.runtime)
        with pytest.raises(StackreelError, match=r"no daemon listens on .*; start one"):
            daemon.client()

        daemon.start().wait_for(process.pid)
        assert [(trace["name"], trace["running"]) for trace in daemon.call("trace_list")] == [("kept", False)]
        assert "family.py" in daemon.query("folded", trace="kept", mode="wall")["text"]
        assert "the daemon was not recording" in [
            gap["reason"] for gap in daemon.query("top")["coverage"]["gaps"]
        ]


def test_detach_pid_file_log_and_second_daemon(tmp_path):
    with running_daemon(tmp_path, start=False) as daemon:
        greeting = daemon.run("daemon", "--config", daemon.config, "--detach").stdout
        pid = daemon.call("status")["pid"]
        try:
            assert f"pid {pid} " in greeting and os.getsid(pid) == pid
            assert Path(daemon.runtime, "stackreel.pid").read_text() == f"{pid}\n"
            other = tmp_path / "other.toml"
            for old, expected in ((daemon.directory, "listens on"), (daemon.socket, "records to")):
                other.write_text(daemon.config.read_text().replace(str(old), f"{old}2"))
                assert f"another daemon {expected}" in refusal("daemon", "--config", other)
            assert daemon.call("status")["pid"] == pid
        finally:
            daemon.run("daemon", "stop")
        assert (daemon.directory / "daemon.log").read_text().endswith(" stopped\n")
        assert not os.listdir(daemon.runtime)
        assert "no daemon listens" in refused(daemon, "daemon", "stop")


def test_a_file_in_the_sockets_place_is_left_alone(tmp_path):
    with running_daemon(tmp_path, start=False) as daemon:
        Path(daemon.socket).write_text("precious")
        assert "is not a socket" in refusal("daemon", "--config", daemon.config)
        assert Path(daemon.socket).read_text() == "precious"
