"""The views of a recording, on recordings whose every number is known."""

import pytest
from reels import (
    ASLEEP,
    COLLECTING,
    LOCKED,
    OFFSET,
    READING,
    RUNNING,
    SKIPPED,
    START,
    WANTS_GIL,
    Reel,
    ask,
    folded,
    frames,
    random_steps,
)

from stackreel.config.errors import StackreelError
from stackreel.daemon.query.selection import SECOND
from stackreel.sampler.records import Activity, Frame, Kind, State

WORK, NAP = "main (/srv/app.py:1);work (/srv/app.py:5)", "main (/srv/app.py:2)"
HALF_BUSY = {"MainThread": [(50, "main:1 work:5"), (50, "main:2", ASLEEP)]}


def test_each_mode_counts_its_own_runs(tmp_path):
    steps = [
        (10, "a"),
        (20, "b", State(Activity.NATIVE)),
        (30, "c", ASLEEP, None, 500),
        (15, "d", State(Activity.RUNNABLE, gil=True)),
        (25, "e", SKIPPED),
    ]
    reel = Reel().process({"MainThread": steps}).save(tmp_path)

    def by_name(mode):
        return {stack[0]: weight for stack, weight in folded(reel, mode=mode).items()}

    assert by_name("cpu") == {"a": 100_000, "b": 200_000}
    assert by_name("gil") == {"a": 100_000, "d": 150_000}
    assert by_name("wall") == {"a": 100_000, "b": 200_000, "c": 300_500, "d": 150_000}


def test_cpu_beyond_the_kernels_count_was_waiting_for_a_cpu(tmp_path):
    reel = Reel().process(HALF_BUSY, cpu_share=0.6).save(tmp_path)
    assert folded(reel) == {WORK: 300_000}
    assert folded(reel, mode="wall") == {WORK: 500_000, NAP: 500_000}
    assert ask("top", reel)["total"]["runnable"] == 200_000


def test_cpu_that_no_sample_explains_is_shown(tmp_path):
    reel = Reel().process(HALF_BUSY, cpu_share=1.2, native={"blas": 70_000}).save(tmp_path)
    assert folded(reel) == {WORK: 500_000, "[unsampled]": 100_000, "[native thread blas]": 70_000}


def test_a_range_is_cut_to_the_tick(tmp_path):
    reel = Reel().process(HALF_BUSY).save(tmp_path)
    assert folded(reel, since=START + 400_000, until=START + 700_000, mode="wall") == {
        WORK: 100_000,
        NAP: 200_000,
    }


@pytest.mark.parametrize("cut", [1, 333_333, SECOND, 2_995_000, 4_000_001])
def test_adjoining_ranges_add_up(tmp_path, cut):
    threads = {f"t{n}": random_steps(n, 5) for n in range(3)}
    reel = Reel().process(threads, missed=[0, 2, 40, 3]).save(tmp_path)
    whole = ask("top", reel, {"idle": True}, mode="wall")["total"]
    parts = [
        ask("top", reel, {"idle": True}, mode="wall", **{edge: START + cut})["total"]
        for edge in ("since", "until")
    ]
    for column in ("time", "lock", "io", "sleep", "gil"):
        assert sum(part[column] for part in parts) == whole[column] > 0


@pytest.fixture
def two_services(tmp_path):
    reel = Reel().process(
        {"MainThread": [(200, "sell")], "pool-1": [(200, "pack")], "pool-2": [(200, "ship")]}
    )
    return reel.process({"MainThread": [(200, "classified_function")]}, "payroll", 200).save(tmp_path)


@pytest.mark.parametrize(
    ("selection", "names"),
    [
        ({"service": "shop"}, {"sell", "pack", "ship"}),
        ({"service": "pay*"}, {"classified_function"}),
        ({"pids": (200,)}, {"classified_function"}),
        ({"thread": "pool-*"}, {"pack", "ship"}),
        ({"thread": "102"}, {"ship"}),
    ],
)
def test_selecting(two_services, selection, names):
    assert {stack.split()[0] for stack in folded(two_services, **selection)} == names


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"service": "shpo"}, "no service 'shpo' was recorded; choose from payroll, shop"),
        ({"pids": (7,)}, "no pid 7 was recorded"),
        ({"thread": "nope"}, "no thread is named 'nope'.*top --by thread"),
        (
            {"since": START + 60 * SECOND},
            "nothing was recorded since .*set --since and --until to a time from",
        ),
        ({"since": START + 9, "until": START}, "ends before it begins"),
    ],
)
@pytest.mark.parametrize("query", ["top", "dump", "reel", "stalls", "slow", "gc", "gil", "series", "why"])
def test_an_empty_selection_names_the_remedy(two_services, query, selection, message):
    with pytest.raises(StackreelError, match=message):
        ask(query, two_services, **selection)


def test_a_wrong_option_is_named(two_services):
    with pytest.raises(StackreelError, match="option 'by' of top is wrong"):
        ask("top", two_services, {"by": "colour"})
    with pytest.raises(StackreelError, match="top has no option 'colour'; it has by, "):
        ask("top", two_services, {"colour": 1})


def test_an_exported_reel_holds_only_what_was_selected(tmp_path, two_services):
    import zstandard

    selection = {"service": "shop", "thread": "pool-1", "since": START + 250_000, "until": START + 1_500_000}
    excerpt = tmp_path / "excerpt.reel"
    excerpt.write_bytes(ask("reel", two_services, **selection)["data"])
    assert folded(excerpt) == folded(two_services, **selection) == {"pack (/srv/app.py:1)": 1_250_000}
    with zstandard.open(excerpt) as file:
        raw = file.read()
    assert b"pack" in raw
    assert [name for name in (b"classified", b"payroll", b"sell", b"ship", b"pool-2") if name in raw] == []


def test_gaps_and_missed_ticks_are_stated(tmp_path):
    reel = Reel().record(Kind.GAP, None, START - OFFSET - 5 * SECOND, START - OFFSET, "the disk was full")
    reel.process({"MainThread": [(75, "work")]}, missed=[10, 25])
    coverage = ask("top", reel.save(tmp_path))["coverage"]
    assert coverage["share"] == 0.75
    assert coverage["gaps"] == [{"start": START - 5 * SECOND, "end": START, "reason": "the disk was full"}]


def test_a_long_time_without_ticks_is_a_gap(tmp_path):
    reel = Reel().process({"MainThread": [(20, "work")]}, missed=[10, 80]).save(tmp_path)
    (gap,) = ask("top", reel)["coverage"]["gaps"]
    assert gap == {"start": START + 100_000, "end": START + 900_000, "reason": "not sampled"}


def test_folded_names_cannot_forge_frames_or_counts(tmp_path):
    stack = [Frame("a;b\n\x1b[2J", "/x;y.py", 1, 1), Frame("odd 5")]
    reel = Reel().process({"MainThread": [(1, stack)]}).save(tmp_path)
    assert ask("folded", reel)["text"] == "a:b??[2J (/x:y.py:1);[odd 5] 10000\n"


@pytest.fixture
def shop(tmp_path):
    steps = [
        (10, "main:1 price:10"),
        (40, "main:1 price:11 json/__init__.py@dumps:3 json/encoder.py@encode:9"),
        (10, "main:2 walk:20 walk:20 walk:21"),
        (5, "main:2 walk:22 [gc]", COLLECTING),
        (20, "main:3 fetch:30 socket.py@readinto", READING),
        (10, "main:3 fetch:31", LOCKED),
        (5, "main:4", WANTS_GIL),
    ]
    pool = [(100, "concurrent/futures/thread.py@_worker", LOCKED)]
    tasks = [(30, "serve", RUNNING._replace(task="Task-1")), (70, "serve", RUNNING._replace(task="Task-22"))]
    return (
        Reel()
        .process({"MainThread": steps, "pool": pool})
        .process({"loop": tasks}, "feed", 200)
        .save(tmp_path)
    )


def top(reel, mode="cpu", service="shop", **options):
    rows = ask("top", reel, options, mode=mode, service=service)["rows"]
    return [(row["name"], row["self"]["time"] // 10_000, row["total"]["time"] // 10_000) for row in rows]


def test_top_lists_own_code_first_and_counts_recursion_once(shop):
    assert top(shop, limit=0) == [
        ("price", 10, 50), ("walk", 10, 15), ("main", 0, 65),
        ("encode", 40, 40), ("[gc]", 5, 5), ("dumps", 0, 40),
    ]  # fmt: skip
    assert top(shop) == top(shop, limit=0)[:-1]
    assert top(shop, limit=2) == [("price", 10, 50), ("encode", 40, 40)]
    assert top(shop, sort="self", limit=1) == [("encode", 40, 40)]
    assert top(shop, sort="total", limit=1) == [("main", 0, 65)]


def test_top_charges_libraries_to_their_caller(shop):
    assert top(shop, charge_to_caller=True) == [("price", 50, 50), ("walk", 15, 15), ("main", 0, 65)]


def test_top_groupings(shop):
    assert top(shop, by="package") == [("srv", 20, 65), ("json", 40, 40), ("[gc]", 5, 5)]
    assert top(shop, by="line")[:2] == [("price", 0, 40), ("price", 10, 10)]
    assert top(shop, by="thread", mode="wall", idle=True) == [("MainThread", 100, 100), ("pool", 100, 100)]
    assert top(shop, by="process", service="") == [("feed", 100, 100), ("shop", 65, 65)]
    assert top(shop, by="task", service="feed") == [("Task-*", 100, 100)]


def test_top_hides_idle_time_and_has_a_column_for_each_wait(shop):
    answer = ask("top", shop, mode="wall", service="shop")
    assert (answer["idle"], answer["total"]["time"]) == (SECOND, SECOND)
    rows = {row["name"]: row["total"] for row in answer["rows"]}
    assert "_worker" not in rows
    assert (rows["fetch"]["io"], rows["fetch"]["lock"], rows["walk"]["gc"]) == (200_000, 100_000, 50_000)


def test_dump_shows_the_moment_that_was_asked_for(tmp_path):
    threads = {
        "MainThread": [(150, "main first"), (150, "main second", ASLEEP)],
        "brief": [(100, "short")],
        "crowded": [(120, "before"), (180, "", SKIPPED)],
    }
    reel = Reel().process(threads).save(tmp_path)

    def leaves(**selection):
        (process,) = ask("dump", reel, **selection)["processes"]
        return {thread["name"]: thread["stack"][-1][0] for thread in process["threads"]}

    assert leaves(at=START + 500_000) == {"MainThread": "first", "brief": "short", "crowded": "before"}
    assert leaves(at=START + 1_500_000) == leaves() == {"MainThread": "second", "crowded": "before"}
    main, crowded = ask("dump", reel)["processes"][0]["threads"]
    assert (main["since"], main["age"], crowded["age"]) == (START + 1_500_000, 0, 1_799_999)
    with pytest.raises(StackreelError, match="nothing selected has a sample at that moment"):
        ask("dump", reel, at=START + 20 * SECOND)


def test_series_splits_time_into_steps(tmp_path):
    steps = [
        (150, "work"),
        (50, "work", READING),
        (100, frames("concurrent/futures/thread.py@_worker"), LOCKED),
    ]
    answer = ask(
        "series", Reel().process({"MainThread": steps}).save(tmp_path), since=START, until=START + 4 * SECOND
    )
    shop = answer["services"]["shop"]
    assert (answer["start"], answer["step"]) == (START, SECOND)
    assert shop["cpu"] == [SECOND, 500_000, 0, None]
    assert (shop["io"], shop["lock"]) == ([0, 500_000, 0, None], [0, 0, 0, None])


def test_series_counts_waiting_for_a_cpu_as_top_does(tmp_path):
    shop = ask("series", Reel().process(HALF_BUSY, cpu_share=0.6).save(tmp_path))["services"]["shop"]
    assert (shop["cpu"], shop["runnable"]) == ([300_000], [200_000])
