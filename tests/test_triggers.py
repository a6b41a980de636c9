"""[[triggers]]: when they fire, what they save, and who may have it."""

import os
import stat
from collections import Counter

import pytest
from daemons import ask, needs_root, running_daemon, stackreel
from judges import is_text
from reels import ask as query
from support import wait_until
from test_users import USER_A, USER_B, client_of

from stackreel.config.errors import StackreelError
from stackreel.config.loading import load_settings
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.incidents import NoRoom, list_incidents, save_incident
from stackreel.daemon.triggers import CpuWatch


def firing(cores_by_second, seconds, drains=1):
    """The seconds at which a level of half a core has been kept for that long."""
    watch = CpuWatch(0.5, seconds, 0)
    steps = [cores for cores in cores_by_second for _ in range(drains)]
    found = (watch.add(Counter(shop=cores * SECOND / drains), n / drains) for n, cores in enumerate(steps, 1))
    return [n / drains for n, above in enumerate(found, 1) if above]


def test_cpu_must_stay_above_the_level():
    assert firing([0, 1, 1, 1, 1], 3) == [4, 5]
    assert firing([0, 1, 1, 1, 1], 3, drains=4) == [4, 5]
    assert firing([1, 1, 0, 1, 1, 0.5], 3) == []
    assert firing([16] * 3 + [0] * 57, 30) == []
    assert firing([1, 1, 0] * 10, 30) == [30]


def test_the_cap_costs_the_largest_owner_its_oldest(tmp_path):
    def save(owner, name, size):
        os.utime(save_incident(str(tmp_path), owner, name, bytes(size), 100), (0, ord(name)))
        return "".join(incident.name for incident in list_incidents(str(tmp_path)))

    assert [save(1, "a", 20), save(2, "b", 30), save(2, "c", 30)] == ["a", "ab", "abc"]
    assert save(2, "d", 30) == "acd"
    assert save(2, "d", 50) == "acd"
    assert save(1, "e", 20) == "ade"
    for owner, size in [(2, 70), (3, 101)]:
        with pytest.raises(NoRoom):
            save(owner, "f", size)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.reel")) == 90


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('service = "shop"', "expected exactly one of cpu"),
        ('cpu = "80%"\ndeadlock = true', "expected exactly one of cpu"),
        ("cpu = 0.8", r"triggers\[0\].cpu: expected a percentage"),
        ('cpu = "80%"\nfor = 30', r"triggers\[0\].for: expected a duration"),
        ('deadlock = true\nname = "../up"', "expected a name"),
    ],
)
def test_wrong_settings_are_named(tmp_path, text, complaint):
    (tmp_path / "s.toml").write_text(f"[[triggers]]\n{text}")
    with pytest.raises(StackreelError, match=complaint):
        load_settings(str(tmp_path / "s.toml"))


def order(target, command):
    print(command, file=target.stdin, flush=True)
    assert target.stdout.readline() == "done\n"


def completed(daemon, title):
    def found():
        return [
            each
            for each in daemon.call("incident_list")
            if each["complete"] and each["name"].startswith(title)
        ]

    return wait_until(found, 60)[0]["name"]


TRIGGERS = """
[[triggers]]
cpu = "10%"
for = "2s"
duration = "1s"
rate = 200

[[triggers]]
stall = "1s"
duration = "1s"

[[triggers]]
deadlock = true
duration = "1s"

[[triggers]]
name = "other"
service = "feed*"
deadlock = true

[[triggers]]
name = "long"
stall = "1m"

[[targets]]
parent = PARENT
service = "../</script>\\u001b[2J;"
"""


def test_each_trouble_starts_a_trace_and_saves_the_time_before(tmp_path, targets):
    with running_daemon(tmp_path, TRIGGERS.replace("PARENT", str(os.getpid()))) as daemon:
        target = targets.start("troubles.py")
        daemon.wait_for(target.pid)
        assert "no trigger has saved" in daemon.run("incidents").stdout
        for command in ("burn", "deadlock", "stall"):
            order(target, command)
        names = {title: completed(daemon, title) for title in ("cpu", "deadlock", "stall")}
        # The CPU is still high, and the cool-down keeps that from counting again.
        now = daemon.query("top")["coverage"]["last"]
        wait_until(lambda: daemon.query("top")["coverage"]["last"] > now + 2 * SECOND, 60)
        order(target, "rest")
        traces = {trace["name"]: trace for trace in daemon.call("trace_list")}
        assert set(traces) == set(names.values())
        assert traces[names["cpu"]]["rate"] == 200
        assert all(name in daemon.run("incidents").stdout for name in names.values())

        files = {title: tmp_path / f"{name}.reel" for title, name in names.items()}
        for name in names.values():
            daemon.run("incidents", name, cwd=tmp_path)
        assert "no incident called" in daemon.run("incidents", "../traces", cwd=tmp_path, status=1).stderr
    assert is_text(daemon.log.read_text())
    top = query("top", files["cpu"])
    assert top["rows"][0]["name"] == "burn"
    assert top["coverage"]["first"] + SECOND < traces[names["cpu"]]["start"] < top["coverage"]["last"]
    assert "take_both" in stackreel("hang", "--file", files["deadlock"], status=3).stdout
    assert "troubles.py" in stackreel("stalls", "--file", files["stall"]).stdout


def test_a_trigger_fires_again_after_its_cooldown_and_keeps_to_the_cap(tmp_path, targets):
    trigger = '[[triggers]]\ncpu = "10%"\nfor = "1s"\nrate = 50\n'
    trigger += 'duration = "200ms"\nbefore = "1s"\ncooldown = "1s"\n'
    with running_daemon(tmp_path, trigger) as daemon:
        order(targets.start("troubles.py"), "burn")
        oldest = completed(daemon, "cpu")
        size = daemon.call("incident_list")[0]["size"]
        daemon.configure(f'{trigger}[incidents]\nmax_size = "{size * 2 - 100}B"')
        daemon.reload()
        wait_until(lambda: oldest not in [each["name"] for each in daemon.call("incident_list")], 60)
        first, second, *_ = daemon.call("trace_list")
        assert second["start"] - first["start"] >= 1.19 * SECOND
    assert sum(path.stat().st_size for path in daemon.directory.glob("incidents/*/*")) < size * 2


@needs_root
def test_only_those_who_may_see_the_owner_get_its_recording(tmp_path, targets):
    started = {uid: targets.start("family.py") for uid in (USER_A, USER_B)}
    for uid, target in started.items():
        ask(target, f"become {uid}")
    with running_daemon(tmp_path) as daemon:
        for target in started.values():
            daemon.wait_for(target.pid)
        daemon.configure('[[triggers]]\ncpu = "0%"\nfor = "1s"\nduration = "200ms"')
        daemon.reload()
        wait_until(lambda: ask(started[USER_A], "pid") and daemon.call("incident_list"), 60)
        (name,) = wait_until(
            lambda: [
                e["name"] for e in daemon.call("incident_list") if e["owner"] == USER_A and e["complete"]
            ],
            60,
        )
        with client_of(daemon, USER_B) as as_b:
            assert name not in repr([as_b.call("incident_list"), as_b.call("trace_list")])
            with pytest.raises(StackreelError, match="no incident called"):
                as_b.call("incident_get", {"name": name})
        with client_of(daemon, USER_A) as as_a:
            assert [trace["pids"] for trace in as_a.call("trace_list")] == [[started[USER_A].pid]]
            (tmp_path / "own.reel").write_bytes(as_a.call("incident_get", {"name": name}))
    assert [
        row["pid"]
        for row in query("top", tmp_path / "own.reel", {"by": "process", "idle": True}, mode="wall")["rows"]
    ] == [started[USER_A].pid]
    saved = daemon.directory / "incidents"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (saved, *saved.rglob("*"))} == {0o600, 0o700}
