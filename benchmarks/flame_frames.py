"""Times the flame graph in Chromium: loading, and each frame while hovering, zooming, searching, scrolling.

Usage: python benchmarks/flame_frames.py [NODES]
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from judges import chromium

from stackreel.daemon.query.graph import lay_out, sum_totals
from stackreel.daemon.store.stacks import Stacks
from stackreel.sampler.records import Frame
from stackreel.web.pages import flame_page

FRAMES = 120

# Each runs once in each frame, with `i` counting the frames.
ACTIONS = {
    "hover": """flame.canvas.dispatchEvent(
        new PointerEvent("pointermove", { clientX: (i * 137) % 1800, clientY: 99 + (i % 30) * 20 }))""",
    "zoom": "flame.zoom(i % 2 ? 0 : 1 + ((i * 7919) % 40))",
    "search": 'flame.search("function_1234".slice(0, 8 + (i % 6)))',
    "scroll": 'if (!i) flame.search(""); flame.scroller.scrollTop = (i * 7) % 200',
}

MEASURE = """async () => {
  const paint = () => new Promise(requestAnimationFrame);
  const [gaps, work] = [[], []];
  let drawing = 0;
  flame.draw = function () {
    const start = performance.now();
    FlameGraph.prototype.draw.call(this);
    drawing += performance.now() - start;
  };
  await paint();
  for (let i = 0; i < FRAMES; i++) {
    const start = performance.now();
    ACTION;
    drawing = performance.now() - start;
    await paint();
    work.push(drawing);
    gaps.push(performance.now() - start);
  }
  return [work, gaps];
}"""


def tree_of(nodes):
    """Stacks 20 to 60 deep that branch as a large application's do, from 5,000 functions."""
    chance, tree, own = random.Random(1), Stacks(), {}
    frames = [
        Frame(f"function_{n}", f"/srv/{'site-packages' if n % 4 else 'app'}/m{n % 300}.py")
        for n in range(5000)
    ]
    while len(tree.parents) < nodes:
        parent = chance.randrange(len(tree.parents))
        more = max(1, chance.randrange(20, 60) - len(tree.path(parent)))
        own[tree.add(chance.choices(frames, k=more), parent)] = round(20_000 * chance.paretovariate(1.5))
    return lay_out(tree, sum_totals(tree, own), {})[0]


def main():
    graph = tree_of(int(sys.argv[1]) if sys.argv[1:] else 50_000)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        (file := Path(folder) / "flame.html").write_bytes(flame_page("benchmark", "", graph))
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        start = time.perf_counter()
        page.goto(file.as_uri())
        page.evaluate("new Promise((painted) => requestAnimationFrame(() => requestAnimationFrame(painted)))")
        loaded = (time.perf_counter() - start) * 1000
        print(f"{len(graph['depth']):,} nodes, {file.stat().st_size / 1e6:.1f} MB, shown in {loaded:.0f} ms")
        print("ms per frame   script: median  95%   frame to frame: median  95%")
        for name, action in ACTIONS.items():
            script = MEASURE.replace("FRAMES", str(FRAMES)).replace("ACTION", action)
            work, gaps = (statistics.quantiles(times, n=20) for times in page.evaluate(script))
            print(f"{name:22} {work[9]:6.1f} {work[18]:5.1f} {gaps[9]:23.1f} {gaps[18]:5.1f}")


if __name__ == "__main__":
    main()
