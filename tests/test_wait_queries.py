"""`locks`, `hang` and `tasks` on recordings made to order."""

import pytest
from daemons import stackreel
from reels import ASLEEP, LOCKED, OFFSET, READING, RUNNING, SECOND, START, Reel, ask, frames

from stackreel.daemon.store.chunks import Process
from stackreel.sampler.wait_records import UNKNOWN_HOLDER, WaitKind

THREADS = {name: [(3000, "main:1", ASLEEP)] for name in ("first", "second", "holder")}
FIRST, SECOND_THREAD, HOLDER = 100, 101, 102


def at(seconds):
    return START - OFFSET + round(seconds * SECOND)


class Made(Reel):
    def __init__(self, threads=THREADS, python="3.13.0"):
        super().__init__()
        self.process(threads, python=python)
        self.key = self.writer.process[Process(100, "shop", "app.py", python, 1)]

    def stack(self, text):
        return self.writer.stack[self.stacks.add(frames(text))]

    def contention(self, waits, holds, lock=1):
        waits = [(tid, at(a), at(b), self.stack("pay:9"), False, going) for tid, a, b, going in waits]
        place = (self.stack("refresh:4"), self.stack("refresh:5"), self.writer.state[READING])
        holds = [(tid, at(a), at(b), *(place if tid else (0, 0, 0)), 0) for tid, a, b in holds]
        return self.record(WaitKind.CONTENTION, self.key, lock, "Lock", f"LOCK_{lock}", 10_000, waits, holds)

    def tasks(self, seconds, count, awaits="Event.wait"):
        group = (self.stack(f"serve:3 asyncio/locks.py@{awaits}:2"), "Future", count, at(1), "Task-1")
        return self.record(WaitKind.TASKS, self.key, at(seconds), count, [group])


def spans(answer):
    return [
        ((e["start"] - START) / SECOND, (e["end"] - START) / SECOND, e["waiters"]) for e in answer["episodes"]
    ]


def test_waits_that_overlap_make_one_episode_across_drains(tmp_path):
    reel = Made()
    reel.contention([(FIRST, 0.5, 1, True)], [(HOLDER, 0.6, 1)])
    reel.contention([(FIRST, 0.5, 1.5, False), (SECOND_THREAD, 1.2, 2, True)], [(HOLDER, 0.6, 2)])
    reel.contention([(SECOND_THREAD, 1.2, 2.25, False), (FIRST, 2.5, 2.75, False)], [(HOLDER, 0.6, 2.2)])
    file = reel.save(tmp_path)

    answer = ask("locks", file)
    assert spans(answer) == [(0.5, 2.25, 2), (2.5, 2.75, 1)]
    assert answer["episodes"][0]["waited"] == 2_050_000
    assert [episode["holder"] and episode["holder"]["thread"] for episode in answer["episodes"]] == [
        "holder",
        None,
    ]
    assert spans(ask("locks", file, at=START + 2_600_000))[0] == (2.5, 2.75, 1)
    assert spans(ask("locks", file, {"threshold": SECOND})) == [(0.5, 2.25, 2)]
    assert spans(ask("locks", file, thread="second")) == [(1.2, 2.25, 1)]
    assert spans(ask("locks", file, since=START + 3 * SECOND)) == []
    assert [(mark["kind"], mark["text"]) for mark in ask("series", file)["marks"]] == [
        ("lock", "LOCK_1, held by holder"),
        ("lock", "LOCK_1, held by unknown"),
    ]


def test_a_brief_known_holder_is_not_blamed_for_an_unknown_one(tmp_path):
    reel = Made().contention([(FIRST, 1, 5, False)], [(HOLDER, 1, 1.1), (UNKNOWN_HOLDER, 1.2, 4.9)])
    (episode,) = ask("locks", reel.save(tmp_path))["episodes"]
    assert episode["holder"] is episode["waits"][0]["holder"] is None


def test_stuck_means_one_wait_or_unchanging_work(tmp_path):
    threads = {
        "blocked": [(3000, "fetch:7", READING)],
        "spinning": [(1500, "match:3", RUNNING), (1500, "other:1", ASLEEP)],
        "polling": [(100, "poll:2", ASLEEP)] * 30,
        "working": [(10, "step:1", RUNNING), (10, "step:2", RUNNING)] * 150,
        "idle": [(3000, "concurrent/futures/thread.py@_worker:1", LOCKED)],
        "dry": [(3000, "borrow:3 queue.py@Queue.get threading.py@Condition.wait", LOCKED)],
    }
    stuck = ask("hang", Made(threads).save(tmp_path))["stuck"]
    assert [(each["threads"], each["function"], each["ongoing"], each["routine"]) for each in stuck] == [
        (["blocked"], "fetch", True, False),
        (["spinning"], "match", False, False),
        (["dry"], "borrow", True, True),
        (["spinning"], "other", True, True),
    ]


def test_threads_on_one_line_are_stuck_on_their_own_locks(tmp_path):
    reel = Made(THREADS | {name: [(3000, "pay:9", LOCKED)] for name in ("first", "second")})
    reel.contention([(FIRST, 0, 30, True)], [(HOLDER, 0, 30)], lock=1)
    file = reel.contention([(SECOND_THREAD, 0, 30, True)], [(UNKNOWN_HOLDER, 0, 30)], lock=2).save(tmp_path)
    stuck = [each for each in ask("hang", file)["stuck"] if each["contention"]]
    assert sorted((each["threads"], each["lock"], bool(each["holder"])) for each in stuck) == [
        (["first"], "LOCK_1", True),
        (["second"], "LOCK_2", False),
    ]
    assert "no deadlock is proved, but there may be one" in stackreel("hang", "--file", file).stdout


def test_why_names_the_condition_that_a_request_waits_for(tmp_path):
    waiting = "flask/app.py@wsgi_app view borrow:4 threading.py@Condition.wait"
    reel = Made({"request": [(9, "main"), (50, waiting, LOCKED), (9, "main")]})
    reel.record(WaitKind.WAIT_SITES, reel.key, [(reel.stack(waiting), "Semaphore", "Pool.slots")])
    found = ask("why", reel.save(tmp_path))["findings"][0]
    assert (found["kind"], found["after"]) == ("wait", "waiting for Semaphore Pool.slots")


def test_why_finds_tasks_that_queued_earlier_in_the_range(tmp_path):
    file = (
        Made().tasks(1, 2, "Semaphore.acquire").tasks(11, 8, "Semaphore.acquire").tasks(21, 1).save(tmp_path)
    )
    found = ask("why", file)["findings"][0]
    assert (found["before"], found["after"]) == ("8 tasks in", "queued for a Semaphore")
    assert found["start"] == START + 11 * SECOND
    assert ask("hang", file, at=START + 11 * SECOND)["queued_tasks"] == 8


def test_tasks_that_were_made_at_once_do_not_grow(tmp_path):
    reel = Made().tasks(1, 1, "Semaphore.acquire").tasks(11, 40).tasks(21, 40)
    file = reel.save(tmp_path)
    assert ask("tasks", file)["groups"][0]["growth"] == 0
    assert ask("tasks", file, until=START + 12 * SECOND)["groups"][0]["growth"] == pytest.approx(4)


@pytest.mark.parametrize(("sightings", "status"), [([(2, 9)], 0), ([(2, 30)], 3), ([(2, 9), (12, 30)], 3)])
def test_a_cycle_that_the_process_outlived_is_no_deadlock(tmp_path, sightings, status):
    reel = Made(THREADS | {"first": [(3000, "pay:9", LOCKED)]})
    cycle = [(FIRST, reel.stack("pay:9"), "Lock", "SIGNAL", FIRST, 0)]
    for span in sightings:
        reel.record(WaitKind.DEADLOCK, reel.key, *map(at, span), cycle, [])
    text = stackreel("hang", "--file", reel.save(tmp_path), status=status).stdout
    assert ("the process went on" in text, "DEADLOCK" in text) == (not status, bool(status))


def test_tasks_at_a_past_moment(tmp_path):
    file = Made().tasks(1, 10).tasks(11, 30).tasks(21, 50).tasks(21, 50).save(tmp_path)
    for selection, count, age in (({}, 50, 20), ({"at": START + 12 * SECOND}, 30, 10)):
        (group,) = ask("tasks", file, **selection)["groups"]
        assert (group["count"], group["age"], group["awaits"]) == (count, age * SECOND, "Event")
        assert group["growth"] == pytest.approx(2)


@pytest.mark.parametrize("command", ["locks", "hang", "tasks"])
def test_an_old_version_is_not_passed_as_healthy(tmp_path, command):
    file = Made(python="3.10.4").save(tmp_path)
    assert "in pid 100: that needs CPython 3.11" in stackreel(command, "--file", file).stdout
