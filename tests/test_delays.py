"""The rules of idleness, stalls, pauses, GIL waits and slow calls, on recordings made to order."""

import random

import pytest
from reels import (
    ASLEEP,
    COLLECTING,
    LOCKED,
    POLLING,
    READING,
    RUNNING,
    SKIPPED,
    START,
    WANTS_GIL,
    Reel,
    ask,
    frames,
)

from stackreel.daemon.query import timeline
from stackreel.daemon.query.states import is_idle
from stackreel.sampler.records import Activity, Frame, State

THREAD = "threading.py@_bootstrap threading.py@Thread.run "
JOB = THREAD + "concurrent/futures/thread.py@_worker concurrent/futures/thread.py@_WorkItem.run "
GET = " queue.py@Queue.get threading.py@Condition.wait"
LOOP = "<module> asyncio/runners.py@Runner.run asyncio/base_events.py@BaseEventLoop._run_once "
SELECT, CALLBACK = LOOP + "selectors.py@EpollSelector.select", LOOP + "asyncio/events.py@Handle._run "
TURNED = RUNNING._replace(turned=True)
WAITING_FOR_WORK = (20, SELECT, POLLING._replace(turned=True))
POOL = THREAD + "concurrent/futures/thread.py@_worker"


@pytest.mark.parametrize(
    ("stack", "state", "idle"),
    [
        (POOL, LOCKED, True),
        (POOL, WANTS_GIL, False),
        (THREAD + "consume" + GET, LOCKED, True),
        (JOB + "handle" + GET, LOCKED, False),
        (THREAD + "handle urllib3/connectionpool.py@_get_conn" + GET, LOCKED, False),
        (JOB + "handle concurrent/futures/_base.py@Future.result threading.py@Condition.wait", LOCKED, False),
        (THREAD + "handle socket.py@SocketIO.readinto", READING, False),
        (THREAD + "handle", LOCKED, False),
        (THREAD + "handle", ASLEEP, False),
        (SELECT, POLLING, True),
        (JOB + "handle " + SELECT, POLLING, False),
        ("<module> threading.py@Thread.join", LOCKED, True),
        (THREAD + "handle threading.py@Thread.join", LOCKED, False),
        ("<module> subprocess.py@run subprocess.py@Popen._try_wait", State(Activity.IO, "wait4"), False),
        ("<module> multiprocessing/pool.py@worker", ASLEEP, False),
        ("", POLLING, True),
        ("[damaged]", POLLING, False),
    ],
)
def test_idleness(stack, state, idle):
    assert is_idle(frames(stack), state) == idle


def test_a_server_outside_site_packages_is_known_too():
    assert is_idle([Frame("Arbiter.sleep", "/srv/vendor/gunicorn/arbiter.py", 5)], READING)


@pytest.fixture
def answer(tmp_path):
    def answer(query, *threads, **selection):
        named = {f"t{number}": steps for number, steps in enumerate(threads)}
        return ask(query, Reel().process(named).save(tmp_path), **selection)

    return answer


def brief(found, *more):
    return [
        (each["start"] - START, each["length"], each["function"], *map(each.get, more))
        for each in found["longest"]
    ]


def test_a_stall_is_one_callback_however_its_stack_moves(answer):
    steps = [
        (90, SELECT, POLLING),
        (5, CALLBACK + "view:1", TURNED),
        (20, CALLBACK + "view:2 lookup:7", ASLEEP),
        (5, CALLBACK + "view:3 json/encoder.py@encode"),
        WAITING_FOR_WORK,
    ]
    found = answer("stalls", steps)
    assert brief(found, "line", "via", "cause", "at_least") == [
        (900_000, 300_000, "lookup", 7, "view", "sleep", False)
    ]


def test_a_loop_that_is_busy_with_short_callbacks_is_not_stalled(answer):
    found = answer("stalls", [WAITING_FOR_WORK, *[(2, CALLBACK + "view", TURNED)] * 100, WAITING_FOR_WORK])
    assert (found["loops"], found["count"]) == (1, 0)


def test_two_samples_make_a_stall_only_where_that_is_no_accident(tmp_path):
    def often(name, *lengths):
        return [step for ticks in lengths for step in ((ticks, CALLBACK + name, TURNED), WAITING_FOR_WORK)]

    steps = [WAITING_FOR_WORK, *often("brief", 1, 1, 1, 2, 1, 1, 2, 3), *often("long", 2, 1, 2)]
    found = ask("stalls", Reel().process({"loop": steps}).save(tmp_path), {"threshold": 25_000})
    assert [each[1:] for each in brief(found)] == [(30_000, "brief"), (20_000, "long"), (20_000, "long")]
    assert [each[1:] for each in brief(found["unsure"])] == [(20_000, "brief")] * 2


def test_skipped_ticks_widen_a_stalls_error(answer):
    steps = [WAITING_FOR_WORK, (4, "", SKIPPED), (10, CALLBACK + "view", TURNED), (3, "", SKIPPED)]
    found = answer("stalls", [*steps, (10, CALLBACK + "view"), WAITING_FOR_WORK])
    assert brief(found, "error") == [(220_000, 250_000, "view", 30_000)]


def test_a_stall_that_goes_on_is_a_lower_bound(answer):
    assert brief(answer("stalls", [WAITING_FOR_WORK, (50, CALLBACK + "view", TURNED)]), "at_least")[0][-1]


def test_uvloop_is_known_by_where_it_idles(answer):
    idle = (20, "<module>:9", State(Activity.IO, "epoll_pwait", turned=True))
    found = answer("stalls", [(30, "<module>:2 load"), idle, (30, "<module>:9 callback", TURNED), idle])
    assert brief(found) == [(500_000, 300_000, "callback")]


def test_a_thread_without_a_loop_has_no_stalls(answer):
    assert answer("stalls", [(100, "work")])["loops"] == 0


def test_gc_tells_one_pause_from_several(answer):
    long = [(95, "load:1"), (12, "load:2 [gc]", COLLECTING), (3, "load:1")]
    short = [(2, "load:3 [gc]", COLLECTING, 1)] * 10
    found = answer("gc", [*long, *short, (70, "load:1")])
    assert (found["gc"], found["cpu"]) == (320_000, 2_000_000)
    assert [(line["line"], line["time"]) for line in found["triggers"]] == [(3, 200_000), (2, 120_000)]
    assert brief(found, "line", "at_least") == [(950_000, 120_000, "load", 2, False)]


def test_a_pause_goes_on_while_it_waits_for_a_cpu(answer):
    collecting, starved = (
        (5, "load:2 [gc]", COLLECTING, 1),
        (20, "load:2", State(Activity.RUNNABLE, gil=True)),
    )
    found = answer("gc", [(5, "load:1"), collecting, starved, collecting, (5, "load:1"), starved])
    assert brief(found, "cause") == [(50_000, 300_000, "load", "gc")]


def test_gil_names_the_holder_of_a_long_wait(answer):
    holder = [(80, "nap", ASLEEP), (50, "crunch:4"), (70, "nap", ASLEEP)]
    sleeper = [(90, "tick", ASLEEP), (40, "tick", WANTS_GIL), (70, "tick", ASLEEP)]
    found = answer("gil", holder, sleeper, sleeper)
    assert found["waited"] == 800_000
    assert [(line["function"], line["waited"]) for line in found["holders"]] == [("crunch", 800_000)]
    (wait,) = found["longest"]
    assert (wait["length"], len(wait["waiters"]), wait["holder"]["thread"], wait["holder"]["line"]) == (
        400_000,
        2,
        "t0",
        4,
    )
    assert answer("gil", holder, sleeper, sleeper, thread="t1")["holders"][0]["waited"] == 400_000


def test_a_gil_wait_goes_on_through_ticks_that_visit_other_threads(answer):
    turns = [(1, "tick", WANTS_GIL), (1, "", SKIPPED)] * 20
    sleeper = [(90, "tick", ASLEEP), *turns, (30, "", SKIPPED), (1, "tick", WANTS_GIL), (9, "tick", ASLEEP)]
    (wait,) = answer("gil", [(170, "crunch")], sleeper)["longest"]
    assert wait["length"] == 390_000


IDLE = (20, POOL, LOCKED)


def test_slow_reports_the_deepest_own_call_once(answer):
    steps = [
        IDLE,
        (2, JOB + "view:1"),
        (3, JOB + "view:2 fetch:5"),
        (30, JOB + "view:2 fetch:6 ssl.py@read", READING),
        IDLE,
    ]
    found = answer("slow", steps)
    assert brief(found, "called", "line", "in_request") == [(220_000, 330_000, "fetch", "fetch", 6, True)]
    assert found["unsure"]["count"] == 0


def test_a_brief_wait_that_comes_twice_is_not_one_call(answer):
    steps = [IDLE, (7, JOB + "query:2", ASLEEP), (3, JOB + "query:2", ASLEEP), IDLE]
    found = answer("slow", steps)
    assert (found["count"], brief(found["unsure"])) == (0, [(200_000, 100_000, "query")])


def test_a_call_that_is_the_whole_life_of_its_thread(answer):
    found = answer("slow", [(50, THREAD + "handle:2")], [(300, THREAD + "serve:2")])
    assert brief(found["unsure"], "at_least") == [(0, 500_000, "handle", True)]


def test_short_calls_in_a_row_do_not_pass_for_a_long_one(answer):
    signs = [(1, "main:1 view:2", RUNNING, 1)] * 50
    no_signs = [(1, "main:1 poll:2", ASLEEP, 2)] * 50
    found = answer("slow", [*signs, (1, "main:1 poll:2", ASLEEP), *no_signs, (5, "main:2")])
    assert found["count"] == 0
    assert brief(found["unsure"]) == [(500_000, 510_000, "poll")]
    assert not found["gevent"]


def test_two_samples_do_not_make_a_call_long(tmp_path):
    def naps(ticks):
        steps = [(1, "main:1"), (ticks, "main:2 nap:5", ASLEEP), (1, "main:1")]
        return ask("slow", Reel().process({"t": steps}).save(tmp_path), {"threshold": 20_000})

    assert (naps(2)["count"], naps(2)["unsure"]["count"], naps(3)["count"]) == (0, 0, 1)


def test_lines_in_order_show_one_call(answer):
    def lines(*numbers):
        return answer("slow", [IDLE, *[(8, JOB + f"view:{number}") for number in numbers], IDLE])

    assert brief(lines(1, 2, 3)) == [(200_000, 240_000, "view")]
    assert (lines(1, 2, 1)["count"], lines(1, 2, 1)["unsure"]["count"]) == (0, 1)


def test_a_long_wait_in_an_endless_loop_is_reported_and_the_loop_is_not(answer):
    found = answer(
        "slow", [(30, "main:1"), (40, "main:2 http/client.py@getresponse", READING), (30, "main:1")]
    )
    assert brief(found, "called") == [(300_000, 400_000, "main", "getresponse")]
    assert found["unsure"]["count"] == 0


@pytest.mark.parametrize("query", ["slow", "stalls"])
def test_passing_over_short_work_changes_no_answer(tmp_path, monkeypatch, query):
    chance = random.Random(1)
    steps = []
    for _ in range(300):
        steps.append((chance.randrange(1, 4), SELECT, POLLING._replace(turned=True)))
        for line in range(chance.randrange(4)):
            steps.append(
                (
                    chance.randrange(1, 9),
                    CALLBACK + f"view:{line + 1}",
                    chance.choice([RUNNING, ASLEEP, SKIPPED]),
                )
            )
    reel = Reel().process({"MainThread": steps}).save(tmp_path)
    skimmed = ask(query, reel, {"limit": 1000})
    monkeypatch.setattr(timeline, "_skim", lambda places, *_: range(len(places)))
    assert ask(query, reel, {"limit": 1000}) == skimmed
    assert skimmed["count"] > 5


def findings(answer):
    return [(each["kind"], each["place"]["function"], each["count"]) for each in answer["findings"]]


def test_why_puts_a_requests_delay_before_a_librarys_and_a_background_sleep(answer):
    request = [
        IDLE,
        (30, JOB + "view fetch", READING),
        IDLE,
        (30, JOB + "view fetch", READING),
        (300, POOL, LOCKED),
    ]
    library = [IDLE, (60, JOB + "ssl.py@read", READING), (320, POOL, LOCKED)]
    heartbeat = [(100, THREAD + "beat", ASLEEP)] * 4
    found = findings(answer("why", request, library, heartbeat))
    assert [(kind, function) for kind, function, _ in found] == [
        ("io", "fetch"),
        ("io", "read"),
        ("sleep", "beat"),
    ]
    assert found[0][2] == 2


def test_why_prefers_what_is_near_the_moment(answer):
    steps = [IDLE, (50, JOB + "early", READING), (2500, POOL, LOCKED), (30, JOB + "late", READING), IDLE]
    assert findings(answer("why", steps))[0][1] == "early"
    assert findings(answer("why", steps, at=START + 25_800_000))[0][1] == "late"


def test_why_leads_with_what_went_on_at_the_moment(answer):
    steps = [IDLE, (200, JOB + "longer", READING), IDLE, (20, JOB + "meant", READING), IDLE]
    assert findings(answer("why", steps, at=START + 2_500_000))[0][1] == "meant"


def test_a_call_with_two_causes_says_so(answer):
    steps = [IDLE, (40, JOB + "save:7", LOCKED), (60, JOB + "save:8", ASLEEP), IDLE]
    assert answer("why", steps)["findings"][0]["after"] == "sleep for 60% of it"


def test_why_finds_many_short_waits_and_a_hot_function(answer):
    queries = [(1, JOB + "view query", READING, 4), (1, JOB + "view render", RUNNING, 4)] * 100
    assert sorted(findings(answer("why", queries))) == [("cpu", "render", 1), ("io", "query", 1)]


def test_a_line_that_is_always_slow_does_not_crowd_out_another(tmp_path):
    steps = [IDLE, (50, JOB + "always", ASLEEP)] * 10 + [IDLE, (20, JOB + "once", READING), IDLE]
    found = ask("slow", Reel().process({"MainThread": steps}).save(tmp_path), {"limit": 2})
    assert ([each["function"] for each in found["longest"]], found["count"]) == (["always", "once"], 11)
