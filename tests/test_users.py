"""Two real user ids and the admin group, through every method."""

import contextlib
import grp
import os
import shutil

import pytest
from daemons import ask, needs_root, running_daemon
from support import TARGETS, Targets, wait_until

from stackreel.client import StackreelError
from stackreel.daemon.methods import METHODS
from stackreel.daemon.query.table import QUERIES

pytestmark = needs_root

USER_A, USER_B, USER_C = 61001, 61002, 61003
ADMIN_GROUP = grp.getgrgid(1)
NO_PID = 4194305


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("users")
    with Targets() as targets:

        def start(name, uid):
            process = targets.start(shutil.copy(TARGETS / "family.py", folder / f"{name}.py"))
            ask(process, f"become {uid}")
            return process

        processes = {
            "of_a": start("of_a", USER_A),
            "of_b": start("of_b", USER_B),
            "hidden": start("hidden", USER_A),
        }
        ask(processes["hidden"], "hide")
        options = {"daemon": f'admin_group = "{ADMIN_GROUP.gr_name}"', "storage": 'chunk_duration = "2s"'}
        with running_daemon(folder, "[traces]\nmax_count = 2\nmax_rate = 200", **options) as started:
            started.targets, started.start_target = processes, start
            started.pids = {name: process.pid for name, process in processes.items()}
            for pid in started.pids.values():
                started.wait_for(pid)
            wait_until(lambda: list(started.directory.glob(f"{USER_B}/*.summary")), 60)
            yield started


def client_of(daemon, uid, groups=()):
    """The kernel notes a client's effective ids when it connects."""
    before = os.getgroups(), os.getegid()
    os.setgroups(groups)
    os.setegid(uid)
    os.seteuid(uid)
    try:
        return daemon.client()
    finally:
        os.seteuid(0)
        os.setegid(before[1])
        os.setgroups(before[0])


def outcome(client, method, **arguments):
    try:
        return repr(client.call(method, arguments))
    except StackreelError as error:
        return f"refused: {error}"


def test_each_sees_only_their_own_processes(daemon):
    def services(uid, groups=()):
        with client_of(daemon, uid, groups) as client:
            listed = [process["service"] for process in client.ps()]
            assert client.status()["processes"] == len(listed)
            if listed:
                assert client.query("top")["coverage"]["services"] == listed
            return listed

    assert (services(USER_A), services(USER_B), services(USER_C)) == (["of_a"], ["of_b"], [])
    assert services(0) == services(USER_C, [ADMIN_GROUP.gr_gid]) == ["hidden", "of_a", "of_b"]


def test_no_answer_or_error_mentions_another_users_process(daemon):
    with client_of(daemon, USER_B) as as_b, daemon.client() as root, client_of(daemon, USER_A) as as_a:
        as_b.start_trace(30, name="of_b-trace")
        root.start_trace(0.1, name="hidden-trace", rate=50)
        calls = [(method, {}) for method in METHODS]
        calls += [("query", {"name": name, "selection": {"mode": "wall"}}) for name in QUERIES]
        calls += [
            ("query", {"name": "top", "selection": wrong}) for wrong in ({"service": "x"}, {"until": 9})
        ]
        calls += [("trace_start", {"duration": 0.01}), ("trace_list", {})]
        said = "".join(outcome(as_a, method, **arguments) for method, arguments in calls)
        assert "of_a" in said and "only root and the admin group may stop" in said
        assert "of_b" not in said and "hidden" not in said
        assert [trace["pids"] for trace in as_a.traces()] == [[daemon.pids["of_a"]]]
        assert as_b.stop_trace("of_b-trace")["pids"] == [daemon.pids["of_b"]]


def test_another_users_things_look_like_things_that_do_not_exist(daemon):
    with client_of(daemon, USER_B) as as_b, client_of(daemon, USER_A) as as_a:
        as_b.start_trace(30, name="of_b-own")

        def replies(service, pid, trace):
            for selection in ({"service": service}, {"pids": [pid]}, {"trace": trace}):
                yield outcome(as_a, "query", name="top", selection=selection | {"since": 1})
                yield outcome(as_a, "trace_start", duration=1, selection=selection)
            yield outcome(as_a, "trace_stop", name=trace)

        def anonymous(*names):
            text = "\n".join(replies(*names))
            assert text.count("refused: ") == 7
            for name in reversed(names):
                text = text.replace(str(name), "?")
            return text

        absent = anonymous("nobodys", NO_PID, "nobodys")
        assert anonymous("of_b", daemon.pids["of_b"], "of_b-own") == absent
        assert anonymous("hidden", daemon.pids["hidden"], "nobodys") == absent
        assert as_b.stop_trace("of_b-own")["end"] < as_b.traces()[-1]["start"] + 30e6


def test_limits_on_traces_hold_for_users_only(daemon):
    with client_of(daemon, USER_A) as as_a, daemon.client() as root:
        assert "traces.max_rate" in outcome(as_a, "trace_start", duration=1, rate=201)
        assert "traces.max_duration" in outcome(as_a, "trace_start", duration=601)
        assert [as_a.start_trace(60, name=name)["rate"] for name in "ab"] == [200, 200]
        assert "traces.max_count" in outcome(as_a, "trace_start", duration=1)
        planned = {process["service"]: process["planned_rate"] for process in root.ps()}
        assert planned == {"of_a": 200, "of_b": 50, "hidden": 50}
        as_a.stop_trace("a")
        root.stop_trace("b")
        assert root.stop_trace(root.start_trace(601, rate=201)["name"])["rate"] == 201
        with pytest.raises(StackreelError, match="too many traces in a row"):
            for _ in range(1000):
                as_a.stop_trace(as_a.start_trace(1)["name"])


def test_a_process_that_stops_being_dumpable_leaves_its_users_sight(daemon):
    process = daemon.start_target("shy", USER_C)
    with client_of(daemon, USER_C) as as_c, contextlib.closing(process.stdin):
        wait_until(as_c.ps)
        ask(process, "hide")
        assert as_c.ps() == []
        wait_until(lambda: daemon.processes()[process.pid]["owner"] == 0)
        assert "refused" in outcome(as_c, "trace_start", duration=1)
