"""What people type and what they see: times, tables, terminals and pipes, and the worker's process."""

import asyncio
import contextlib
import fcntl
import json
import os
import pty
import shlex
import struct
import subprocess
import sys
import termios
import time
from datetime import UTC, datetime
from pathlib import Path

import msgpack
import pytest
from daemons import refusal, running_daemon, stackreel
from reels import ASLEEP, COLLECTING, POLLING, RUNNING, START, WANTS_GIL, Reel, frames, random_steps
from support import STACKREEL, WORKLOADS, eventually, wait_until

from stackreel.cli.select import Select
from stackreel.cli.terminal import call_chain, width_of
from stackreel.cli.times import parse_moment
from stackreel.config.errors import StackreelError
from stackreel.daemon import worker
from stackreel.daemon.query.selection import SECOND
from stackreel.sampler.records import Frame

NOW = int(datetime(2025, 3, 10, 8, 30, tzinfo=UTC).timestamp()) * SECOND
COMMANDS = ["why", "top", "dump", "stalls", "slow", "gc", "gil"]
TAKES_TWICE = """
import threading
CUSTOMER_LEDGER_LOCK = threading.Lock()
def post():
    with CUSTOMER_LEDGER_LOCK:
        with CUSTOMER_LEDGER_LOCK:
            pass
post()
"""


@pytest.fixture
def in_zone(monkeypatch):
    monkeypatch.setenv("TZ", "XXX-2")  # two hours east
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("now", "10T08:30"),
        ("5m", "10T08:25"),
        ("1h 30min ago", "10T07:00"),
        ("-90s", "10T08:28:30"),
        ("03:07", "10T01:07"),
        ("3:07:15.5", "10T01:07:15.5"),
        ("23:00", "09T21:00"),
        ("3pm", "09T13:00"),
        ("03:07 UTC", "10T03:07"),
        ("yesterday 03:07", "09T01:07"),
        ("today", "09T22:00"),
        ("2025-03-08", "07T22:00"),
        ("2025-03-08 03:07:15,250", "08T01:07:15.25"),
        ("2025-03-08T03:07Z", "08T03:07"),
        ("2025-03-08 03:07:00 -0100", "08T04:07"),
        ("@1741595400", "10T08:30"),
        ("1741595400000", "10T08:30"),
    ],
)
def test_times_as_people_type_them(in_zone, text, utc):
    assert parse_moment(text, NOW).time == round(
        datetime.fromisoformat(f"2025-03-{utc}Z").timestamp() * SECOND
    )


@pytest.mark.parametrize("text", ["", "5", "25:00", "13pm", "soon", "2025-13-01", "1900-01-01", "99999999d"])
def test_other_text_is_no_time(text):
    with pytest.raises(ValueError, match="expected a time such as 5m, 03:07"):
        parse_moment(text, NOW)


def test_a_minute_covers_all_of_it():
    selection = Select(at="2025-03-08T03:07Z").selection().with_defaults(whole=False)
    assert (selection.at - selection.since, selection.until - selection.at) == (30 * SECOND, 90 * SECOND)


@pytest.fixture(scope="module")
def reel(tmp_path_factory):
    """Two seconds, with something for every command to find, and names that try to take over a terminal."""
    loop = frames("<module> asyncio/base_events.py@_run_once")
    hostile = [Frame("漢字" * 30 + "\x1b[2J\n", "/srv/\x1b]0;title\x07" + "long" * 30 + ".py", 7, 1)]
    idle = (40, [*loop, *frames("selectors.py@select")], POLLING._replace(turned=True))
    callback = [
        (40, loop + hostile, RUNNING._replace(turned=True)),
        (20, loop + hostile + frames("[gc]"), COLLECTING),
    ]
    threads = {
        "\x1b[31mred": [
            idle,
            *callback,
            idle,
            (20, loop + frames("view"), ASLEEP._replace(turned=True)),
            idle,
        ],
        "\x1b[5mwaiter": [(50, "tick", ASLEEP), (30, "tick", WANTS_GIL), (120, "tick", ASLEEP)],
    }
    return Reel().process(threads, service="sh\x1bop").save(tmp_path_factory.mktemp("commands"))


@contextlib.contextmanager
def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = {key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES")}
    with subprocess.Popen([STACKREEL, *map(str, arguments)], stdout=theirs, env=environment) as process:
        os.close(theirs)

        def read():
            with contextlib.suppress(OSError):  # the terminal closes with the command
                while data := os.read(ours, 65536):
                    yield data

        try:
            yield read()
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_terminal_gets_text_that_fits(reel, command):
    with on_terminal(command, "--file", reel) as output:
        lines = b"".join(output).decode().split("\r\n")
    assert len(lines) > 3
    assert all(line.isprintable() for line in lines)
    assert lines[0].startswith("sh\\x1bop: 1 process")
    if command != "dump":  # a stack is for copying, and so is the next command
        assert max(width_of(line) for line in lines if not line.startswith("next: ")) <= 80


def test_a_pipe_gets_whole_names_and_json_has_the_same_answer(reel):
    assert "漢字" * 30 + "\\x1b[2J\\n" in stackreel("top", "--file", reel).stdout
    answer = json.loads(stackreel("top", "--file", reel, "--json").stdout)
    assert (answer["total"]["cpu"], answer["coverage"]["share"]) == (600_000, 1)


def test_why_ranks_and_its_next_command_works(reel):
    lines = stackreel("why", "--file", reel).stdout.splitlines()
    assert [line.split()[3] for line in lines[3:6]] == ["stall", "stall", "gil"]
    _, _, command, *arguments = shlex.split(lines[-1])
    assert (command, "--at" in arguments) == ("stalls", True)
    assert "600 ±10 ms" in stackreel(command, *arguments).stdout


def test_times_count_back_from_the_end_of_a_file(reel):
    coverage = json.loads(stackreel("top", "--file", reel, "--since", "500ms", "--json").stdout)["coverage"]
    assert coverage["first"] == START + 1_500_000


def test_refusals(reel, tmp_path):
    assert "does not exist" in refusal("top", "--file", tmp_path / "absent.reel")
    assert "holds no chunks" in refusal("top", "--file", tmp_path)
    assert "not a regular file" in refusal("top", "--file", os.devnull)
    assert "expected a time" in stackreel("top", "--since", "soon", status=2).stderr
    before = reel.read_bytes()
    stackreel("export", "--format", "folded", "--file", reel, "-o", reel, status=2)
    refusal("export", "nobody", "--format", "reel", "--file", reel, "-o", tmp_path / "out.reel")
    assert reel.read_bytes() == before
    assert not (tmp_path / "out.reel").exists()


def test_an_empty_range_says_when_there_is_a_recording(tmp_path, targets):
    with running_daemon(tmp_path) as daemon:
        daemon.wait_for(targets.start(WORKLOADS / "load.py", "idle").pid)
        said = refusal("top", "--since", "3h", "--until", "2h", "--socket", daemon.socket)
    assert "nothing was recorded from" in said
    assert "set --since and --until to a time since" in said


def test_a_nested_function_does_not_repeat_its_caller():
    assert call_chain({"via": "export", "function": "export.<locals>.<genexpr>"}) == "export > <genexpr>"
    assert call_chain({"via": "view", "function": "cached.<locals>.call"}) == "view > cached.<locals>.call"


def test_a_deadlock_fits_a_terminal_with_no_name_cut(tmp_path, targets):
    with running_daemon(tmp_path) as daemon:
        daemon.wait_for(targets.spawn(sys.executable, "-c", TAKES_TWICE).pid)
        wait_until(lambda: daemon.query("hang")["deadlocks"])
        with on_terminal("hang", "--socket", daemon.socket) as output:
            lines = b"".join(output).decode().split("\r\n")
    assert "  MainThread holds CUSTOMER_LEDGER_LOCK, wants CUSTOMER_LEDGER_LOCK" in lines
    assert max(map(width_of, lines)) <= 80


def test_live_refreshes_in_place(tmp_path, targets):
    with running_daemon(tmp_path) as daemon:
        daemon.wait_for(targets.start(WORKLOADS / "load.py", "busy").pid)
        with on_terminal("top", "--live", "--socket", daemon.socket) as output:
            seen = b""
            for data in output:
                if (seen := seen + data).count(b"\x1b[H") == 3:
                    break
    first, second = seen.split(b"\x1b[H")[1:3]
    assert b"covered" in first
    assert first != second
    assert second.count(b"\n") < 24


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A folder that takes a long time to read."""
    folder = tmp_path_factory.mktemp("endless")
    chunk = (
        Reel()
        .process({f"t{n}": random_steps(n, 30) for n in range(20)})
        .save(folder, f"{START}-{START + 30 * SECOND}.reel")
    )
    for number in range(1, 5000):
        os.link(chunk, folder / f"{START + number}-{START + 30 * SECOND}.reel")
    return str(folder)


async def test_the_worker_has_no_privileges_shows_progress_and_ends_when_cancelled(endless):
    progress = []
    asking = asyncio.create_task(
        worker.run_query("slow", [endless], {"since": 0}, {}, lambda *counts: progress.append(counts))
    )

    async def progressed():
        return len(progress) > 1

    await eventually(progressed)
    assert progress[0][0] <= progress[1][0] < progress[1][1]
    children = [
        pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()
    ]
    (pid,) = [pid for pid in children if b"query.serve" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    status = dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert [int(status[name], 16) for name in ("CapPrm", "CapEff", "CapAmb", "NoNewPrivs")] == [0, 0, 0, 1]
    asking.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await asking
    assert not os.path.exists(f"/proc/{pid}")


async def test_the_worker_answers_and_refuses(reel):
    assert msgpack.unpackb(await worker.run_query("top", [str(reel)], {}, {}))["total"]["cpu"] == 600_000
    with pytest.raises(StackreelError, match="nothing of yours has been recorded yet"):
        await worker.run_query("top", [str(reel.with_name("1000"))], {}, {})
    with pytest.raises(StackreelError, match="the selection's since must be microseconds"):
        await worker.run_query("top", [str(reel)], {"since": "5m"}, {})
    with pytest.raises(StackreelError, match="there is no query 'summarize'"):
        await worker.run_query("summarize", [str(reel)], {}, {})
