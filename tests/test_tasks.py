import sys
import time

import pytest
from daemons import running_daemon, stackreel
from support import CURRENT, TARGETS, marked_lines, on_versions, wait_until

LINES = marked_lines(TARGETS / "task_scenes.py")
# The marked line: how many tasks wait there, for what, and the functions of the program's own in the chain.
GROUPS = {
    "event": (300, "Event", ["deliver", "wait_for_ack"]),
    "slots": (3, "Semaphore", ["query_orders"]),
    "sleep": (1, "sleep", ["nap"]),
    "generator": (1, "Queue", ["stream", "rows"]),
    "manager": (1, "Event", ["transact", "connection"]),
    "task": (1, "Task", ["supervise"]),
    "python": (1, "Future", ["on_python_task"]),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("tasks"), '[sampling]\ncpu_budget = "50%"') as running:
        yield running


def listed(daemon, process):
    return {
        group["line"]: group for group in daemon.query("tasks", pids=[process.pid])["groups"] if group["own"]
    }


def check_groups(daemon, process):
    daemon.wait_for(process.pid)
    groups = wait_until(lambda: listed(daemon, process))
    for mark, expected in GROUPS.items():
        group = groups[LINES[f"await {mark}"]]
        own = [name for name, file, _ in group["stack"] if file.endswith("task_scenes.py")]
        assert (group["count"], group["awaits"], own) == expected
    assert groups[LINES["await sleep"]]["oldest"] == "napper"
    assert groups[LINES["await slots"]]["oldest"] == "Task-302"

    def running_tasks():
        rows = daemon.query("top", {"by": "task"}, pids=[process.pid])["rows"]
        return {row["name"] for row in rows} >= {"cruncher", "crunch()"}

    wait_until(running_tasks, 60)


@on_versions([*CURRENT, "3.14t"])
def test_await_chains_and_running_tasks(daemon, targets, python):
    check_groups(daemon, targets.start("task_scenes.py", 300, "asyncio", python=python))


def test_age_and_growth_on_uvloop(daemon, targets, tmp_path):
    started = time.monotonic()
    process = targets.start("task_scenes.py", 300, "uvloop", python=sys.executable)
    check_groups(daemon, process)

    def aged():
        time.sleep(0.3)
        groups = listed(daemon, process)
        return groups[LINES["await event"]]["age"] > 3e6 and groups

    groups = wait_until(aged, 60)
    assert groups[LINES["await event"]]["age"] < (time.monotonic() - started) * 1e6
    assert groups[LINES["await event"]]["growth"] == 0
    assert 10 < groups[LINES["await leak"]]["growth"] < 30

    file = tmp_path / "tasks.reel"
    daemon.run("export", "--pid", process.pid, "--format", "reel", "-o", file)
    lines = [
        " ".join(line.split()) for line in stackreel("tasks", "--chains", "--file", file).stdout.splitlines()
    ]
    assert any(
        line.startswith(f"300 wait_for_ack task_scenes.py:{LINES['await event']} Event oldest over")
        for line in lines
    )
    assert "the oldest is napper" in lines


def test_a_program_without_asyncio(daemon, targets):
    process = targets.start("objects.py", 1)
    daemon.wait_for(process.pid)
    assert "no asyncio tasks" in daemon.run("tasks", "--pid", process.pid).stdout
