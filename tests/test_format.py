"""Every release opens format 1. The fixture is a real recording of fixtures/kiosk.py; never make it anew."""

import pytest
from reels import ask, folded
from support import ROOT

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1.reel"
THREAD = (
    "Thread._bootstrap (/usr/lib/python3.11/threading.py:995);"
    "Thread._bootstrap_inner (/usr/lib/python3.11/threading.py:1038);"
    "Thread.run (/usr/lib/python3.11/threading.py:975);"
)


def pick(found, *names):
    return tuple(found[name] for name in names)


def test_all_of_it_is_read():
    answer = ask("top", FORMAT_1)
    coverage = answer["coverage"]
    assert pick(coverage, "first", "last", "interval") == (1798883587959436, 1798883591939436, 20_000)
    assert pick(coverage, "services", "exited", "share", "damaged", "gaps") == (["kiosk"], 1, 1, False, [])
    assert pick(answer["total"], "cpu", "lock", "sleep", "runnable") == (268_030, 600_000, 980_000, 1_511_970)


@pytest.mark.parametrize(
    ("thread", "expected"),
    [
        ("cashier", {"count_cash (/srv/kiosk.py:12)": 800_000}),
        ("customer", {"pay (/srv/kiosk.py:16)": 200_000, "pay (/srv/kiosk.py:17)": 600_000}),
    ],
)
def test_stacks(thread, expected):
    assert folded(FORMAT_1, thread=thread, mode="wall") == {THREAD + leaf: n for leaf, n in expected.items()}


def test_locks():
    (episode,) = ask("locks", FORMAT_1)["episodes"]
    assert pick(episode, "lock", "kind", "start", "waited") == (
        "TILL_LOCK",
        "Lock",
        1798883589619436,
        600_000,
    )
    holder = episode["holder"]
    assert (holder["thread"], holder["took"]["line"], holder["doing"]["line"]) == ("cashier", 11, 12)


def test_tasks():
    (group,) = ask("tasks", FORMAT_1)["groups"]
    assert pick(group, "function", "line", "awaits", "count") == ("wait_for_order", 28, "Event", 3)


def test_stalls():
    (stall,) = ask("stalls", FORMAT_1)["longest"]
    assert pick(stall, "function", "line", "task", "length") == ("add_up", 23, "main()", 1_320_000)
