import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
from support import TARGETS, VERSIONS, find_python, on_versions, require, wait_until

from stackreel.config.errors import StackreelError
from stackreel.daemon.interpreters import Interpreters, NoSuchProcess, NotPython, UnknownVersion
from stackreel.sampler.cpython import finder
from stackreel.sampler.cpython.finder import Finder, candidates, find_runtime
from stackreel.sampler.cpython.runtime import Runtime
from stackreel.sampler.linux.files import open_image

TELL = """
import json, os, platform, sys, types
os.write(1, json.dumps([platform.python_version(), id(types.CodeType), id(None)]).encode() + b"\\n")
sys.stdin.read()
"""


def assert_found(process, find=find_runtime):
    version, code_type, none = json.loads(process.stdout.readline())
    runtime = find(process.pid)
    assert runtime.python.rstrip("t") == version
    assert (runtime.symbols["PyCode_Type"], runtime.symbols["_Py_NoneStruct"]) == (code_type, none)
    return runtime


@pytest.fixture
def home():
    """The prefix of an installation that also has a shared library."""
    prefix = Path(require(find_python("3.11"), "CPython 3.11")).resolve().parent.parent
    require((prefix / "lib" / "libpython3.11.so.1.0").exists(), "libpython3.11")
    return prefix


@pytest.fixture
def copy(home, tmp_path):
    return Path(shutil.copy(home / "bin" / "python3.11", tmp_path / "shop"))


def environment(home):
    return {"PYTHONHOME": home, "LD_LIBRARY_PATH": home / "lib"}


@on_versions(VERSIONS)
def test_each_version_is_found(targets, python, request):
    runtime = assert_found(targets.spawn(python, "-c", TELL))
    assert runtime.python.endswith("t") == request.node.callspec.params["python"].endswith("t")
    assert Runtime.from_wire(msgpack.unpackb(msgpack.packb(runtime.to_wire()))) == runtime


def test_renamed_stripped_and_deleted(targets, home, copy):
    require(shutil.which("strip"), "strip")
    subprocess.run(["strip", copy], check=True)
    process = targets.spawn(copy, "-c", TELL, env=environment(home))
    copy.unlink()
    shutil.copy("/bin/sh", copy)
    assert_found(process)


@pytest.mark.parametrize("upgraded", [False, True])
def test_embedded_with_a_shared_library(targets, home, tmp_path, monkeypatch, upgraded):
    require(shutil.which("cc"), "a C compiler")
    library = Path(shutil.copy(home / "lib" / "libpython3.11.so.1.0", tmp_path))
    program = tmp_path / "server"
    flags = ["-no-pie", "-fno-pie", f"-I{home}/include/python3.11", "-Wl,--allow-shlib-undefined"]
    subprocess.run(["cc", *flags, "-o", program, TARGETS / "embed.c", library], check=True)
    process = targets.spawn(program, env={"PYTHONHOME": home, "LD_LIBRARY_PATH": tmp_path})
    function_type = int(process.stdout.readline())
    if upgraded:
        library.unlink()
        library.write_text("another version")
        # Only a caller with CAP_CHECKPOINT_RESTORE can still open it, and the daemon has to do without.
        reachable = lambda pid, image: None if "(deleted)" in image.path else open_image(pid, image)  # noqa: E731
        monkeypatch.setattr(finder, "open_image", reachable)
    runtime = find_runtime(process.pid)
    assert runtime.python.startswith("3.11.")
    assert runtime.symbols["PyFunction_Type"] == function_type


def test_uwsgi(targets, tmp_path):
    uwsgi = require(shutil.which("uwsgi_python3"), "uWSGI with its Python plugin")
    (tmp_path / "app.py").write_text(TELL.replace("sys.stdin.read()", "application = print"))
    options = ["--socket", tmp_path / "socket", "--wsgi-file", tmp_path / "app.py"]
    assert_found(targets.spawn(uwsgi, *options, stderr=subprocess.DEVNULL))


def test_another_mount_and_pid_namespace(targets, home, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("namespaces are not allowed here")
    library = home / "lib" / "libpython3.11.so.1.0"
    inside = f"mount -t tmpfs none {tmp_path} && cp {home}/bin/python3.11 {library} {tmp_path} && "
    inside += f'PYTHONHOME={home} LD_PRELOAD={tmp_path}/{library.name} exec {tmp_path}/python3.11 -c "$0"'
    process = targets.spawn(*unshare, "sh", "-c", inside, TELL)

    def find(pid):
        child = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        assert not list(tmp_path.iterdir())
        for image in candidates(child):
            os.close(open_image(child, image))
        return find_runtime(child)

    assert_found(process, find)


def test_a_binary_is_examined_once_and_other_programs_never(targets, monkeypatch):
    workers = []
    run = subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: workers.append(command) or run(command, **options)
    )
    interpreters = Interpreters()

    async def identify(*processes):
        return await asyncio.gather(*(interpreters.identify(process.pid) for process in processes))

    other = targets.spawn("sh", "-c", "echo; read line")
    other.stdout.readline()
    with pytest.raises(NotPython, match="not running CPython"):
        asyncio.run(identify(other))
    assert not workers

    pythons = [targets.spawn(sys.executable, "-c", TELL) for _ in range(3)]
    for process in pythons:
        process.stdout.readline()
    assert len({runtime.python for runtime in asyncio.run(identify(*pythons))}) == 1
    # The program, and its library if it has one.
    assert 1 <= len(workers) <= 2


def test_a_worker_that_cannot_start_is_no_verdict_on_the_binary(targets, monkeypatch):
    process, own = targets.spawn(sys.executable, "-c", TELL), Finder()

    def find(pid):
        with monkeypatch.context() as patch, pytest.raises(StackreelError, match="check the installation"):
            patch.setattr(sys, "executable", shutil.which("false"))
            own.find(pid)
        return own.find(pid)

    assert_found(process, find)


def test_a_process_that_is_gone(targets):
    process = targets.spawn(sys.executable, "-c", "")
    wait_until(lambda: " Z " in Path(f"/proc/{process.pid}/stat").read_text())
    with pytest.raises((NotPython, NoSuchProcess)):
        find_runtime(process.pid)
    process.wait()
    with pytest.raises(NoSuchProcess, match="stackreel ps"):
        find_runtime(process.pid)


def test_an_unknown_version_is_refused(targets, home, copy):
    version = int(
        subprocess.check_output([home / "bin/python3.11", "-c", "import sys; print(sys.hexversion)"])
    )
    future = version & ~0xFF0000 | 99 << 16
    copy.write_bytes(copy.read_bytes().replace(version.to_bytes(8, "little"), future.to_bytes(8, "little")))
    process = targets.spawn(copy, "-c", TELL, env=environment(home))
    process.stdout.readline()
    with pytest.raises(UnknownVersion, match=r"CPython 3\.99\..*no layout.*newer Stackreel"):
        find_runtime(process.pid)


def test_a_broken_binary_does_not_hide_the_interpreter(targets, tmp_path, monkeypatch):
    broken = tmp_path / "libpython3.12.so"
    broken.write_bytes(Path(sys.executable).read_bytes()[:24] + b"\xff" * (3 << 20))
    process = targets.spawn(sys.executable, "-c", TELL)

    def with_broken(pid):
        images = candidates(pid)
        return [images[0]._replace(path=str(broken), inode=broken.stat().st_ino), *images]

    monkeypatch.setattr(finder, "candidates", with_broken)
    assert_found(process, Finder().find)
