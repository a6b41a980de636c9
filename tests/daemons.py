"""Real daemons on temporary sockets and folders, and recordings made without one."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import msgpack
import pytest
import zstandard
from support import STACKREEL, wait_until

from stackreel.client import Client, StackreelError
from stackreel.daemon.store.blocks import split_blocks
from stackreel.daemon.store.paths import find_chunks, list_owners

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be other users or to mount")


def stackreel(*arguments, status=0, prefix=(), **options):
    """Runs the command, and checks its exit status unless `status` is None."""
    command = [*prefix, STACKREEL, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert status in (None, done.returncode), f"status {done.returncode}: {done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr or arguments[0] in ("record", "run"), done.stderr
    return done


def refusal(*arguments, **options):
    """The one line with which a command fails."""
    (line,) = stackreel(*arguments, status=1, **options).stderr.splitlines()
    return line


def record(folder, *, pid=None, command=(), duration=None, rate=100, exact=False, name="recording.reel"):
    """Records a running process or a command, and returns the file."""
    path = Path(folder) / name
    options = ["--rate", rate, *["--exact"] * exact, *(["--duration", duration] if duration else [])]
    stackreel("record", "-o", path, *options, *(["--pid", pid] if pid else ["--", *command]))
    return path


def stored_chunks(directory):
    """For each chunk in a store, its file and the records of its good blocks."""
    for chunk in find_chunks(str(directory), list_owners(str(directory))):
        with chunk.open() as file:
            data = file.read()
        if file.name.endswith(".reel"):
            data = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
        records = msgpack.Unpacker(strict_map_key=False)
        records.feed(b"".join(span.payload or b"" for span in split_blocks(data)))
        yield chunk, list(records)


def sampled_spans(directory, pid):
    """The start and end of each of a process's batches of samples, in seconds of monotonic time."""
    spans = []
    for _, records in stored_chunks(directory):
        keys = {record[1] for record in records if record[0] == "process" and record[2] == pid}
        for kind, key, *fields in records:
            if kind == "samples" and key in keys:
                start, interval, ticks, missed = fields[:4]
                spans.append((start / 1e6, (start + interval * (ticks + sum(missed[1::2]))) / 1e6))
    return sorted(spans)


def ask(target, order):
    """Gives an order to tests/targets/family.py, and returns the pid that it answers with."""
    print(order, file=target.stdin, flush=True)
    return int(target.stdout.readline())


def _end_with_parent():
    """So that a test run which is killed leaves no daemon behind."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


class Daemon:
    """Records only the children of the test's process, and theirs, unless `settings` has [[targets]].

    `settings` is TOML. Keys for the [storage] and [daemon] tables go in `storage` and `daemon`.
    """

    def __init__(self, folder, settings="", *, storage="", daemon="", prefix=(), **options):
        self.folder = Path(folder)
        self.directory = self.folder / "store"
        self.config = self.folder / "stackreel.toml"
        self.log = self.folder / "daemon.log"
        self.runtime = tempfile.mkdtemp(prefix="reel")  # a socket's path must be short
        os.chmod(self.runtime, 0o755)
        self.socket = f"{self.runtime}/stackreel.sock"
        self.process = None
        self._prefix, self._options = list(map(str, prefix)), options
        self.configure(settings, storage=storage, daemon=daemon)

    def configure(self, settings="", *, storage="", daemon=""):
        if "[[targets]]" not in settings:
            settings += f"\n[[targets]]\nparent = {os.getpid()}\n"
        self.config.write_text(
            f'[daemon]\nsocket = "{self.socket}"\n{daemon}\n'
            f'[storage]\ndirectory = "{self.directory}"\n{storage}\n{settings}'
        )

    def start(self):
        command = [*self._prefix, STACKREEL, "daemon", "--config", self.config]
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(
                command, stderr=log, process_group=0, preexec_fn=_end_with_parent, **self._options
            )
        wait_until(self.answers, 60)
        return self

    def stop(self, number=signal.SIGTERM):
        process, self.process = self.process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGCONT)
                os.killpg(process.pid, number)
            return process.wait(60)
        return None

    def client(self):
        return Client(self.socket)

    def call(self, method, **arguments):
        with self.client() as client:
            return client.call(method, arguments)

    def query(self, name, options=None, **selection):
        return self.call("query", name=name, selection=selection, options=options or {})

    def run(self, *arguments, **options):
        """Runs a `stackreel` command against this daemon."""
        return stackreel(*arguments, env=os.environ | {"STACKREEL_SOCKET": self.socket}, **options)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def processes(self):
        return {process["pid"]: process for process in self.call("ps")}

    def wait_for(self, pid):
        """Returns the process's row of `ps` once it has been sampled."""
        return wait_until(lambda: (process := self.processes().get(pid)) and process["rate"] and process, 60)

    def reload(self):
        """Sends SIGHUP, and waits for the log to say how it went."""
        before = self.log.read_text().count(" settings")
        os.kill(self.process.pid, signal.SIGHUP)
        wait_until(lambda: self.log.read_text().count(" settings") > before)

    def answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(StackreelError):
            return self.call("status")


@contextlib.contextmanager
def running_daemon(folder, settings="", *, start=True, **options):
    daemon = Daemon(folder, settings, **options)
    try:
        yield daemon.start() if start else daemon
    finally:
        daemon.stop()
        shutil.rmtree(daemon.runtime)
    assert not daemon.log.exists() or "Traceback" not in daemon.log.read_text(), daemon.log.read_text()
