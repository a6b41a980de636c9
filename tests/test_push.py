"""[push], against a loopback server with Pyroscope's rules."""

import base64
import gzip
import itertools
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import time
from collections import Counter

import pytest
from daemons import running_daemon
from judges import HOSTILE_NAMES
from pyroscopes import pyroscope, read_profile
from reels import ASLEEP, START, Reel, ask, folded, random_steps
from support import require, wait_until

from stackreel.config.errors import StackreelError, printable
from stackreel.config.loading import load_settings
from stackreel.daemon.pyroscope import Pyroscope, Refused, Unavailable
from stackreel.daemon.query.selection import SECOND
from stackreel.sampler.records import Frame

UNAVAILABLE = 503, {}, {"code": "unavailable"}


def profiles_of(reel, seconds, **options):
    return ask("pyroscope", reel, options, since=START, until=START + seconds * SECOND)


def test_windows_add_up_to_the_recording(tmp_path):
    made = Reel().process({f"t{seed}": random_steps(seed, 40) for seed in range(2)})
    reel = made.process({"main": [(4000, "nap", ASLEEP)]}, "feed", 200).save(tmp_path)
    totals, spans = Counter(), set()
    for start, service, mode, _, data in profiles_of(reel, 40)["profiles"]:
        kind, begins, length, weights = read_profile(data)
        assert (kind, begins) == (f"{mode}:nanoseconds:{mode}:nanoseconds", start)
        totals[service, mode] += weights.total()
        spans.add(((start - START) // SECOND, length // SECOND))
    assert spans == {(0, 15), (15, 15), (30, 10)}
    wanted = [("shop", "cpu"), ("shop", "wall"), ("feed", "wall")]
    assert totals == {key: sum(folded(reel, service=key[0], mode=key[1]).values()) for key in wanted}
    assert {profile[1] for profile in profiles_of(reel, 40, services=["f*"])["profiles"]} == {"feed"}


@pytest.mark.parametrize(("threads", "padding"), [(17, 0), (1, 3000)])
def test_a_profile_over_a_limit_is_split_and_loses_nothing(tmp_path, threads, padding):
    steps = {
        f"t{t}": [(1, [Frame(f"f{t}_{n}" + "x" * padding)]) for n in range(1000)] for t in range(threads)
    }
    answer = profiles_of(Reel().process(steps).save(tmp_path), 10)
    pieces = [read_profile(profile[4]) for profile in answer["profiles"] if profile[2] == "cpu"]
    assert len({start // 1000 for _, start, _, _ in pieces}) == len(pieces) > 1
    assert sum(weights.total() for *_, weights in pieces) == threads * 10 * SECOND


def settings(folder, text):
    (folder / "push.toml").write_text(f"[push]\n{text}")
    return load_settings(str(folder / "push.toml")).push


@pytest.fixture
def profile(tmp_path):
    """Of the present, with names that try to do harm."""
    now = time.time_ns() // 1000
    reel = Reel(now).process({"main": [(100, [Frame(name, name, 1) for name in HOSTILE_NAMES])]})
    return ask("pyroscope", reel.save(tmp_path))["profiles"][0][4]


def test_labels_and_credentials_reach_the_server(tmp_path, profile):
    with pyroscope(prefix="/profiles") as server:
        (tmp_path / "secret").write_text("\ufeffpä55\r\n")
        basic = 'user = 1234\npassword_file = "secret"\ntenant = "ops"\nlabels = { env = "prod" }'
        Pyroscope(settings(tmp_path, f'url = "{server.url}/"\n{basic}')).send(
            HOSTILE_NAMES[3], "cpu", profile
        )
        (tmp_path / "secret").write_text("token\n")
        Pyroscope(settings(tmp_path, f'url = "{server.url}"\ntoken_file = "secret"')).send(
            "é" * 2000, "wall", profile
        )
    first, second = server.received
    host = os.uname().nodename
    assert first.labels == {
        "__name__": "process_cpu",
        "service_name": HOSTILE_NAMES[3],
        "host": host,
        "env": "prod",
    }
    assert list(first.weights) == [("", *map(printable, HOSTILE_NAMES))]
    assert first.headers["Authorization"] == f"Basic {base64.b64encode('1234:pä55'.encode()).decode()}"
    assert first.headers["X-Scope-OrgID"] == "ops"
    assert (second.labels["__name__"], second.headers["Authorization"]) == ("wall", "Bearer token")


def test_only_a_verdict_on_the_profile_drops_it(tmp_path, profile):
    with pyroscope() as server:
        client = Pyroscope(settings(tmp_path, f'url = "{server.url}"'))
        for error, *reply in [
            (Refused, 400, {}, {"code": "invalid_argument"}),
            (Refused, 413, {}, "too large"),
            (Unavailable, 400, {}, "a proxy wants HTTPS"),
            (Unavailable, 401, {}, {"code": "unauthenticated"}),
            (Unavailable, 307, {"Location": f"{server.url}/elsewhere"}, ""),
            (Unavailable, 200, {"Content-Type": "text/html"}, "a login page"),
            (Unavailable, 429, {"Retry-After": "7"}, {"code": "resource_exhausted"}),
        ]:
            server.fail = lambda received, reply=reply: reply
            with pytest.raises(error, match=str(reply[0])) as raised:
                client.send("shop", "cpu", profile)
        assert raised.value.retry_after == 7
        assert len(server.attempts) == 7

        with pytest.raises(Refused):
            client.send("shop", "cpu", gzip.compress(b"no profile"))
        assert server.faults.pop()
        with pytest.raises(Unavailable, match="gone: No such file"):
            Pyroscope(settings(tmp_path, f'url = "{server.url}"\ntoken_file = "gone"')).send(
                "a", "cpu", profile
            )


def test_a_certificate_is_checked(tmp_path, profile):
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out ca"
    )
    command = [
        require(shutil.which("openssl"), "openssl"),
        *request.split(),
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca", tmp_path / "key")
    with pyroscope(tls) as server:
        with pytest.raises(Unavailable, match="certificate verify failed"):
            Pyroscope(settings(tmp_path, f'url = "{server.url}"')).send("shop", "cpu", profile)
        Pyroscope(settings(tmp_path, f'url = "{server.url}"\nca_file = "ca"')).send("shop", "cpu", profile)
    assert len(server.received) == 1


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "push.url: missing"),
        ('url = "pyroscope:4040"', "expected a url"),
        ('url = "https://me:hunter2@127.0.0.1"', "with no password in it"),
        ('url = "http://127.0.0.1"\npassword = "hunter2"', "did you mean password_file"),
        ('url = "http://127.0.0.1"\nuser = "me"', "expected user with password_file"),
        ('url = "http://127.0.0.1"\ninterval = "30m"', "max_age of at least four intervals"),
        ('url = "http://127.0.0.1"\nlabels = { __name__ = "x" }', "expected labels of letters"),
        ('url = "http://127.0.0.1"\nlabels = { zone = 1 }', "push.labels.*expected text"),
        ('url = "http://127.0.0.1"\ntenant = "a\\nb"', "expected a tenant"),
    ],
)
def test_wrong_settings_are_named_and_no_secret_is_repeated(tmp_path, text, complaint):
    with pytest.raises(StackreelError, match=complaint) as raised:
        settings(tmp_path, text)
    assert "hunter2" not in str(raised.value)


def test_nothing_is_imported_unless_it_is_configured():
    code = "import sys, stackreel.daemon.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = [f"stackreel.daemon.{name}" for name in ("push", "pyroscope", "triggers", "export.pprof")]
    assert "stackreel.daemon.extras" in loaded
    assert not {*ours, "http.client"} & set(loaded)


def walls(server):
    return [each for each in server.received if each.labels["__name__"] == "wall"]


def wait_until_pushed(server):
    """Up to the present, which is returned in whole seconds."""
    now = time.time_ns() // 1000 // SECOND * SECOND
    wait_until(lambda: any(each.start >= now for each in walls(server)), 60)
    return now


def test_an_outage_and_a_restart_lose_nothing_and_repeat_nothing(tmp_path, targets):
    with pyroscope() as server, running_daemon(tmp_path) as daemon:
        target = targets.start("troubles.py")
        daemon.wait_for(target.pid)
        daemon.configure(f'[push]\nurl = "{server.url}"\ninterval = "1s"')
        daemon.process.send_signal(signal.SIGHUP)
        wait_until_pushed(server)

        server.fail = lambda received: UNAVAILABLE
        wait_until(lambda: "503" in daemon.call("status")["push_problem"], 60)
        assert "cannot push to" in daemon.run("status").stdout
        failed = len(server.attempts)
        wait_until(lambda: len(server.attempts) > failed, 60)
        assert server.attempts[-1] - server.attempts[-2] >= 1
        daemon.stop()
        daemon.start()
        wait_until(lambda: daemon.call("status")["push_problem"], 60)
        server.fail = lambda received: None
        until = wait_until_pushed(server)
        wait_until(lambda: not daemon.call("status")["push_problem"])

        server.answering.clear()
        hung = len(server.attempts)
        wait_until(lambda: len(server.attempts) > hung, 60)
        now = time.time_ns() // 1000
        wait_until(lambda: daemon.query("top")["coverage"]["last"] > now + SECOND, 60)

        sent = [each for each in walls(server) if each.start < until]
        assert all(a.start + a.length <= b.start for a, b in itertools.pairwise(sent))
        stored = daemon.query("top", {"idle": True}, mode="wall", since=sent[0].start, until=until)
        assert sum(each.weights.total() for each in sent) == stored["total"]["time"]
        assert {each.labels["service_name"] for each in sent} == {"troubles"}
        assert daemon.stop() == 0


def test_what_is_too_old_or_refused_does_not_hold_up_the_rest(tmp_path):
    now = time.time_ns() // 1000 // SECOND * SECOND
    with (
        pyroscope() as server,
        running_daemon(tmp_path, f'[push]\nurl = "{server.url}"', start=False) as daemon,
    ):
        (folder := daemon.directory / "0").mkdir(parents=True)
        for minutes, service in [(90, "old"), (40, "bad"), (20, "good")]:
            start = now - minutes * 60 * SECOND
            reel = Reel(start).process({"main": [(100, "work")]}, service)
            reel.save(folder, f"{start}-{start + SECOND}.reel")
        (daemon.directory / "push").write_text(json.dumps([now - 7200 * SECOND]))
        server.fail = lambda each: (
            each.labels["service_name"] == "bad" and (400, {}, {"code": "invalid_argument"})
        )
        daemon.start()
        wait_until(lambda: walls(server), 60)
    assert [(each.labels["service_name"], each.weights.total()) for each in server.received] == [
        ("good", SECOND)
    ] * 2
    log = daemon.log.read_text()
    assert "were not pushed within push.max_age" in log
    assert "a cpu profile of bad is not pushed: 400" in log
