"""`stackreel web`: the server's guards, and the page in Chromium on a file and on a daemon."""

import contextlib
import gzip
import http.client
import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from daemons import refusal, running_daemon
from judges import HOSTILE_NAMES, watched_page
from playwright.sync_api import expect
from reels import ASLEEP, COLLECTING, LOCKED, OFFSET, READING, START, Reel, ask, frames
from support import STACKREEL, Targets, wait_until

from stackreel.config.errors import StackreelError, printable
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.store.chunks import Process
from stackreel.sampler.records import Frame
from stackreel.web.server import Site

GUTTER = 84  # pixels left of the timeline's start


@pytest.fixture(scope="module")
def reel(tmp_path_factory):
    """Twenty seconds: `shop` parses, then renders; it waits for a lock at 4 s and collects at 17 s."""
    main = [
        (1000, "main parse"),
        (700, "main render"),
        (50, "main render [gc]", COLLECTING),
        (250, "main render"),
    ]
    helper = [(400, "nap", ASLEEP), (200, "checkout", LOCKED), (1400, "fetch", READING)]
    made = Reel().process({"main": main, "helper": helper})
    hostile = [Frame(name, name, 1) for name in HOSTILE_NAMES]
    made.process({HOSTILE_NAMES[1]: [(1000, "nap", ASLEEP), (1000, hostile)]}, HOSTILE_NAMES[0], 200)
    key = made.writer.process[Process(100, "shop", "app.py", "3.13.0", 1)]
    stack = made.writer.stack[made.stacks.add(frames("checkout"))]
    span = [START - OFFSET + seconds * SECOND for seconds in (4, 6)]
    waits, holds = [(101, *span, stack, False, False)], [(100, *span, 0, 0, 0, 0)]
    made.record("contention", key, 1, "Lock", HOSTILE_NAMES[1], 5000, waits, holds)
    return made.save(tmp_path_factory.mktemp("web"))


@contextlib.contextmanager
def serving(*arguments):
    with Targets() as targets:
        server = targets.spawn(STACKREEL, "web", *arguments, stderr=subprocess.PIPE)
        server.url = server.stdout.readline().strip()
        assert server.url, server.stderr.read()
        yield server
        server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=60)[1]


@pytest.fixture(scope="module")
def url(reel):
    with serving("--file", reel) as server:
        yield server.url


def get(url, host=None, method="GET"):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request(method, f"{parts.path}?{parts.query}", headers={"Host": host or parts.netloc})
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def test_it_listens_on_loopback_only(url):
    port = f":{urlsplit(url).port:04X}"
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    assert [row[1] for row in rows if row[1].endswith(port) and row[3] == "0A"] == [f"0100007F{port}"]


def test_every_path_needs_the_token_and_a_loopback_host(url):
    root = url.rsplit("/", 2)[0]
    for path in ("", "flame"):
        assert get(url + path)[0] == get(url + path, "localhost:1234")[0] == 200
        for wrong in (f"{root}/", f"{url[:-2]}/", f"{url[:-1]}x/", f"{root}//", f"{root}/%C3%A9/"):
            assert get(wrong + path)[0] == 403
        for host in ("shop.example", "127.0.0.1.shop.example", "localhost.shop.example:80"):
            assert get(url + path, host)[0] == 403
    assert get(url)[2]["Referrer-Policy"] == "no-referrer"


def test_bad_requests_get_a_line_of_plain_text(url):
    assert get(url + "../static/site.js")[0] == get(url + "pyroscope")[0] == 404
    assert get(url + "flame", method="POST")[0] == 501
    questions = [{"selection": {"since": "x"}}, {"options": {"by": 1}}, {"file": "other.reel"}, [], "{"]
    for question in [*questions, {"selection": {"service": HOSTILE_NAMES[1]}}]:
        status, text, headers = get(f"{url}flame?{quote(json.dumps(question))}")
        assert (status, headers.get_content_type(), text.count("\n")) == (400, "text/plain", 0)


def test_the_command_says_why_it_cannot_start(reel, tmp_path):
    assert "no daemon listens" in refusal("web", "--socket", tmp_path / "none")
    assert "not a Stackreel recording" in refusal("web", "--file", __file__)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another with --port" in refusal(
            "web", "--file", reel, "--port", taken.getsockname()[1]
        )


def test_a_query_ends_when_the_browser_leaves(reel, monkeypatch):
    begun, ended = threading.Event(), threading.Event()

    def endless(name, paths, selection, options, progress):
        begun.set()
        with pytest.raises(ConnectionError):
            wait_until(lambda: progress(0, 1))
        ended.set()
        progress(0, 1)

    monkeypatch.setattr("stackreel.web.server.execute", endless)
    with Site(0, str(reel), None, "") as site:
        with contextlib.closing(http.client.HTTPConnection(*site.server_address)) as connection:
            connection.request("GET", f"/{site.token}/flame")
            site.handle_request()
            assert begun.wait(60) and not ended.is_set()
        assert ended.wait(60)


def test_lanes_keep_short_work_visible(tmp_path):
    pool = "threading.py@run concurrent/futures/thread.py@_worker"
    reel = Reel().process({"pool": [(52, pool, LOCKED), (2, "job:7"), (46, pool, LOCKED)]}).save(tmp_path)
    answer = ask("lanes", reel, {"points": 10})
    cells = answer["lanes"][0]["cells"]
    assert cells == [[0, 5, "idle", 0, 1], [5, 1, "python", 1, 0.2], [6, 4, "idle", 0, 1]]
    assert answer["stacks"][1] == ["job  app.py:7"]
    with pytest.raises(StackreelError, match="at most an hour"):
        ask("lanes", reel, since=START, until=START + 3601 * SECOND)


@pytest.fixture
def page(browser, url):
    with watched_page(browser, url) as opened:
        opened.goto(url + "#service=shop")
        settle(opened)
        yield opened


def settle(page):
    page.wait_for_selector("#overview[aria-busy=false]")
    page.evaluate("new Promise((painted) => requestAnimationFrame(() => requestAnimationFrame(painted)))")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    settle(page)


def move_to(page, seconds, down=90):
    box = page.locator("#timeline canvas").bounding_box()
    page.mouse.move(box["x"] + GUTTER + (box["width"] - GUTTER) * seconds / 20, box["y"] + down, steps=2)


def drag(page, start, end, down=90):
    move_to(page, start, down)
    page.mouse.down()
    move_to(page, end, down)
    page.mouse.up()
    settle(page)


def tooltip(page):
    return page.get_by_role("tooltip").locator("*").all_text_contents()


def box_at(page, view, across, row):
    box = page.locator(f"#{view} canvas").bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + (row + 0.5) * 20)
    return tooltip(page)


def names(page):
    return page.locator("tbody:visible td.name").evaluate_all("(all) => all.map((td) => td.firstChild.data)")


def state(page):
    return {key: value for key, (value,) in parse_qs(urlsplit(page.url).fragment).items()}


def test_dragging_selects_and_the_url_holds_the_view(page):
    assert [box_at(page, "flame", across, 2)[0] for across in (0.2, 0.8)] == ["render", "parse"]
    drag(page, 8, 2)
    expect(page.locator("#range")).to_contain_text("00:00:0")
    assert [box_at(page, "flame", across, 2)[0] for across in (0.2, 0.8)] == ["parse", "parse"]
    page.get_by_role("searchbox").fill("pars")
    press(page, "Table")
    press(page, "Wall")
    assert set(names(page)) == {"main", "parse", "nap", "checkout", "fetch"}
    assert set(state(page)) == {"service", "range", "view", "mode", "search"}

    page.reload()
    settle(page)
    assert "render" not in names(page) and "checkout" in names(page)
    page.go_back()
    page.go_back()
    expect(page.locator("#flame output")).to_have_text("100.0% in 1 place")


def test_the_timeline_has_rates_and_its_marks_select_themselves(page):
    move_to(page, 4.5)
    assert tooltip(page) == ["00:00:04", "CPU         1.00 cores", "lock        1.00 threads"]
    move_to(page, 17.2, down=35)
    assert tooltip(page)[0] == "gc, 500 ms at 00:00:17.0"
    move_to(page, 5, down=21)
    assert tooltip(page)[:2] == ["lock, 2 s at 00:00:04.0", f"{HOSTILE_NAMES[1]}, held by main"]
    drag(page, 5, 5, down=21)
    assert state(page)["range"] == "2023-11-15T00:00:03.800Z..2023-11-15T00:00:06.200Z"
    assert box_at(page, "flame", 0.7, 2)[::2] == ["[waiting for a lock]", "self  2 s  (41.7%)"]

    press(page, "Zoom in")
    assert "range" not in state(page)
    expect(page.locator("#range")).to_contain_text("00:00:03.8 – 00:00:06.2")  # noqa: RUF001
    press(page, "Zoom out")
    assert "window" not in state(page)


def test_a_lane_shows_the_stack_and_leads_to_its_thread(page):
    press(page, "Threads")
    found = box_at(page, "lanes", 0.41, 2)
    assert found[0] == "helper  (pid 100, thread 101)"
    assert found[1:] == ["lock, 2 s from 00:00:04.00", "  checkout  app.py:1"]
    page.mouse.down()
    page.mouse.up()
    settle(page)
    assert box_at(page, "flame", 0.3, 1)[::2] == ["fetch", "total 14 s  (70.0%)"]
    press(page, "thread 101 ×")  # noqa: RUF001
    assert "thread" not in state(page)


def test_diff_compares_the_halves_or_two_ranges(page):
    press(page, "Diff")
    assert names(page)[:2] == ["main > parse", "main > render"]
    assert box_at(page, "diff", 0.9, 2)[::2] == ["parse", "1.00 → 0.000 cores  (−1.00)"]  # noqa: RUF001
    drag(page, 6, 9)
    page.keyboard.down("Shift")
    drag(page, 1, 2.5)
    assert {"range", "baseline"} <= set(state(page))
    expect(page.locator("#changes")).to_have_text("No function differs by more than sampling noise.")


def test_the_selection_can_be_downloaded(page):
    with page.expect_download() as started:
        page.get_by_label("Export").select_option("pprof")
    assert started.value.suggested_filename == "shop-2023-11-15T000000Z.pb.gz"
    profile = gzip.decompress(started.value.path().read_bytes())
    assert b"render" in profile and b"harmed" not in profile


def test_names_stay_text_in_every_view(page):
    page.get_by_label("Service").select_option(HOSTILE_NAMES[0])
    settle(page)
    shown = list(map(printable, HOSTILE_NAMES))
    assert [box_at(page, "flame", 0.5, row)[0] for row in range(1, 5)] == shown
    press(page, "Table")
    assert set(names(page)) == set(shown)
    press(page, "Threads")
    assert HOSTILE_NAMES[1] in box_at(page, "lanes", 0.9, 1)[0]
    press(page, "Diff")
    assert [name.split(" > ") for name in names(page)] == [shown[-2:]]


def test_a_wrong_address_gets_a_message_or_the_default(page, url):
    page.goto(f"{url}#service={quote(HOSTILE_NAMES[1])}")
    expect(page.get_by_role("alert")).to_contain_text(f"no service '{HOSTILE_NAMES[1]}' was recorded")
    page.goto(f"{url}#window=2020-01-01..2020-01-02")
    expect(page.get_by_role("alert")).to_contain_text("nothing was recorded")
    page.goto(f"{url}#view=constructor&window=toString&range=x..y&mode=x&zoom=!")
    settle(page)
    expect(page.locator("#summary")).to_contain_text("30 s, 1.50 cores")


def test_a_selection_on_the_command_line_is_the_first_view(browser, reel):
    with serving("shop", "--file", reel, "--since", "5s", "--mode", "wall") as server:
        assert server.url.endswith(
            "#service=shop&mode=wall&window=2023-11-15T00:00:15.000Z..2023-11-15T00:00:20.000Z"
        )
        with watched_page(browser, server.url.partition("#")[0]) as page:
            page.goto(server.url)
            expect(page.locator("#summary")).to_contain_text("10 s, 2.00 s/s")


def test_a_running_daemon_is_browsed_and_opens_no_port(browser, tmp_path, targets):
    with running_daemon(tmp_path) as daemon:
        target = targets.start("troubles.py")
        daemon.wait_for(target.pid)
        print("burn", file=target.stdin, flush=True)
        wait_until(lambda: "burn" in daemon.query("folded", pids=[target.pid])["text"])
        with serving("--socket", daemon.socket) as server, watched_page(browser, server.url) as page:
            page.goto(server.url + "#view=table")
            page.get_by_label("Service").select_option("troubles")
            expect(page.locator("tbody")).to_contain_text("burn")
            drag(page, 1, 19)
            assert ".." in state(page)["window"]
            press(page, "Refresh")
            assert state(page) == {"service": "troubles", "view": "table"}

            held = {
                os.path.basename(os.path.realpath(link))
                for link in Path(f"/proc/{daemon.process.pid}/fd").iterdir()
            }
            assert any(name.startswith("socket:[") for name in held)
            tcp = (
                row.split()
                for table in Path("/proc/net").glob("tcp*")
                for row in table.read_text().splitlines()
            )
            assert not held & {f"socket:[{row[9]}]" for row in tcp}
            daemon.stop()
            press(page, "1h")
            expect(page.get_by_role("alert")).to_contain_text("no daemon listens")
