"""Finding the interpreter in a process, by what its binaries hold and never by their names."""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from stackreel.config.errors import StackreelError
from stackreel.sampler.cpython.layout import (
    DEBUG_OFFSETS_SIZE,
    Layout,
    UnknownLayout,
    layout_of,
    published_layout,
)
from stackreel.sampler.cpython.runtime import SYMBOLS, Runtime
from stackreel.sampler.linux.files import open_image
from stackreel.sampler.linux.maps import Image, read_images
from stackreel.sampler.linux.memory import Memory, Unreadable

WORKER_SECONDS = 20
_MAX_CANDIDATES = 16
_MAX_BINARIES = 1024
# CPython has about 2 MB of code, and its static type objects alone fill over 100 kB of writable data.
# Few other binaries have both, so most processes are rejected from their list of mappings.
_MIN_CODE = 1 << 20
_MIN_DATA = 96 << 10
_MIN_PRIVATE_MEMORY = 1 << 20  # an interpreter that has started has several times this


class NoSuchProcess(StackreelError):
    def __init__(self, pid: int) -> None:
        super().__init__(f"no process has pid {pid}; `stackreel ps` lists the Python processes")


class NoPermission(StackreelError):
    def __init__(self, pid: int) -> None:
        super().__init__(
            f"no permission to read pid {pid}; run as root or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
            " (in Docker, --cap-add SYS_PTRACE), or start it with `stackreel record -- COMMAND`"
        )


class NotPython(StackreelError):
    """Just after an exec this can also mean that the interpreter is not loaded yet."""

    def __init__(self, pid: int) -> None:
        super().__init__(f"pid {pid} is not running CPython; if it is a launcher, give the pid of its child")


class UnknownVersion(StackreelError):
    def __init__(self, pid: int, reason: object, python: str = "") -> None:
        super().__init__(
            f"pid {pid} runs a CPython {python + ' ' if python else ''}that cannot be read: {reason};"
            " use a 64-bit release of 3.8 to 3.15, or a newer Stackreel"
        )


class Binary(NamedTuple):
    symbols: dict[str, int]  # from the start of its first mapping
    version: str = ""  # only before 3.11
    problem: str = ""  # why the interpreter in it cannot be read


@contextlib.contextmanager
def _explained(pid: int) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ProcessLookupError):
        raise NoSuchProcess(pid) from None
    except PermissionError:
        raise NoPermission(pid) from None
    except OSError as error:
        raise StackreelError(
            f"cannot examine pid {pid}: {error.strerror}; check this process's limits"
        ) from None


def reject_small(pid: int) -> None:
    """Raises NotPython for a shell or a small tool. Unlike reading maps, this never waits for the target."""
    with _explained(pid), open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
        if int(statm.read(128).split()[5]) * mmap.PAGESIZE < _MIN_PRIVATE_MEMORY:
            raise NotPython(pid)


def candidates(pid: int) -> list[Image]:
    """The images that may hold an interpreter, the likeliest first. Opens none of the target's files."""
    with _explained(pid):
        images = read_images(pid)
    if not (large := [image for image in images if _large_enough(image)]):
        raise NotPython(pid)
    return sorted(large, key=lambda image: "python" not in os.path.basename(image.path))[:_MAX_CANDIDATES]


def _large_enough(image: Image) -> bool:
    return (
        sum(m.end - m.start for m in image.mappings if m.executable) >= _MIN_CODE
        and sum(m.end - m.start for m in image.mappings if m.writable) >= _MIN_DATA
    )


class Finder:
    """Remembers each binary that it has examined. `find` blocks, and may be called from several threads."""

    def __init__(self) -> None:
        self._binaries: dict[Hashable, Binary] = {}
        self._one_worker = threading.Lock()

    def prepare(self, path: str) -> None:
        """Examines a program that the caller is about to start."""
        with contextlib.suppress(OSError, StackreelError):
            self._binary_in(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def find(self, pid: int) -> Runtime:
        images = candidates(pid)
        with _explained(pid), contextlib.closing(Memory(pid)) as memory:
            unstarted, failure = None, None
            for image in images:
                try:
                    runtime = self._runtime_in(memory, image)
                    if runtime and memory.word(runtime.address + runtime.layout.runtime_interpreters_head):
                        return runtime
                    unstarted = unstarted or runtime
                except UnknownVersion as error:
                    failure = failure or error
                except Unreadable:
                    continue
        # A program that embeds Python may start it at any later time.
        if unstarted:
            return unstarted
        raise failure or NotPython(pid)

    def _runtime_in(self, memory: Memory, image: Image) -> Runtime | None:
        binary = self._binary(memory, image)
        if binary.problem:
            raise UnknownVersion(memory.pid, binary.problem)
        if "Py_GetVersion" not in binary.symbols:
            return None
        symbols = _placed(binary, image)
        # A program's own references to a library's data make the loader move that data into the program.
        program = os.readlink(f"/proc/{memory.pid}/exe")
        if program != image.path:
            for other in read_images(memory.pid):
                if other.path == program:
                    symbols |= _placed(self._binary(memory, other), other)
                    break
        return _runtime(memory, symbols, binary.version)

    def _binary(self, memory: Memory, image: Image) -> Binary:
        if (file := open_image(memory.pid, image)) is None:
            # A process can rewrite its own memory, so what is read there holds for its owner only.
            owner = os.fstat(memory.fd).st_uid
            return self._examined((owner, image.path, image.device, image.inode), memory.fd, image)
        return self._binary_in(file)

    def _binary_in(self, file: int) -> Binary:
        """Closes the file."""
        try:
            status = os.fstat(file)
            return self._examined((status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size), file)
        finally:
            os.close(file)

    def _examined(self, key: Hashable, source: int, loaded: Image | None = None) -> Binary:
        if known := self._binaries.get(key):
            return known
        with self._one_worker:
            if known := self._binaries.get(key):
                return known
            mappings = json.dumps(loaded.mappings[:64] if loaded else [])
            command = [sys.executable, "-P", "-m", "stackreel.sampler.cpython.examine", mappings]
            try:
                worker = subprocess.run(command, stdin=source, capture_output=True, timeout=WORKER_SECONDS)
            except subprocess.TimeoutExpired:
                return Binary({})  # the disk or the host is slow, which is no verdict on the file
            if not worker.stdout:
                cause = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
                raise StackreelError(
                    f"the worker that examines binaries failed ({cause}); check the installation"
                )
            if worker.returncode and loaded:
                return Binary({})  # the process may have ended meanwhile
            if len(self._binaries) >= _MAX_BINARIES:
                del self._binaries[next(iter(self._binaries))]
            self._binaries[key] = Binary({}) if worker.returncode else Binary(**json.loads(worker.stdout))
            return self._binaries[key]


def _placed(binary: Binary, image: Image) -> dict[str, int]:
    return {name: image.mappings[0].start + offset for name, offset in binary.symbols.items()}


def _runtime(memory: Memory, symbols: dict[str, int], python: str) -> Runtime | None:
    try:
        if missing := [name for name in ("_PyRuntime", *SYMBOLS) if name not in symbols]:
            raise UnknownLayout(f"it lacks the symbol {missing[0]}")
        address = symbols["_PyRuntime"]
        if python:
            layout = layout_of((3, int(python.split(".")[1])), False)
        else:
            level, micro, minor, major = memory.read(symbols["Py_Version"], 4)
            python = f"{major}.{minor}.{micro}" + (f"rc{level & 15}" if level >> 4 == 0xC else "")
            if level >> 4 < 0xC:
                raise UnknownLayout("it is an alpha or a beta")
            if (major, minor) >= (3, 13):
                layout = published_layout((major, minor), memory.read(address, DEBUG_OFFSETS_SIZE))
            else:
                layout = layout_of((major, minor), False)
        python += "t" * layout.free_threaded
        if not _fits(memory, layout, address, symbols):
            return None
    except UnknownLayout as reason:
        raise UnknownVersion(memory.pid, reason, python) from None
    return Runtime(address, layout, python, {name: symbols[name] for name in SYMBOLS})


def _fits(memory: Memory, layout: Layout, address: int, symbols: dict[str, int]) -> bool:
    """Checks the layout against the live process. False while the loader is still at work."""
    code_type = symbols["PyCode_Type"]
    started = memory.word(address + layout.runtime_interpreters_head)
    with contextlib.suppress(Unreadable):
        if (
            memory.word(code_type + layout.object_type) == symbols["PyType_Type"]
            and memory.read(memory.word(code_type + layout.type_name), 5) == b"code\0"
            and memory.word(code_type + layout.type_basicsize) >= layout.code_instructions
        ):
            return True
    if started:
        raise UnknownLayout("its objects are not laid out as in a release build")
    return False


_finder = Finder()


def find_runtime(pid: int) -> Runtime:
    return _finder.find(pid)
