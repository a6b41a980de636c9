import json
import os

import pytest
from daemons import refusal, stackreel
from hypothesis import given
from hypothesis import strategies as st

from stackreel.config import places
from stackreel.config.errors import StackreelError
from stackreel.config.loading import as_table, as_toml, load_settings
from stackreel.config.units import Duration, Share, Size

SAMPLE = """[storage]
directory = "/srv/mes données/reels"
max_age = "30s"
max_size = "1GB"

[sampling]
rate = 20

[[targets]]
service = "café"
command = "*gunicorn*shop*"
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "my settings.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(str(path))

    return load


def test_presets():
    default, profile = load_settings(), load_settings(preset="profile")
    assert (default.sampling.rate, default.sampling.transition, default.sampling.cpu_budget) == (
        50,
        "validate",
        0.02,
    )
    assert (default.storage.max_age, default.storage.max_size, default.targets) == (7 * 86400, 1 << 30, ())
    assert (profile.sampling.rate, profile.sampling.transition) == (1000, "validate")


def test_a_file_changes_only_its_keys(load):
    settings = load(SAMPLE)
    assert (settings.storage.max_age, settings.storage.max_size) == (30, 10**9)
    assert settings.storage.directory == "/srv/mes données/reels"
    assert (settings.sampling.rate, settings.sampling.max_frames) == (20, 512)
    assert load('preset = "profile"\n' + SAMPLE).sampling.max_frames == 2048


@pytest.mark.parametrize(
    "written",
    [
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        "\ufeff" + SAMPLE,
        SAMPLE.replace("30s", "30 s").replace("1GB", "1 gb"),
        SAMPLE.replace("30s", " 0.5 minutes").replace("1GB", "1000MB"),
        SAMPLE.replace('"', "'").rstrip(),
    ],
)
def test_settings_as_people_write_them(load, written):
    assert load(written) == load(SAMPLE)


def test_paths_start_from_home_or_from_the_file(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    settings = load('daemon.socket = "run/a.sock"\nstorage.directory = "~/reels/"')
    assert settings.daemon.socket == f"{tmp_path}/run/a.sock"
    assert settings.storage.directory == "/home/zoë/reels"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("sampling.rat = 5", "sampling.rat: unknown key; did you mean rate?"),
        ("rate = 5", "rate: unknown key; it belongs under [sampling]"),
        ("[Storage]", "Storage: unknown key; did you mean storage?"),
        ("sampling.zzz = 5", "sampling.zzz: unknown key; expected one of rate, cpu_budget,"),
        ('sampling.rate = "fast"', 'sampling.rate: expected a number, got "fast"'),
        ("sampling.rate = 0", "sampling.rate: expected a number of at least 1, got 0"),
        ("sampling.rate = nan", "sampling.rate: expected a number of at "),
        ("sampling.max_frames = 1.5", "sampling.max_frames: expected a whole number, got 1.5"),
        ('sampling.transition = "x"', 'sampling.transition: expected "block" or "validate", got "x"'),
        ("sampling.cpu_budget = 2", 'sampling.cpu_budget: expected a percentage such as "2%", got 2'),
        ("sampling = 5", "sampling: expected a table, got 5"),
        ("storage.max_age = 7", "storage.max_age: expected a duration above zero with its unit"),
        ('storage.max_age = "1M"', "storage.max_age: expected a duration"),
        ('storage.max_size = "1,5GB"', "storage.max_size: expected a size above zero with its unit"),
        ('storage.max_size = "1kB"', "storage: expected max_size of at least"),
        ('storage.directory = "$HOME/x"', "storage.directory: expected a path with no variable"),
        ("[storage]\nmax_age = 7d", "max_age: not valid TOML: "),
        ("[storage]\nmax_age = “7d”\n", "straight quotes"),
        ('[targets]\ncommand = "x"', "targets: expected [[targets]], with two brackets"),
        ('[[targets]]\nservice = "x"', "targets[0]: expected at least one of command, pid"),
        ('[[targets]]\npid = 1\n[[targets]]\npid = "2"', 'targets[1].pid: expected a whole number, got "2"'),
        ('[[targets]]\nuser = "nobody-here"', "targets[0].user: expected a user of this host"),
        ('preset = "fast"', 'preset: expected "default" or "profile", got "fast"'),
        (SAMPLE.encode("utf-16"), "expected UTF-8"),
        (SAMPLE.encode("latin-1"), "expected UTF-8"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (2 << 20), "at most 1MiB", id="long"),
    ],
)
def test_an_error_names_file_key_and_expectation(load, tmp_path, content, expected):
    with pytest.raises(StackreelError) as error:
        load(content)
    assert str(error.value).startswith(f"{tmp_path}/my settings.toml: ")
    assert expected in str(error.value)


KEYS = [f"{name}.{key}" for name, keys in as_table(load_settings()).items() for key in keys]
VALUES = st.recursive(st.integers() | st.booleans() | st.text("019 .%smGB~/\0é"), st.lists, max_leaves=3)


@given(st.sampled_from([*KEYS, "targets", "preset", "storage"]), VALUES)
def test_any_value_is_refused_or_can_be_shown_and_read_back(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text(f"{key} = {json.dumps(value)}")
    try:
        settings = load_settings(str(path))
    except StackreelError as error:
        assert key.rpartition(".")[2] in str(error)
    else:
        path.write_text("\n".join(as_toml(as_table(settings))))
        assert as_table(load_settings(str(path))) == as_table(settings)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Duration, "1h 30min", 5400),
        (Duration, "10ms", 0.01),
        (Duration, "7 Days", 604800),
        (Size, "1GiB", 1 << 30),
        (Size, "1.5 MB", 1_500_000),
        (Size, "2G", 2 << 30),
        (Share, "0.5 %", 0.005),
    ],
)
def test_quantities(kind, text, value):
    assert kind.parse(text) == value == kind.parse(str(kind.parse(text)))


def test_an_ordinary_users_places(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(places, "SYSTEM_SOCKET", str(tmp_path / "system.sock"))
    monkeypatch.setattr(os, "environ", {"HOME": "/home/a", "XDG_RUNTIME_DIR": str(tmp_path)})
    assert places.default_settings_file() == "/home/a/.config/stackreel/stackreel.toml"
    assert places.default_directory() == "/home/a/.local/state/stackreel"
    own = tmp_path / "stackreel" / "stackreel.sock"
    assert places.find_socket() == str(own)
    (tmp_path / "system.sock").touch()
    assert places.find_socket() == places.SYSTEM_SOCKET
    own.parent.mkdir()
    own.touch()
    assert places.find_socket() == str(own)


def test_config_commands(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text(SAMPLE)
    assert "is fine" in stackreel("config", "check", path).stdout
    (tmp_path / "b.toml").write_text(stackreel("config", "show", path).stdout)
    assert load_settings(str(tmp_path / "b.toml")) == load_settings(str(path))
    assert json.loads(stackreel("config", "show", "profile", "--json").stdout)["sampling"]["rate"] == 1000
    assert "No such file" in refusal("config", "check", tmp_path / "c.toml")
    path.write_text("sampling.rat = 1")
    assert refusal("daemon", "--config", path, "--detach").startswith(f"stackreel: {path}: sampling.rat: ")
