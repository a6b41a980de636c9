"""Real faults against a real daemon. benchmarks/kills.py and benchmarks/daemon_cost.py run longer ones."""

import itertools
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from daemons import ask, needs_root, running_daemon, sampled_spans
from support import Targets, wait_until

from stackreel.daemon.recorder import STUCK_TICKS

NO_BUDGET = '[sampling]\ncpu_budget = "0%"'
RESTLESS = "import time\nwhile True: time.sleep(0.001)"
NEW_CHAINS = """
import itertools, time
for n in itertools.count():
    links = "".join(f"def link_{n}_{depth}(): link_{n}_{depth + 1}()\\n" for depth in range(200))
    exec(f"{links}def link_{n}_200(): time.sleep(0.05)\\nlink_{n}_0()", {"time": time})
"""


@pytest.fixture
def target(targets):
    return targets.start("family.py")


def wait_for_records(directory, pid):
    """Until samples from after this call are on disk."""
    now = time.monotonic()
    wait_until(lambda: any(end > now for _, end in sampled_spans(directory, pid)), 40)


def assert_nothing_twice(spans):
    assert spans and all(later[0] >= earlier[1] - 1e-3 for earlier, later in itertools.pairwise(spans))


def gaps(daemon):
    return {
        gap["reason"]: (gap["end"] - gap["start"]) / 1e6 for gap in daemon.query("top")["coverage"]["gaps"]
    }


def test_kills_lose_nothing_that_was_written_and_count_nothing_twice(tmp_path, target):
    moments = random.Random(1)
    with running_daemon(tmp_path, NO_BUDGET, storage='chunk_duration = "1s"', start=False) as daemon:
        seen = set()
        for _ in range(3):
            daemon.start().wait_for(target.pid)
            sampler = daemon.call("status")["sampler_pid"]
            wait_for_records(daemon.directory, target.pid)
            seen.update(sampled_spans(daemon.directory, target.pid))
            time.sleep(moments.random() / 20)  # the chunk before is being compressed and summarized
            daemon.stop(signal.SIGKILL)
            wait_until(lambda pid=sampler: has_ended(pid))
        target.kill()
        daemon.start()
        wait_until(lambda: len(list(daemon.directory.glob("*/*.open"))) == 0)
        spans = sampled_spans(daemon.directory, target.pid)
        assert seen <= set(spans)
        assert_nothing_twice(spans)
        lines = daemon.query("folded", mode="wall", pids=[target.pid])["text"].splitlines()
        answered = sum(int(line.rpartition(" ")[2]) for line in lines) / 1e6
        assert 0 < answered <= sum(end - start for start, end in spans) + 0.01


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_a_trace_that_a_kill_cut_short_says_so(tmp_path, target):
    with running_daemon(tmp_path) as daemon:
        daemon.wait_for(target.pid)
        with daemon.client() as client:
            client.start_trace(600, pids=[target.pid], name="cut")
        began = time.monotonic()
        wait_until(lambda: any(start > began for start, _ in sampled_spans(daemon.directory, target.pid)))
        daemon.stop(signal.SIGKILL)
        with daemon.start().client() as client:
            (trace,) = client.traces()
        assert trace["end"] <= time.time() * 1e6
        assert "cut short" in trace["problems"][0]
        assert daemon.query("folded", trace="cut", mode="wall")["text"]


def test_endless_new_code_ends_chunks_early_and_loses_no_name(tmp_path, targets):
    pid = targets.spawn(sys.executable, "-c", NEW_CHAINS).pid
    with running_daemon(tmp_path, NO_BUDGET) as daemon:
        wait_until(lambda: len(list(daemon.directory.glob("*/*.reel"))) >= 2, 60)
        lines = daemon.query("folded", mode="wall", pids=[pid])["text"].splitlines()
    chains = [links for line in lines if (links := re.findall(r"link_(\d+)_(\d+)", line))]
    assert len(chains) > 30
    assert all(links == [(links[0][0], str(depth)) for depth in range(len(links))] for links in chains)


def test_a_killed_sampler_is_replaced(tmp_path, target):
    with running_daemon(tmp_path) as daemon:
        daemon.wait_for(target.pid)
        os.kill(daemon.call("status")["sampler_pid"], signal.SIGKILL)
        wait_until(lambda: daemon.call("status")["sampler_restarts"] == 1)
        wait_for_records(daemon.directory, target.pid)
        assert "the sampler ended" in gaps(daemon)
        assert "[damaged]" not in daemon.query("folded", mode="wall")["text"]
        assert "the sampler ended" in daemon.run("status").stdout


def test_a_stuck_sampler_is_replaced_and_its_target_set_aside(tmp_path, targets):
    pids = {targets.spawn(sys.executable, "-c", RESTLESS).pid for _ in range(2)}
    with running_daemon(tmp_path, NO_BUDGET + "\nrate = 2000") as daemon:
        for pid in pids:
            daemon.wait_for(pid)
        sampler = daemon.call("status")["sampler_pid"]
        (current,) = [fd for fd in Path(f"/proc/{daemon.process.pid}/fd").iterdir() if is_marker(fd)]

        def stopped_in_a_target():
            os.kill(sampler, signal.SIGCONT)
            time.sleep(0.003)
            os.kill(sampler, signal.SIGSTOP)
            wait_until(lambda: ") T " in Path(f"/proc/{sampler}/stat").read_text())
            return any(current.read_bytes())

        wait_until(stopped_in_a_target, 60)
        wait_until(lambda: daemon.call("status")["sampler_restarts"] == 1, 60)
        (aside,) = [each for each in daemon.call("status")["uncovered"] if each["pid"] in pids]
        assert "set aside for 60 s" in aside["problem"]
        (other,) = pids - {aside["pid"]}
        wait_for_records(daemon.directory, other)
        assert aside["pid"] not in daemon.processes()
        assert gaps(daemon)["the sampler was stuck"] > STUCK_TICKS - 1


def test_a_sampler_that_is_starved_of_cpu_is_not_taken_for_stuck(tmp_path, targets):
    pid, core = targets.spawn(sys.executable, "-c", RESTLESS).pid, {min(os.sched_getaffinity(0))}
    with running_daemon(tmp_path, NO_BUDGET + "\nrate = 2000") as daemon:
        daemon.wait_for(pid)
        sampler = daemon.call("status")["sampler_pid"]
        os.sched_setscheduler(sampler, os.SCHED_IDLE, os.sched_param(0))
        os.sched_setaffinity(sampler, core)
        with Targets() as hogs:
            for _ in range(40):
                os.sched_setaffinity(hogs.spawn("sh", "-c", "while :; do :; done").pid, core)
            time.sleep(STUCK_TICKS + 4)  # what is tested is that nothing happens
        wait_for_records(daemon.directory, pid)
        assert daemon.call("status")["sampler_restarts"] == 0


def is_marker(descriptor):
    return "current-target" in os.path.realpath(descriptor)


def test_a_stopped_daemon_leaves_a_gap_and_invents_no_time(tmp_path, target):
    with running_daemon(tmp_path, NO_BUDGET) as daemon:
        daemon.wait_for(target.pid)
        both = [daemon.process.pid, daemon.call("status")["sampler_pid"]]
        for pid in both:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(0.2)
        since = time.time_ns() // 1000
        time.sleep(1.5)
        until = time.time_ns() // 1000
        for pid in both:
            os.kill(pid, signal.SIGCONT)
        wait_for_records(daemon.directory, target.pid)
        answer = daemon.query("folded", mode="wall", pids=[target.pid])
        coverage = answer["coverage"]
        sampled = sum(int(line.rpartition(" ")[2]) for line in answer["text"].splitlines())
        assert sampled <= coverage["last"] - coverage["first"] - (until - since) + 100_000
        assert coverage["share"] < 1 and daemon.call("status")["sampler_restarts"] == 0


@needs_root
def test_a_read_only_or_full_disk_is_reported_and_writing_resumes(tmp_path, target):
    (tmp_path / "store").mkdir()
    mount = f'mount -t tmpfs -o ro,size=1m none {tmp_path}/store && exec "$@"'
    with running_daemon(tmp_path, NO_BUDGET, prefix=["unshare", "-m", "sh", "-c", mount, "-"]) as daemon:
        store = Path(f"/proc/{daemon.process.pid}/root{daemon.directory}")
        wait_until(lambda: "Read-only file system" in daemon.run("status").stdout)
        subprocess.run(
            ["nsenter", "-m", "-t", str(daemon.process.pid), "mount", "-o", "remount,rw", daemon.directory],
            check=True,
        )
        wait_for_records(store, target.pid)

        with pytest.raises(OSError, match="No space"):
            (store / "filler").write_bytes(bytes(2 << 20))
        # Blocks fit in the chunk's last page for a while; queries make more of them.
        wait_until(lambda: daemon.call("trace_start", duration=0.01, exact=True) and problem(daemon), 60)
        assert "No space left" in problem(daemon)
        assert daemon.query("top")["coverage"]["processes"]
        (store / "filler").unlink()
        wait_for_records(store, target.pid)

        spans = sampled_spans(store, target.pid)
        assert_nothing_twice(spans)
        assert sum(end - start for start, end in spans) > 0.9 * (spans[-1][1] - spans[0][0])
        assert not problem(daemon) and not daemon.query("top")["coverage"]["damaged"]


def problem(daemon):
    return daemon.call("status")["store"]["problem"]


def test_a_write_that_is_cut_short_is_completed_later(tmp_path, target):
    with running_daemon(tmp_path, NO_BUDGET) as daemon:
        wait_for_records(daemon.directory, target.pid)
        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
        size = max(path.stat().st_size for path in daemon.directory.glob("*/*.open"))
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size + 20, limits[1]))
        wait_until(lambda: "File too large" in problem(daemon))
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
        wait_for_records(daemon.directory, target.pid)
        assert not daemon.query("top")["coverage"]["damaged"]
        assert_nothing_twice(sampled_spans(daemon.directory, target.pid))


def open_files(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def test_a_storm_of_short_processes_leaks_nothing(tmp_path, target, targets):
    storm = "import os, signal, time\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\nfor _ in range(400):\n"
    storm += "    os.fork() or os._exit(time.sleep(0.1) or 0)\n    time.sleep(0.004)"
    with running_daemon(tmp_path) as daemon:
        wait_for_records(daemon.directory, target.pid)
        both = [daemon.process.pid, daemon.call("status")["sampler_pid"]]
        before = sum(map(open_files, both))
        targets.spawn(sys.executable, "-c", storm).wait(60)
        wait_until(lambda: list(daemon.processes()) == [target.pid])
        wait_until(lambda: sum(map(open_files, both)) <= before)
        wait_for_records(daemon.directory, target.pid)
        assert daemon.call("status")["sampler_restarts"] == 0


def test_a_low_limit_on_open_files(tmp_path, target):
    with running_daemon(tmp_path, NO_BUDGET, prefix=["prlimit", "--nofile=64:64"]) as daemon:
        daemon.wait_for(target.pid)
        children = [ask(target, "fork") for _ in range(70)]

        def accounted():
            listed = {each["pid"]: each["problem"] for each in daemon.call("status")["uncovered"]}
            sampled = {pid for pid, process in daemon.processes().items() if process["rate"]}
            return set(children) <= sampled | listed.keys() and [listed[p] for p in children if p in listed]

        assert not [
            reason
            for reason in wait_until(accounted, 60)
            if "limit" not in reason and "open files" not in reason
        ]
        crowd = [socket.socket(socket.AF_UNIX) for _ in range(100)]
        for connection in crowd:
            connection.connect(daemon.socket)
        wait_for_records(daemon.directory, target.pid)
        for connection in crowd:
            connection.close()
        wait_until(daemon.answers)
        assert daemon.query("top", pids=[target.pid])["coverage"]["processes"] == 1
        assert daemon.call("status")["sampler_restarts"] == 0


def test_retention_by_age_in_a_running_daemon(tmp_path, target):
    with running_daemon(tmp_path, storage='max_age = "3s"\nchunk_duration = "1s"') as daemon:
        first = wait_until(lambda: sorted(daemon.directory.glob("*/*.reel")))[0]
        wait_until(lambda: not list(first.parent.glob(first.stem + "*")))
        assert daemon.query("top")["coverage"]["first"] > int(first.name.partition("-")[0])
