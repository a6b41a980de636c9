"""Each version of CPython does what the table in docs/versions.md says."""

import os
import sys

import pytest
import test_locks
from agents import WITH_AGENT
from daemons import record, running_daemon
from sampling import runs_of
from support import FREE_THREADED, ROOT, VERSIONS, on_versions, require, wait_until
from test_stacks import dumped

from stackreel.sampler.records import Activity


def promised(feature):
    """The versions whose column says "yes" in the row that begins with `feature`."""
    rows = [line.split("|")[1:-1] for line in (ROOT / "docs" / "versions.md").read_text().splitlines()]
    header, *rows = [[cell.strip() for cell in row] for row in rows if row]
    (row,) = (row for row in rows if row[0].startswith(feature))
    columns = zip(header[1:], row[1:], strict=True)
    return [version for versions, cell in columns if cell == "yes" for version in versions.split(", ")]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("versions"), '[sampling]\ncpu_budget = "50%"') as started:
        yield started


def sees(daemon, pid, thread, activity, *functions):
    """Waits until the thread is in that state, with these functions in its stack, and returns it."""
    daemon.wait_for(pid)
    found = {}

    def matches():
        found.update(dumped(daemon, pid).get(thread, {}))
        names = [frame[0].rpartition(">.")[2] for frame in found.get("stack", ())]
        return found.get("activity") == activity and [n for n in names if n in functions] == [*functions]

    try:
        wait_until(matches, 30)
    except AssertionError:
        pytest.fail(f"not {activity} in {functions}: {dumped(daemon, pid)}")
    return found


@on_versions(VERSIONS)
def test_states_names_and_c_functions_are_as_the_table_says(python, request, targets, daemon):
    version = request.node.callspec.params["python"]
    assert version in promised("Stacks")
    pid = targets.start("reaching.py", "both", python=python).pid
    assert sees(daemon, pid, "spin", "python", "spin")["gil"] == (version in promised("GIL"))
    leaf = sees(daemon, pid, "native", "native", "<lambda>")["stack"]
    assert (leaf[-1][0] == "[_hashlib.pbkdf2_hmac]") == (version in promised("C function"))
    assert (leaf[0][0] == "Thread._bootstrap") == (version in promised("Class names"))


def test_the_table_promises_locks_and_exact_traces_where_they_are_tested():
    assert {*promised("[Lock holders"), "3.14t"} == set(test_locks.VERSIONS)
    assert set(promised("[Exact traces")) == set(WITH_AGENT)


@on_versions(["3.11", "3.12", "3.13", "3.15", *FREE_THREADED[1:]])
def test_each_kind_of_call_names_its_c_function_and_no_other(python, targets, tmp_path):
    pid = targets.start("reaching.py", "extensions", python=python).pid
    named = {}
    for run, frames in runs_of(record(tmp_path, pid=pid, duration="0.6s", rate=500)):
        if frames and not frames[-1].file and frames[-1].name not in ("[gc]", "[cut]"):
            assert run.state.activity in (Activity.PYTHON, Activity.NATIVE)
            named.setdefault(frames[-2].name.rpartition(".")[2], set()).add(frames[-1].name)
    assert named["function"] - {"[builtins.len]"} == {"[zlib.compress]"}
    brief = ("[_io.", "[io.")  # opening and closing the file
    assert {name for name in named["method"] if not name.startswith(brief)} == {"[zlib.Compress.compress]"}
    assert (named["keywords"], named["generator"]) == ({"[builtins.sorted]"}, {"[builtins.sum]"})
    assert "operator" not in named


@on_versions(promised("Subinterpreters"))
def test_a_thread_is_followed_into_a_subinterpreter(python, targets, daemon):
    pid = targets.start("reaching.py", "subinterpreter", python=python).pid
    sees(daemon, pid, "MainThread", "python", "subinterpreter", "enter", "inside")
    sees(daemon, pid, "guest", "sleep", "enter", "inside")


@on_versions(["3.15"])
def test_with_the_jit_on(python, targets, daemon):
    options = {"env": os.environ | {"PYTHON_JIT": "1"}}
    asked = targets.spawn(python, "-c", "import sys; print(sys._jit.is_enabled())", **options)
    require(asked.stdout.read() == "True\n", "a build with the JIT")
    pid = targets.start("spending.py", "shares", python=python, **options).pid
    for function in ("sixty", "thirty"):
        sees(daemon, pid, "MainThread", "python", "shares", function, "burn")


@on_versions(["3.8", "3.11", "3.14"])
def test_the_child_of_a_fork_in_a_thread(python, targets, daemon):
    child = int(targets.start("reaching.py", "forked", python=python, stderr=sys.stderr).ready)
    assert sees(daemon, child, "spin", "python", "spin")["tid"] != child
    wait_until(lambda: any(t["tid"] == child and t["stack"] for t in dumped(daemon, child).values()))
