"""The units, and the daemon under the conditions that they set."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from daemons import ask, needs_root, running_daemon
from support import ROOT, STACKREEL, wait_until

UNITS = ROOT / "systemd"
SERVICE_USER = 61009


def tool(name):
    return shutil.which(name) or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing")


def directives(name, file="stackreel.service"):
    return re.findall(rf"^{name}=(.*)$", (UNITS / file).read_text(), re.MULTILINE)


@pytest.mark.parametrize("folder", [UNITS, UNITS / "user"], ids=["system", "user"])
def test_the_units_verify(tmp_path, folder):
    for unit in folder.glob("stackreel.*"):
        (tmp_path / unit.name).write_text(
            re.sub(r"ExecStart=\S+", f"ExecStart={STACKREEL}", unit.read_text())
        )
    (tmp_path / "stackreel.service.d").mkdir()
    for drop_in in folder.glob("*.conf"):
        shutil.copy(drop_in, tmp_path / "stackreel.service.d")
    scope = ["--user"] * (folder != UNITS)
    command = [tool("systemd-analyze"), *scope, "verify", "--man=no", tmp_path / "stackreel.service"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    )
    assert done.returncode == 0 and "stackreel." not in done.stderr, done.stderr


def test_notify_watchdog_and_socket_activation(tmp_path, targets):
    target = targets.start("family.py")
    with contextlib.ExitStack() as stack:
        manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        manager.bind(f"\0stackreel-test-{os.getpid()}")
        manager.settimeout(60)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        environment = {"NOTIFY_SOCKET": f"@stackreel-test-{os.getpid()}", "WATCHDOG_USEC": "2000000"}
        activate = 'exec 3<&0 </dev/null; LISTEN_FDS=1 LISTEN_PID=$$ WATCHDOG_PID=$$ exec "$@"'
        options = {"prefix": ["sh", "-c", activate, "-"], "stdin": listener, "env": os.environ | environment}
        daemon = stack.enter_context(running_daemon(tmp_path, start=False, **options))
        listener.bind(daemon.socket)
        listener.listen()

        def wait_for_notice(line):
            while line not in manager.recv(4096).split(b"\n"):
                pass

        def pending():
            notices = []
            manager.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    notices.append(manager.recv(4096))
            manager.settimeout(60)
            return notices

        with daemon.client() as early:
            daemon.start()
            assert early.status()["pid"] == daemon.process.pid
        wait_for_notice(b"READY=1")
        wait_for_notice(b"WATCHDOG=1")
        daemon.wait_for(target.pid)
        pending()
        daemon.reload()
        wait_for_notice(b"RELOADING=1")
        wait_for_notice(b"READY=1")

        sampler = daemon.call("status")["sampler_pid"]
        os.kill(sampler, signal.SIGSTOP)
        manager.settimeout(1.6)  # there is a ping each second while the sampler answers
        with pytest.raises(TimeoutError):
            for _ in range(4):
                wait_for_notice(b"WATCHDOG=1")
        with contextlib.suppress(ProcessLookupError):
            os.kill(sampler, signal.SIGCONT)
        pending()
        wait_for_notice(b"WATCHDOG=1")

        daemon.run("daemon", "stop")
        assert b"STOPPING=1" in pending()
        assert daemon.stop() == 0 and Path(daemon.socket).is_socket()


def allowed_calls():
    listing = subprocess.check_output(
        [tool("systemd-analyze"), "syscall-filter"], text=True, stderr=subprocess.DEVNULL
    )
    groups = {
        name: re.findall(r"^ +([@\w-]+)$", body, re.MULTILINE)
        for name, body in re.findall(r"(@[\w-]+)\n((?: .*\n)+)", listing)
    }

    def expand(names):
        return {call for name in names for call in (expand(groups[name]) if name[0] == "@" else [name])}

    allow, deny = directives("SystemCallFilter")
    return expand(allow.split()) - expand(deny.removeprefix("~").split())


@needs_root
def test_an_ordinary_user_with_the_units_capabilities_stays_within_its_filter(tmp_path, targets):
    allowed = allowed_calls()
    assert "process_vm_readv" in allowed and not {"ptrace", "process_vm_writev", "pidfd_getfd"} & allowed
    (capabilities,) = directives("AmbientCapabilities")
    granted = "-all," + ",".join("+" + name.lower().removeprefix("cap_") for name in capabilities.split())
    ids = [f"--reuid={SERVICE_USER}", f"--regid={SERVICE_USER}", "--clear-groups", "--no-new-privs"]
    limits = [f"--{kind}={granted}" for kind in ("inh-caps", "ambient-caps", "bounding-set")]
    calls = tmp_path / "calls"
    strace = [tool("strace"), "-qqf", "-o", calls, "-e", "verbose=none"]
    of_root, of_user = targets.start("family.py"), targets.start("family.py")
    ask(of_user, "become 61001")

    prefix = [*strace, tool("setpriv"), *ids, *limits]
    with running_daemon(tmp_path, "[sampling]\nrate = 10", prefix=prefix, start=False) as daemon:
        # A query's worker has no capability left, so it needs a store outside the test's private folder.
        daemon.directory = Path(daemon.runtime, "store")
        daemon.configure("[sampling]\nrate = 10", storage='chunk_duration = "2s"')
        os.chown(daemon.runtime, SERVICE_USER, SERVICE_USER)
        daemon.start()
        assert [daemon.wait_for(target.pid)["owner"] for target in (of_root, of_user)] == [0, 61001]
        daemon.call("trace_start", duration=0.1, rate=20)
        assert daemon.query("top", mode="wall")["coverage"]["processes"] == 2
        wait_until(lambda: list(daemon.directory.glob("*/*.summary")), 60)
        daemon.call("stop")
        daemon.process.wait(60)
    own_calls = calls.read_text().partition(f'execve("{STACKREEL}"')[2]
    made = set(re.findall(r"^\d+ +(\w+)\(", own_calls, re.MULTILINE))
    assert {"pread64", "fsync", "capset"} <= made
    assert made <= allowed, made - allowed
