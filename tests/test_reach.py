"""What has broken other profilers, through a running daemon. test_daemon.py has exec, children and pids."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import needs_root, running_daemon
from sampling import cpu_by_function
from support import FREE_THREADED, OLD, TARGETS, on_versions, require, wait_until
from test_stacks import check_against_traceback, dumped
from test_versions import sees
from test_weights import FAST, sample_until, store_of

PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
OTHER_BUILDS = [
    *Path("/usr/bin").glob("python3"),
    *(path for minor in (8, 11, 13) for path in sorted(PYENV.glob(f"3.{minor}.*/bin/python"))[:1]),
]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("reach"), '[sampling]\ncpu_budget = "50%"') as started:
        yield started


def tell(target):
    print(file=target.stdin, flush=True)


def child_of(pid):
    return int(wait_until(Path(f"/proc/{pid}/task/{pid}/children").read_text).split()[0])


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.call('status')['sampler_pid']}/fd"))


@pytest.mark.parametrize("build", OTHER_BUILDS, ids=str)
def test_the_distributions_and_pyenvs_builds(build, targets, daemon):
    check_against_traceback(daemon, targets.start("blocked.py", python=build))


def test_a_uwsgi_worker_is_idle_between_requests(targets, daemon, tmp_path):
    uwsgi = require(shutil.which("uwsgi_python3"), "uWSGI with its Python plugin")
    (tmp_path / "app.py").write_text(
        "import os; os.write(1, b'\\n')\ndef application(*_):\n    while True: pass"
    )
    options = ["--http-socket", "socket", "--wsgi-file", "app.py"]
    server = targets.spawn(uwsgi, *options, cwd=tmp_path, stderr=subprocess.DEVNULL)
    server.stdout.readline()
    daemon.wait_for(server.pid)

    def seen():
        threads = dumped(daemon, server.pid).values()
        return [(thread["activity"], [frame[0] for frame in thread["stack"]]) for thread in threads]

    wait_until(lambda: seen() == [("idle", [])])
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(tmp_path / "socket"))
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        wait_until(lambda: seen() == [("python", ["application"])])


def test_gevents_hub_is_idle_and_a_greenlet_has_its_own_stack(targets, daemon):
    target = targets.start("reaching.py", "greenlets")
    sees(daemon, target.pid, "MainThread", "idle", "Hub.run")
    tell(target)
    assert len(sees(daemon, target.pid, "MainThread", "python", "job", "spin")["stack"]) == 2
    assert "Under gevent" in daemon.run("slow", "--pid", target.pid).stdout


@needs_root
@on_versions(["3.9", "3.13"])
def test_a_container_seen_from_the_host(python, targets, daemon):
    unshare = targets.spawn("unshare", "-pf", "--mount-proc", python, TARGETS / "reaching.py", "both")
    assert unshare.stdout.readline() == "1\n"
    pid = child_of(unshare.pid)
    assert str(sees(daemon, pid, "spin", "python", "spin")["tid"]) in os.listdir(f"/proc/{pid}/task")
    assert sees(daemon, pid, "MainThread", "lock", "both", "rest")["tid"] == pid


@needs_root
@on_versions(["3.9"])
def test_a_container_seen_from_inside(python, targets, tmp_path):
    with running_daemon(tmp_path, "# no [[targets]]", prefix=["unshare", "-pf", "--mount-proc"]) as inside:
        enter = ["nsenter", "--target", child_of(inside.process.pid), "--pid", "--mount"]
        target = targets.spawn(*enter, python, TARGETS / "reaching.py", "both")
        sees(inside, int(target.stdout.readline()), "spin", "python", "spin")


def test_a_renamed_thread(targets, daemon):
    target = targets.start("reaching.py", "renamed")
    before = sees(daemon, target.pid, "before", "lock")
    tell(target)
    assert sees(daemon, target.pid, "after", "lock")["tid"] == before["tid"]


@needs_root
@on_versions(["3.9", "3.11", "3.13", "3.15"])
def test_a_reused_thread_id_is_another_thread(python, targets, daemon):
    unshare = targets.spawn("unshare", "-pf", "--mount-proc", python, TARGETS / "reaching.py", "successor")
    unshare.stdout.readline()
    pid = child_of(unshare.pid)
    first = sees(daemon, pid, "first", "io", "first")
    tell(unshare)
    assert unshare.stdout.readline()
    assert sees(daemon, pid, "second", "lock", "second")["tid"] != first["tid"]  # as the host counts
    assert "first" not in dumped(daemon, pid)


@on_versions(["3.11", "3.13", "3.15", "3.14t"])
def test_a_process_is_followed_through_its_start_up(python, targets, daemon, tmp_path):
    """Python is held up before it runs any program: the file that would describe its venv is a pipe."""
    (tmp_path / "python").symlink_to(python)
    os.mkfifo(tmp_path / "pyvenv.cfg")
    pid = targets.spawn(tmp_path / "python", "-S", TARGETS / "reaching.py", "spinner").pid
    daemon.wait_for(pid)
    assert not any(frame[0] == "spin" for each in dumped(daemon, pid).values() for frame in each["stack"])
    with open(tmp_path / "pyvenv.cfg", "w"):
        (tmp_path / "pyvenv.cfg").unlink()
    sees(daemon, pid, "spin", "python", "spin")


@on_versions(["3.8", "3.11", "3.13", "3.15", "3.14t"])
def test_a_process_is_followed_through_its_shutdown(python, targets, daemon):
    target = targets.start("reaching.py", "leaving", python=python)
    sees(daemon, target.pid, "MainThread", "io", "farewell")
    tell(target)
    wait_until(lambda: "__del__" in str([each["stack"][-1:] for each in dumped(daemon, target.pid).values()]))
    tell(target)
    assert target.wait(20) == 0
    wait_until(lambda: target.pid not in daemon.processes())
    assert target.pid not in [each["pid"] for each in daemon.call("status")["uncovered"]]


@pytest.mark.parametrize(
    "tracer", ["strace -fo /dev/null", "gdb -nx -batch-silent -ex run --args"], ids=["strace", "gdb"]
)
def test_a_target_that_is_already_traced(tracer, targets, daemon):
    program, *options = tracer.split()
    command = [require(shutil.which(program), program), *options, sys.executable]
    pid = int(targets.spawn(*command, TARGETS / "reaching.py", "both").stdout.readline())
    targets.callback(os.kill, pid, signal.SIGKILL)  # gdb gives it a process group of its own
    sees(daemon, pid, "spin", "python", "spin")
    sees(daemon, pid, "MainThread", "lock", "both", "rest")


@on_versions([*OLD, *FREE_THREADED])
def test_cpu_shares_and_total_on_further_versions(python, targets, tmp_path):
    pid = targets.start("spending.py", "shares", python=python).pid
    with running_daemon(tmp_path, FAST) as own:
        span, used = sample_until(own, pid, 2_000_000)
    cpu = cpu_by_function(store_of(own), **span)
    assert cpu["total"] == pytest.approx(used, rel=0.05)
    for name, share in {"sixty": 0.6, "thirty": 0.3, "ten": 0.1}.items():
        assert cpu[name] / (cpu["total"] - cpu["[unsampled]"]) == pytest.approx(share, abs=0.05)


def test_a_main_thread_that_exits_while_it_is_recorded(targets, daemon):
    target = targets.start("reaching.py", "headless")
    sees(daemon, target.pid, "outlive", "sleep", "outlive")
    tell(target)
    wait_until(lambda: " Z " in Path(f"/proc/{target.pid}/stat").read_text())
    os.kill(target.pid, signal.SIGUSR1)
    sees(daemon, target.pid, "outlive", "python", "outlive", "spin")


def test_a_zombie_is_let_go_without_complaint(targets, daemon):
    target = targets.start("reaching.py", "renamed")
    daemon.wait_for(target.pid)
    os.kill(target.pid, signal.SIGKILL)
    wait_until(lambda: target.pid not in daemon.processes())
    assert " Z " in Path(f"/proc/{target.pid}/stat").read_text()
    assert target.pid not in [each["pid"] for each in daemon.call("status")["uncovered"]]


def test_a_blas_pools_cpu_is_counted_under_its_threads(targets, tmp_path):
    require(len(os.sched_getaffinity(0)) > 1, "a second CPU")
    pid = targets.start("reaching.py", "blas", env=os.environ | {"OPENBLAS_NUM_THREADS": "2"}).pid
    with running_daemon(tmp_path) as own:
        span, used = sample_until(own, pid, 3_000_000)
        rows = own.query("top", {"by": "thread"}, pids=[pid], **span)["rows"]
    cpu = cpu_by_function(store_of(own), **span)
    assert cpu["total"] == pytest.approx(used, rel=0.15)
    assert 0.15 * used < cpu["[numpy.ndarray.dot]"] < 0.85 * used
    assert len([row for row in rows if row["self"]["cpu"] > 0.15 * used]) == 2, json.dumps(rows)


def test_2000_threads_and_a_stopped_target_leave_others_sampled_and_nothing_behind(targets, tmp_path):
    busy, stopped = (targets.start("reaching.py", "spinner").pid for _ in range(2))
    with running_daemon(tmp_path, '[sampling]\ncpu_budget = "100%"') as own:
        sees(own, stopped, "spin", "python", "spin")
        os.kill(stopped, signal.SIGSTOP)
        sees(own, stopped, "spin", "stopped", "spin")
        sees(own, busy, "spin", "python", "spin")
        before = descriptors(own)
        crowd = targets.start("reaching.py", "crowd")
        own.wait_for(crowd.pid)
        wait_until(lambda: len(dumped(own, crowd.pid)) == 2001, 60)
        sees(own, crowd.pid, "member 1999", "lock", "Event.wait")
        sees(own, busy, "spin", "python", "spin")
        tell(crowd)
        wait_until(lambda: len(dumped(own, crowd.pid)) == 1, 60)
        crowd.kill()
        wait_until(lambda: descriptors(own) <= before + 8)
