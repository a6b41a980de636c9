"""`diff`: what is matched, what counts as noise, and the command."""

import json
import random

import pytest
from daemons import refusal, running_daemon, stackreel
from judges import HOSTILE_NAMES, is_text
from reels import ASLEEP, LIBRARY, LOCKED, START, TICKS, Reel, ask
from support import wait_until

from stackreel.config.errors import printable
from stackreel.daemon.query.diff import compare
from stackreel.daemon.query.releases import match_files
from stackreel.daemon.query.selection import SECOND
from stackreel.sampler.records import Frame


def working(shares, seconds=10, **options):
    """One thread that spends exactly these percentages in those stacks, and sleeps for the rest."""
    steps = [(ticks, stack) for stack, ticks in (shares.items() if isinstance(shares, dict) else shares)]
    steps.append((TICKS - sum(ticks for ticks, _ in steps), "main nap", ASLEEP))
    return Reel().process({"main": steps * seconds}, **options)


def diff(folder, before, after, **selection):
    sides = [ask("diff_side", reel.save(folder), **selection) for reel in (before, after)]
    return compare(*sides)


def changes(answer):
    return {row["function"]: round(row["change"], 3) for row in answer["functions"]}


def test_rates_are_compared_whatever_the_lengths(tmp_path):
    before = working({"main parse": 10, "main render": 30, "main old": 20}, seconds=30)
    after = working({"main parse": 45, "main render": 30, "main new": 15}, seconds=5)
    answer = diff(tmp_path, before, after)
    assert list(changes(answer).items()) == [("parse", 0.35), ("old", -0.2), ("new", 0.15)]
    assert (answer["before"]["total"], answer["after"]["total"], answer["unit"]) == (0.6, 0.9, "cores")


def test_time_in_which_nothing_was_recorded_does_not_lower_the_rate(tmp_path):
    later = Reel(START + 600 * SECOND).process({"main": [(10 * TICKS, "main work")]}, pid=101)
    (tmp_path / "both.reel").write_bytes(working({"main work": 100}).data() + later.data())
    side = ask("diff_side", tmp_path / "both.reel")
    assert compare(side, side)["after"]["total"] == 1


def test_functions_match_across_lines_and_releases(tmp_path):
    def release(folder, line, python, slow):
        main = Frame("main", f"{folder}/shop/app.py", line, line - 1)
        view = Frame("index", f"{folder}/shop/views.py", line + 7, line)
        dumps = Frame("dumps", f"/opt/{python}/site-packages/orjson/__init__.py", line, 1)
        return working([([main, view], 20), ([main, view, dumps], slow)])

    answer = diff(tmp_path, release("/srv/blue", 10, "a", 10), release("/srv/green", 90, "b", 50))
    assert [(row["via"], row["function"], row["line"], row["change"]) for row in answer["functions"]] == [
        ("main", "index", 97, 0.4),
        ("index", "dumps", 90, 0.4),
    ]
    assert answer["graph"]["depth"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("/r/20270101/a/v.py", "/r/20270202/a/v.py", True),
        ("/r/3f9a1c2/a/v.py /r/run.py", "/r/e07bb4d/a/v.py /r/run.py", True),
        ("/srv/blue/v.py", "/home/me/checkout/v.py", True),
        ("v.py", "/app/v.py", True),
        ("/app/shop/v.py /app/main.py", "/app/admin/v.py /app/main.py", False),
        ("/app/api/v1/v.py /app/api/v2/x.py", "/app/api/v2/v.py", False),
        ("/r/1/shop/v.py /r/1/admin/x.py", "/r/2/admin/v.py /r/2/shop/x.py", False),
        ("/r/1/v.py", "/r/2/w.py", False),
    ],
)
def test_which_files_are_the_same(before, after, same):
    sides = [before.split()], [after.split()]
    old, new = sides[0][0][0], sides[1][0][0]
    assert (match_files([("index", new), ("index", old)], sides).get(old) == new) == same


def test_two_programs_that_run_side_by_side_stay_apart():
    side = [["/srv/shop/app.py"], ["/srv/feed/app.py"]]
    assert match_files([("main", files[0]) for files in side], [side, side]) == {}


def drawn(chance, weights, seconds):
    stacks = chance.choices(list(weights), list(weights.values()), k=seconds * TICKS)
    return Reel().process({"main": [(1, stack) for stack in stacks]})


def test_noise_is_left_out_and_a_real_change_is_not(tmp_path):
    chance = random.Random(1)
    usual = {f"main f{number}": 1 / number for number in range(1, 60)}
    slower = usual | {"main f10": 0.6}
    alarms = sum(
        bool(diff(tmp_path, drawn(chance, usual, 10), drawn(chance, usual, seconds))["functions"])
        for seconds in [1, 10] * 20
    )
    assert alarms <= 1
    for _ in range(5):
        assert "f10" in changes(diff(tmp_path, drawn(chance, usual, 20), drawn(chance, slower, 20)))


def test_a_change_spread_over_many_callees_is_charged_to_their_caller(tmp_path):
    after = working({f"main export part{number}": 1 for number in range(40)}, seconds=3)
    (row,) = diff(tmp_path, working({"main export": 1}, seconds=3), after)["functions"]
    assert (row["function"], row["with_callees"], row["change"]) == ("export", True, 0.39)


def test_recursion_counts_once(tmp_path):
    after = working({"main walk " + "walk " * (n % 3) + f"leaf{n}": 1 for n in range(40)}, seconds=3)
    assert changes(diff(tmp_path, working({}, seconds=3), after)) == {"walk": 0.4}


def test_wall_mode_compares_waits_and_hides_idleness(tmp_path):
    pool = "threading.py@run concurrent/futures/thread.py@_worker"
    before = Reel().process({"a": [(1000, pool, LOCKED)]})
    after = Reel().process({"a": [(600, pool, LOCKED), (400, "checkout", LOCKED)]})
    answer = diff(tmp_path, before, after, mode="wall")
    assert (changes(answer), answer["unit"]) == ({"checkout": 0.4}, "s/s")


@pytest.fixture
def files(tmp_path):
    hostile = [Frame(HOSTILE_NAMES[3], "/srv/app.py", 4), Frame("loads", f"{LIBRARY}json/__init__.py", 9)]
    before = working({"main parse:7": 40}).save(tmp_path, "before.reel")
    return before, working([("main parse:8", 10), (hostile, 50)]).save(tmp_path, "after.reel")


def test_the_command_compares_files(files):
    text = stackreel("diff", "shop", "--before", files[0], "--after", files[1]).stdout
    assert is_text(text)
    assert "CPU time: 0.400 to 0.600 cores (+0.200)" in text
    assert [" ".join(line.split()) for line in text.splitlines()[-4:]] == [
        f"+0.500 0.000 0.500 {printable(HOSTILE_NAMES[3])} app.py:4",
        "-0.300 0.400 0.100 main > parse app.py:8",
        "libraries and the rest, also counted in the code that called them:",
        f"+0.500 0.000 0.500 {printable(HOSTILE_NAMES[3])} > loads json/__init__.py:9",
    ]
    same = stackreel("diff", "--before", files[0], "--after", files[0]).stdout
    assert "(within noise)" in same
    assert "no function differs" in same


def test_the_command_compares_ranges_of_a_file(tmp_path):
    reel = Reel().process({"main": [(500, "main a"), (500, "main b")]}).save(tmp_path)
    arguments = "--file", reel, "--before", "00:00:00Z..00:00:05Z", "--after", "4s.."
    assert changes(json.loads(stackreel("diff", *arguments, "--json").stdout)) == {"a": -1, "b": 1}


RELEASE = """
import time
{padding}
def price():
    end = time.monotonic() + 0.02
    while {slow} and time.monotonic() < end:
        pass
print(flush=True)
while True:
    price()
    time.sleep(0.02)
"""


def test_the_command_compares_traces_of_two_real_releases(tmp_path, targets):
    with running_daemon(tmp_path) as daemon:
        for number, name in enumerate(["old", "new"]):
            (script := tmp_path / "releases" / str(number) / "shop.py").parent.mkdir(parents=True)
            script.write_text(RELEASE.format(padding="\n" * 10 * number, slow=number))
            target = targets.start(script)
            daemon.wait_for(target.pid)
            daemon.call("trace_start", name=name, duration=2, rate=200, selection={"pids": [target.pid]})
            wait_until(lambda: not daemon.call("trace_list")[-1]["running"])
            target.kill()
        arguments = "diff", "--before", "old", "--after", "new", "--mode", "wall"
        answer = daemon.json(*arguments)
        assert "--after: there is no trace" in daemon.run(*arguments, "--after", "none", status=1).stderr
    rows = {row["function"]: row for row in answer["functions"]}
    assert rows["price"]["change"] > 0.2
    assert all("/releases/1/" in row["file"] for row in rows.values() if row["origin"] == "own")


def test_the_command_names_the_side_that_is_wrong(files):
    before = "--before", files[0]
    assert "--before: no service 'feed'" in refusal("diff", "feed", *before, "--after", files[1])
    assert "--after: gone.reel" in refusal("diff", *before, "--after", "gone.reel")
    for bad in ("07:00", "..07:00", "soon..later", ""):
        assert "--after: expected a" in stackreel("diff", *before, "--after", bad, status=2).stderr
    overwriting = stackreel("diff", *before, "--after", files[1], "-o", files[1], status=2)
    assert "would overwrite the recording" in overwriting.stderr
