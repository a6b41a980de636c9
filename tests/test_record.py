import json
import os
import signal
import sys
from pathlib import Path

import pytest
from daemons import ask, needs_root, record, refusal, stackreel
from support import STACKREEL, TARGETS, wait_until

SPIN = "import time\ndef spin():\n    while time.process_time() < 0.4: pass\nspin()\n"


def folded(path):
    return stackreel("export", "--file", path, "--mode", "wall", "--format", "folded", "-o", "-").stdout


def test_a_command_keeps_its_input_output_descriptors_and_status(tmp_path):
    reader, writer = os.pipe()
    code = (
        SPIN
        + f"import os; os.write({writer}, b'extra'); print(input(), os.listdir('/proc/self/fd')); exit(7)"
    )
    command = ["record", "-o", tmp_path / "a.reel", "--", sys.executable, "-c", code]
    done = stackreel(*command, status=7, input="hello\n", pass_fds=[writer])
    assert done.stdout == f"hello {[str(number) for number in sorted({0, 1, 2, 3, writer})]}\n"
    assert os.read(reader, 10) == b"extra"
    os.close(reader), os.close(writer)
    assert done.stderr.startswith("recorded 1 process for ")
    assert "spin (<string>:3)" in folded(tmp_path / "a.reel")
    assert os.listdir(tmp_path) == ["a.reel"]


def test_a_brief_last_phase_is_named_although_the_process_ends_with_it(tmp_path):
    code = """
import os, time
def work(until):
    while time.process_time() < until: pass
def finish():
    until = time.process_time() + 0.3
    while time.process_time() < until: pass
work(2.5)
finish()
os._exit(0)
"""
    assert "finish (" in folded(record(tmp_path, command=[sys.executable, "-c", code]))


def test_children_and_orphans_of_a_shell_are_followed(tmp_path):
    for name in ("child", "orphan"):
        (tmp_path / f"{name}.py").write_text(SPIN)
    script = f"cd {tmp_path}; ({sys.executable} orphan.py &) | cat; {sys.executable} child.py"
    path = record(tmp_path, command=["sh", "-c", script])
    coverage = json.loads(stackreel("top", "--file", path, "--json").stdout)["coverage"]
    assert coverage["services"] == ["child", "orphan"]


def test_the_sampler_is_an_ancestor_of_the_command(tmp_path):
    """Yama lets an ordinary user's process read only its descendants."""
    script = "cat /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline"
    done = stackreel("record", "-o", tmp_path / "a.reel", "--", "sh", "-c", script, status=1)
    assert "stackreel.sampler" in done.stdout
    assert "no CPython process ran" in done.stderr and not os.listdir(tmp_path)


def test_a_running_process_and_its_children_are_left_running(tmp_path, targets):
    parent = targets.start("family.py")
    ask(parent, "fork")
    text = folded(record(tmp_path, pid=parent.pid, duration="1s"))
    assert "serve (" in text and "family.py" in text
    assert ask(parent, "ping") == parent.pid


def test_a_command_that_outlasts_the_duration_is_ended(tmp_path):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"
    done = stackreel(
        "record", "-o", tmp_path / "a.reel", "--duration", "1.5s", "--", sys.executable, "-c", code
    )
    assert not Path("/proc", done.stdout.strip()).exists()


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_a_signal_ends_the_command_and_keeps_the_recording(tmp_path, targets, number, send):
    code = SPIN + "print(flush=True); time.sleep(100)"
    process = targets.spawn(STACKREEL, "record", "-o", tmp_path / "a.reel", "--", sys.executable, "-c", code)
    process.stdout.readline()
    send(process.pid, number)
    assert process.wait(60) == 128 + number
    assert "spin (" in folded(tmp_path / "a.reel")


def test_recording_a_pid_ends_with_that_process(tmp_path, targets):
    target = targets.start("family.py")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = targets.spawn(
        STACKREEL, "record", "-o", tmp_path / "a.reel", "--pid", target.pid, env=environment
    )
    wait_until(lambda: list(tmp_path.glob("stackreel-*/*/*.open")))
    target.kill()
    assert process.wait(60) == 0
    assert os.listdir(tmp_path) == ["a.reel"]


def test_a_failure_is_one_line_and_spares_the_old_file(tmp_path, targets):
    path = tmp_path / "a.reel"
    path.write_text("earlier")
    assert "no process has pid 4194305; " in refusal("record", "-o", path, "--pid", 4194305)
    assert "is not running CPython; " in refusal(
        "record", "-o", path, "--pid", targets.spawn("sleep", 100).pid
    )
    assert "put python first" in refusal("record", "-o", path, "--", TARGETS / "family.py")
    assert "cannot write" in refusal("record", "-o", tmp_path / "no" / "a.reel", "--", "true")
    assert "either --pid" in stackreel("record", "-o", path, status=2).stderr
    assert os.listdir(tmp_path) == ["a.reel"] and path.read_text() == "earlier"


@needs_root
def test_no_permission(tmp_path, targets):
    target = targets.start("family.py")
    ask(target, "become 61001")
    prefix = ["setpriv", "--bounding-set=-sys_ptrace"]
    assert "no permission to read pid" in refusal(
        "record", "-o", tmp_path / "a", "--pid", target.pid, prefix=prefix
    )
