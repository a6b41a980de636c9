"""Loading the agent into a running process, by the protocol of PEP 768 and with the caller's own rights.

`sys.remote_exec` would need this interpreter to be of the target's version, and running the target's
would run another user's program. So the request is written here, from the offsets that the target publishes.
"""

import contextlib
import os
import secrets
import struct
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from stackreel.config.errors import StackreelError
from stackreel.daemon import procfs
from stackreel.daemon.agents.absence import has_agent_thread
from stackreel.daemon.agents.peers import host_thread_ids
from stackreel.sampler.cpython.finder import find_runtime
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.linux.hold import CannotHold, held
from stackreel.sampler.linux.memory import Memory, Unreadable

PATIENCE = 3.0  # seconds for a thread to reach a point at which it can run the script
_MAX_THREADS = 100_000
_THREADS_ASKED = 64
_PLEASE_STOP = 1 << 5  # in a thread's eval breaker
_RESTART = "start it with `stackreel run -- COMMAND`"

# The target may not be able to see or read our files, so the script carries the agent's source.
_SCRIPT = """
def load(sources, socket):
    import sys
    from importlib.machinery import ModuleSpec

    class Finder:
        def find_spec(self, name, path, target=None):
            return ModuleSpec(name, self) if name in sources else None

        def create_module(self, spec):
            return None

        def exec_module(self, module):
            file = module.__name__.replace(".", "/")
            exec(compile(sources[module.__name__], f"<{file}>", "exec", dont_inherit=True), vars(module))

    package = type(sys)("_stackreel_agent")
    package.__path__, package.__package__, package.SOCKET = [], package.__name__, socket
    if sys.modules.setdefault(package.__name__, package) is package:
        sys.meta_path.append(finder := Finder())
        finder.exec_module(package)
"""
_SELF_REMOVAL = """
import contextlib, os
with contextlib.suppress(OSError):
    os.unlink({!r})
"""


class _Target:
    def __init__(self, pid: int, runtime: Runtime, memory: Memory, writable: int) -> None:
        self._layout, self._memory, self._writable = runtime.layout, memory, writable
        stat = procfs.read_stat(pid)
        self._host_ids = host_thread_ids(pid, stat.start_time) if stat else {}
        published = memory.read(runtime.address + runtime.layout.debugger_offsets, 48)
        self._breaker, support, enabled, pending, path, self._path_size = struct.unpack("6Q", published)
        self._pending, self._path = support + pending, support + path
        self._interpreter = memory.word(runtime.address + self._layout.runtime_interpreters_head)
        for _ in range(_MAX_THREADS):  # the main interpreter is the last
            if not (older := memory.word(self._interpreter + self._layout.interp_next)):
                break
            self._interpreter = older
        if memory.integer(self._interpreter + enabled) != 1:
            raise StackreelError(f"pid {pid} has remote debugging turned off; {_RESTART}")

    def threads(self) -> list[tuple[int, int]]:
        """The address of each one's state and its id in its own namespace, oldest first."""
        found: list[tuple[int, int]] = []
        state = self._memory.word(self._interpreter + self._layout.interp_threads_head)
        while state and len(found) < _MAX_THREADS:
            found.append((state, self._memory.word(state + self._layout.thread_native_id)))
            state = self._memory.word(state + self._layout.thread_next)
        return found[::-1]

    def change(self, thread: tuple[int, int], script: str) -> None:
        """Asks the thread to run `script`, or takes that back if it is empty."""
        if (tid := self._host_ids.get(thread[1])) and (script or self.is_pending(thread)):
            # Held, it can neither end and free its state, nor change the word that is changed here.
            with contextlib.suppress(ProcessLookupError, Unreadable):
                held(tid, partial(self._write, thread, os.fsencode(script)))

    def is_pending(self, thread: tuple[int, int]) -> bool:
        try:
            return self._memory.integer(thread[0] + self._pending) == 1
        except Unreadable:
            return False

    def _write(self, thread: tuple[int, int], script: bytes) -> None:
        if thread not in self.threads() or len(script) >= self._path_size:
            return
        state = thread[0]
        if script:
            os.pwrite(self._writable, script + b"\0", state + self._path)
        os.pwrite(self._writable, struct.pack("i", bool(script)), state + self._pending)
        if script:
            breaker = self._memory.read(state + self._breaker, 1)[0]
            os.pwrite(self._writable, bytes([breaker | _PLEASE_STOP]), state + self._breaker)


def attach_agent(pid: int, socket: str | None) -> str:
    """Returns what happened, to follow "pid 12 "."""
    runtime = find_runtime(pid)
    if has_agent_thread(pid):
        return "already has the agent"
    if runtime.layout.version < (3, 14):
        ways = f"; {_RESTART}" if runtime.layout.version >= (3, 12) else ", and exact traces need 3.12"
        raise StackreelError(f"pid {pid} runs Python {runtime.python}; attaching needs 3.14 or later{ways}")
    socket = socket or os.environ.get("STACKREEL_SOCKET", "")
    try:
        with (
            contextlib.closing(Memory(pid)) as memory,
            open(f"/proc/{pid}/mem", "r+b", buffering=0) as writable,
        ):
            _load(pid, _Target(pid, runtime, memory, writable.fileno()), socket and os.path.abspath(socket))
    except PermissionError:
        raise StackreelError(f"no permission to write to pid {pid}; try sudo, or {_RESTART}") from None
    except CannotHold as error:
        raise StackreelError(f"cannot hold pid {pid}: {error}; detach any debugger, or {_RESTART}") from None
    except (Unreadable, ProcessLookupError, FileNotFoundError):
        raise StackreelError(f"pid {pid} is starting or has ended; try again") from None
    return "now has the agent"


def _load(pid: int, target: _Target, socket: str) -> None:
    with _script_file(pid, socket) as (path, keep):
        # The main thread alone, if it is awake: nothing need disturb the others.
        main, *others = target.threads()[:_THREADS_ASKED]
        asked = [main]
        try:
            target.change(main, path)
            if not _arrives(pid, 0.3):
                for thread in others:
                    asked.append(thread)
                    target.change(thread, path)
                _arrives(pid, PATIENCE)
        finally:
            loaded = has_agent_thread(pid)
            for thread in asked if loaded else asked[1:]:
                target.change(thread, "")
            if waiting := not loaded and target.is_pending(main):
                keep.append(True)
            elif len(asked) > 1 or not loaded:
                time.sleep(0.2)  # a thread may have taken the request, and not yet opened the file
    if waiting:
        raise StackreelError(
            f"every thread of pid {pid} is asleep; it will load the agent when its main thread wakes,"
            " so give it some work and try again"
        )
    if not loaded:
        raise StackreelError(f"pid {pid} did not load the agent; its standard error may say why")


def _arrives(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (found := has_agent_thread(pid)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def _script_file(pid: int, socket: str) -> Iterator[tuple[str, list[bool]]]:
    """Gives the path as the target sees it. If anything is put in the list, the script removes itself."""
    files = (Path(__file__).resolve().parent / "agent").glob("*.py")
    sources = {f"_stackreel_agent.{file.stem}".removesuffix(".__init__"): file.read_text() for file in files}
    name, keep = f"stackreel-agent-{secrets.token_hex(8)}.py", list[bool]()
    for place in ("tmp", "dev/shm"):
        with contextlib.ExitStack() as undo:
            try:
                folder = _open_folder(pid, place, undo)
                file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400, dir_fd=folder)
            except OSError:
                continue
            script = undo.enter_context(open(file, "w", encoding="utf-8"))
            try:
                os.fchown(file, procfs.describe(pid).user, -1)
                print(_SCRIPT, f"load({sources!r}, {socket!r})", sep="\n", file=script, flush=True)
                yield f"/{place}/{name}", keep
            finally:
                if keep:
                    script.write(_SELF_REMOVAL.format(f"/{place}/{name}"))
                else:
                    os.unlink(name, dir_fd=folder)
            return
    raise StackreelError(f"pid {pid} has no /tmp or /dev/shm that can take the agent's script; {_RESTART}")


def _open_folder(pid: int, path: str, undo: contextlib.ExitStack) -> int:
    """Follows no link, since the target chooses where those lead."""
    folder = os.open(f"/proc/{pid}/root", os.O_PATH)
    undo.callback(os.close, folder)
    for part in path.split("/"):
        folder = os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
        undo.callback(os.close, folder)
    return folder
