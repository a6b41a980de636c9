"""What is installed, as opposed to the checkout that the other tests run."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support import ROOT

FOLDERS = ["stackreel", "config", "sampler", "daemon"]
JOB = """
import time
def crunch():
    while time.process_time() < 1:
        pass
crunch()
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, True, shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-c", "from setuptools.build_meta import *; build_wheel('dist')", cwd=source)
    (path,) = source.glob("dist/*.whl")
    return path


def test_the_wheel_has_every_file_under_one_name(wheel):
    source = wheel.parent.parent / "stackreel"
    expected = {
        str(Path(folder, name).relative_to(source.parent))
        for folder, _, names in os.walk(source, followlinks=True)
        for name in names
    }
    assert {"stackreel/config/default.toml", "stackreel/web/static/flame.js"} < expected
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_it_works_beside_an_application_with_modules_of_the_same_names(wheel, tmp_path):
    home, application = tmp_path / "venv", tmp_path / "application"
    venv.create(home, symlinks=True)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-index",
        "--no-deps",
        wheel,
    )
    # This lends the dependencies. The checkout stays out, since that folder's own .pth files are not read.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("platlib"))
    application.mkdir()
    for name in ("config", "daemon", "sampler", "msgpack"):
        (application / f"{name}.py").write_text("raise SystemExit('a module of the application was run')")
    (application / "job.py").write_text(JOB)

    def stackreel(*arguments):
        return run(home / "bin/stackreel", *arguments, cwd=application)

    stackreel("record", "-o", "job.reel", "--", home / "bin/stackreel", "run", "--", sys.executable, "job.py")
    assert "crunch" in stackreel("top", "--file", "job.reel")
    assert "crunch" in stackreel("flame", "--file", "job.reel", "-o", "-")
