"""The `flame` query, and the file that the command writes, in Chromium."""

import json

import pytest
from daemons import refusal, stackreel
from judges import HOSTILE_NAMES, is_text, watched_page
from playwright.sync_api import expect
from reels import ASLEEP, LOCKED, READING, Reel, ask, random_steps

from stackreel.config.errors import printable
from stackreel.daemon.query import graph
from stackreel.daemon.query.selection import SECOND
from stackreel.sampler.records import Frame

ROW = 20
STEPS = [
    (40, "main:1 parse:10"),
    (20, "main:2 parse:11 parse:11"),
    (30, "main:3 render:20 json/encoder.py@encode:5"),
    (10, "main:3"),
]


def outline(reel, options=None, **selection):
    """Each node as `depth name line ticks`."""
    found = ask("flame", reel, options, **selection)["graph"]
    nodes = zip(found["depth"], found["function"], found["line"], found["total"], strict=True)
    return [
        f"{depth} {found['functions'][number][0]} {line} {total // 10_000}"
        for depth, number, line, total in nodes
    ]


def test_lines_of_a_function_are_merged_and_the_heaviest_is_named(tmp_path):
    reel = Reel().process({"main": [(5, "main:3"), *STEPS]}).save(tmp_path)
    merged = [
        "0 all 0 105",
        "1 main 3 105",
        "2 parse 10 60",
        "3 parse 11 20",
        "2 render 20 30",
        "3 encode 5 30",
    ]
    assert outline(reel) == merged
    tops = [node for node in outline(reel, {"lines": True}) if node.startswith("1 ")]
    assert tops == ["1 main 3 45", "1 main 1 40", "1 main 2 20"]


def test_libraries_fold_into_the_function_that_was_called(tmp_path):
    steps = [
        (30, "a.py@serve:2 a.py@route:3 view b.py@dumps:4 b.py@encode:5 [gc]"),
        (10, "a.py@serve:2 a.py@other view"),
    ]
    reel = Reel().process({"main": steps}).save(tmp_path)
    folded = ["0 all 0 40", "1 serve 2 40", "2 view 1 40", "3 dumps 4 30", "4 [gc] 0 30"]
    assert outline(reel, {"fold_libraries": True}) == folded


def test_wall_mode_says_what_each_wait_is_and_hides_idleness(tmp_path):
    pool = [(100, "threading.py@run concurrent/futures/thread.py@_worker", LOCKED)]
    reel = Reel().process({"main": [(70, "get", READING), (30, "get")], "pool": pool}).save(tmp_path)
    assert outline(reel, mode="wall") == ["0 all 0 100", "1 get 1 100", "2 [I/O: recvfrom] 0 70"]
    assert ask("flame", reel, mode="wall")["idle"] == SECOND
    assert "3 [idle] 0 100" in outline(reel, {"idle": True}, mode="wall")


def test_the_top_row_tells_services_processes_or_threads_apart(tmp_path):
    reel = Reel().process({"a": [(30, "f")]}).process({"b": [(20, "f")]}, "feed", 200).save(tmp_path)
    assert outline(reel) == ["0 all 0 50", "1 [shop] 0 30", "2 f 1 30", "1 [feed] 0 20", "2 f 1 20"]
    assert outline(reel, {"by": "thread"}, service="feed")[1] == "1 [b] 0 20"
    assert outline(reel, {"by": "process"}, service="feed")[1] == "1 [pid 200] 0 20"


def test_a_tree_that_is_too_large_keeps_its_totals(tmp_path, monkeypatch):
    reel = Reel().process({"main": [(50, "main big"), *((2, f"main small{n} inner") for n in range(25))]})
    monkeypatch.setattr(graph, "MAX_NODES", 10)
    assert outline(reel.save(tmp_path)) == [
        "0 all 0 100",
        "1 main 1 100",
        "2 big 1 50",
        "2 [smaller calls] 0 50",
    ]


@pytest.mark.parametrize("mode", ["cpu", "wall", "gil"])
def test_the_total_is_that_of_top(tmp_path, mode):
    reel = (
        Reel().process({f"t{seed}": random_steps(seed, 5) for seed in range(3)}, cpu_share=1.1).save(tmp_path)
    )
    assert ask("flame", reel, mode=mode)["graph"]["total"][0] == ask("top", reel, mode=mode)["total"]["time"]


def test_the_command_refuses_what_it_cannot_draw_or_must_not_overwrite(tmp_path):
    reel = Reel().process({"main": [(100, "nap", ASLEEP)]}).save(tmp_path)
    assert "no CPU time to show; try --mode wall" in refusal("flame", "--file", reel, cwd=tmp_path)
    assert "would overwrite" in stackreel("flame", "--file", reel, "-o", reel, status=2).stderr
    assert "No such file or directory; give another file to -o" in refusal(
        "flame", "--file", reel, "--mode", "wall", "-o", tmp_path / "no/flame.html"
    )
    answer = json.loads(stackreel("flame", "--file", reel, "--mode", "wall", "--json", cwd=tmp_path).stdout)
    assert answer["graph"]["total"][0] == SECOND
    assert list(tmp_path.iterdir()) == [reel]


@pytest.fixture
def page(browser, tmp_path):
    with watched_page(browser, tmp_path.as_uri(), offline=True) as opened:
        yield opened


def show(page, reel, folder):
    notes = stackreel("flame", "--file", reel.save(folder), cwd=folder).stderr
    assert is_text(notes)
    page.goto((folder / "flame.html").as_uri())


def point(page, across, row):
    """Moves to a share of the width in a row in view, and returns the tooltip's lines."""
    page.evaluate("new Promise((painted) => requestAnimationFrame(() => requestAnimationFrame(painted)))")
    box = page.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + (row + 0.5) * ROW)
    return page.get_by_role("tooltip").locator("*").all_text_contents()


def colour_at(page, across, row):
    point(page, 0.5, 0)
    read = "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width, y, 1, 1).data]"
    return page.locator("canvas").evaluate(read, [across, row * ROW + 2])


def test_boxes_are_drawn_and_clicking_zooms(page, tmp_path):
    show(page, Reel().process({"main": STEPS}), tmp_path)
    expect(page.locator("header")).to_contain_text("shop1.0 s of CPU time")
    assert point(page, 0.3, 2) == [
        "parse",
        "/srv/app.py:10",
        "total 600 ms  (60.0%)",
        "self  400 ms  (40.0%)",
    ]
    (red, _, blue, _), library = colour_at(page, 0.8, 2), colour_at(page, 0.8, 3)
    assert red > blue and library[0] < library[2]
    assert colour_at(page, 0.95, 2) == [0, 0, 0, 0]

    assert point(page, 0.8, 2)[0] == "render"
    page.mouse.down()
    page.mouse.up()
    assert point(page, 0.02, 3)[0] == "encode"
    page.reload()
    assert point(page, 0.02, 3)[0] == "encode"
    page.keyboard.press("Escape")
    assert point(page, 0.03, 3)[0] == "parse"


def test_search_counts_recursion_once_and_leads_to_the_match(page, tmp_path):
    show(page, Reel().process({"main": STEPS}), tmp_path)
    plain = colour_at(page, 0.3, 2)
    page.keyboard.press("/")
    page.keyboard.type("PARS")
    expect(page.locator("output")).to_have_text("60.0% in 1 place")
    assert colour_at(page, 0.3, 2) != plain
    page.get_by_label("Search").fill("encoder.py")
    page.keyboard.press("Enter")
    assert point(page, 0.02, 3)[0] == "encode"
    page.get_by_label("Search").fill("(")
    expect(page.locator("output")).to_have_text("no match")


def test_the_keyboard_reaches_the_bottom_of_a_deep_stack(page, tmp_path):
    show(page, Reel().process({"main": [(100, " ".join(f"f{n}" for n in range(60)))]}), tmp_path)
    page.locator("canvas").focus()
    for _ in range(60):
        page.keyboard.press("ArrowDown")
    expect(page.get_by_role("tooltip")).to_contain_text("f59")
    rows = page.locator("canvas").bounding_box()["height"] / ROW
    assert rows < 50
    assert point(page, 0.5, rows - 1)[0] == "f59"


def test_names_stay_text(page, tmp_path):
    stack = [Frame(name, name, 1) for name in HOSTILE_NAMES]
    show(page, Reel().process({"main": [(100, stack)]}, HOSTILE_NAMES[0]), tmp_path)
    assert is_text((tmp_path / "flame.html").read_text())
    expect(page.locator("h1")).to_have_text(HOSTILE_NAMES[0])
    shown = [point(page, 0.5, row)[0] for row in range(1, 5)]
    assert shown[:2] == HOSTILE_NAMES[:2]
    assert shown == list(map(printable, HOSTILE_NAMES))


def test_a_diff_is_red_where_it_grew_and_blue_where_it_shrank(page, tmp_path):
    before = Reel().process({"main": [(100, "a"), (400, "b"), (500, "c")]}).save(tmp_path, "before.reel")
    after = Reel().process({"main": [(450, "a"), (50, "b"), (500, "c")]}).save(tmp_path, "after.reel")
    stackreel("diff", "--before", before, "--after", after, "-o", tmp_path / "diff.html")
    page.goto((tmp_path / "diff.html").as_uri())
    assert point(page, 0.3, 1)[::2] == ["c", "0.50 → 0.50 cores  (within noise)"]
    assert point(page, 0.7, 1)[::2] == ["a", "0.10 → 0.45 cores  (+0.35)"]
    same, grown, shrunk = (colour_at(page, across, 1) for across in (0.3, 0.7, 0.95))
    assert shrunk[0] - shrunk[2] < -50 < same[0] - same[2] < 50 < grown[0] - grown[2]
