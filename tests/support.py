"""Real interpreters, real target processes and waiting with a deadline, for every test."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TARGETS = ROOT / "tests" / "targets"
WORKLOADS = ROOT / "benchmarks" / "workloads"
STACKREEL = str(Path(sys.executable).with_name("stackreel"))

CURRENT = ["3.11", "3.12", "3.13", "3.14", "3.15"]
OLD = ["3.8", "3.9", "3.10"]
FREE_THREADED = ["3.13t", "3.14t"]
VERSIONS = OLD + CURRENT + FREE_THREADED


def on_versions(versions=CURRENT):
    """Runs a test once for each version, with the `python` fixture set to that interpreter."""
    return pytest.mark.parametrize("python", versions, indirect=True)


@functools.cache
def find_python(version):
    for candidate in (ROOT / ".pythons" / version / "bin" / "python", f"python{version}"):
        if path := shutil.which(candidate):
            # A version manager's shim can exist for a version that it then refuses to run.
            asked = subprocess.run([path, "-c", "import sys; print(sys.executable)"], capture_output=True)
            if asked.returncode == 0:
                return asked.stdout.decode().strip()
    return None


def marked_lines(path):
    """The numbers of a program's lines, by the comment that ends each."""
    lines = enumerate(Path(path).read_text().splitlines(), 1)
    return {line.rpartition("  # ")[2]: number for number, line in lines if "  # " in line}


def require(found, what):
    """Returns `found`. Without it the test is skipped, or fails in CI, where everything is installed."""
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def wait_until(condition, seconds=20):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


async def eventually(condition, seconds=20):
    """`wait_until` inside an event loop; `condition` is a coroutine function."""
    async with asyncio.timeout(seconds):
        while not (value := await condition()):
            await asyncio.sleep(0.02)
    return value


class Targets(contextlib.ExitStack):
    """Starts processes, each in a group of its own, and kills those groups at the end."""

    def spawn(self, *command, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | options
        process = self.enter_context(subprocess.Popen([*map(str, command)], process_group=0, **options))
        self.callback(_kill_group, process.pid)
        return process

    def start(self, script, *arguments, python=sys.executable, **options):
        """Runs a program from tests/targets until it prints its first line, which is kept in `.ready`."""
        process = self.spawn(python, TARGETS / script, *arguments, **options)
        process.ready = process.stdout.readline()
        assert process.ready, f"{script} ended before it was ready"
        return process


def _kill_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
