"""How many planted stalls `stackreel stalls` finds, under default settings.

A stall counts as found if its length is within two visits of the one that the program logged, and its
line is the right one. Between stalls the loop is kept busy with short callbacks, which must not count.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from daemons import running_daemon
from planted_servers import Server, match
from support import Targets


def measure(daemon, loop, seconds):
    with Targets() as targets:
        server = Server(loop, daemon, targets)
        server.ask("hurry", 1)
        server.wait_until_recorded()
        since, end, chance = time.time_ns() // 1000, time.monotonic() + seconds, random.Random(1)
        while time.monotonic() < end:
            server.ask(chance.choice(["nap", "spin", "receive"]), chance.randrange(101, 300))
            if chance.random() < 0.2:
                server.ask("hurry", 200)
            time.sleep(chance.uniform(0, 0.05))
        time.sleep(0.1)
        answer = daemon.query("stalls", {"limit": 100_000}, pids=server.pids, since=since)
    visit, truths = answer["coverage"]["interval"], server.truths()
    hits = [(truth, hit) for truth in truths if (hit := match(truth, answer["longest"]))]
    errors = [abs(hit["length"] - truth["length"]) for truth, hit in hits]
    right = sum(
        error <= 2 * visit and (hit["function"], hit["line"]) == (truth["function"], truth["line"])
        for (truth, hit), error in zip(hits, errors, strict=True)
    )
    within = sum(error <= hit["error"] for (_, hit), error in zip(hits, errors, strict=True))
    print(
        f"{loop}: {right} of {len(truths)} found ({right / len(truths):.1%}); "
        f"a visit each {visit / 1000:.0f} ms; {within / len(hits):.0%} within their error bar; "
        f"{answer['count'] - len(hits)} that were not planted"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each kind of loop")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_daemon(folder) as started:
        for name in ("asyncio", "uvloop"):
            measure(started, name, arguments.seconds)
