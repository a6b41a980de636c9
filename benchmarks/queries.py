"""How long queries take. Every time is of the whole command, as the median of interleaved repeats.

scale   `top` and `flame` over a day of a 12-process host against one hour, and their totals against a scan
replay  `export --format folded` against Tachyon's `replay`, on recordings of the same time of `server`

What is recorded or built stays in FOLDER and is used again.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgpack
import zstandard

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from daemons import running_daemon, stackreel
from support import STACKREEL, WORKLOADS, Targets, find_python

from stackreel.daemon.query.profile import folded
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND, Selection
from stackreel.daemon.query.summarize import summarize_folder
from stackreel.daemon.store.blocks import FRAME_SIZE, Clock, pack_block
from stackreel.daemon.store.payloads import read_payloads

HOST = ["idle"] * 8 + ["server"] * 3 + ["busy"]
CHUNK, HOUR = 600 * SECOND, 3600 * SECOND
MIDNIGHT = 1_700_006_400 * SECOND


def compare(commands, repeats):
    """Seconds and peak megabytes for each command."""
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            start = time.perf_counter()
            process = subprocess.Popen(
                [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            assert process.returncode == 0, command
            runs[name].append((time.perf_counter() - start, usage.ru_maxrss / 1024))
    return {
        name: [statistics.median(column) for column in zip(*each, strict=True)] for name, each in runs.items()
    }


def record_host(path, seconds):
    """With the default rate, and no budget."""
    with running_daemon(path.parent, '[sampling]\ncpu_budget = "100%"') as daemon, Targets() as targets:
        for process in [
            targets.start(WORKLOADS / "load.py", shape, python=find_python("3.13")) for shape in HOST
        ]:
            daemon.wait_for(process.pid)
        time.sleep(seconds + 1)
        daemon.run("export", "--format", "reel", "--since", f"{seconds}s", "-o", path)


def fill_chunk(path):
    """Ten minutes of blocks, each a time and records: the recording, then its samples again and again."""
    with open(path, "rb") as file:
        blocks = [list(msgpack.Unpacker(io.BytesIO(payload))) for payload, _ in read_payloads(file)]
    assert sum(record[0] == "chunk" for block in blocks for record in block) == 1, (
        "a chunk ended; record again"
    )
    samples = [record for block in blocks for record in block if record[0] == "samples"]
    first = min(record[2] for record in samples)
    length = blocks[-1][0][1] - first
    filled = []
    for shift in range(0, CHUNK, length):
        for (_, written, *_), *records in blocks:
            if written + shift - first < CHUNK:
                moved = [[*each[:2], each[2] + shift, *each[3:]] for each in records if each[0] == "samples"]
                filled.append((written + shift, b"".join(map(msgpack.packb, moved if shift else records))))
    return first, filled


def build_store(store, recording, hours):
    first, blocks = fill_chunk(recording)
    store.mkdir(exist_ok=True)
    for start in range(MIDNIGHT, MIDNIGHT + hours * HOUR, CHUNK):
        frames = [b""]
        for written, records in blocks:
            frames += [b""] * (len(frames[-1]) >= FRAME_SIZE)
            frames[-1] += pack_block(Clock(written, written - first + start), records, start)
        (store / f"{start}-{start + CHUNK}.reel").write_bytes(b"".join(map(zstandard.compress, frames)))
    began = time.process_time()
    summarize_folder(str(store))
    cost = (time.process_time() - began) / (hours * 3600)
    sizes = [sum(path.stat().st_size for path in store.glob(pattern)) for pattern in ("*.summary", "*.reel")]
    print(f"summaries: {cost:.2%} of one core, {sizes[0] / sizes[1]:.0%} of the chunks' size")


def scale(arguments):
    recording, store = arguments.folder / "host.reel", arguments.folder / "day"
    if not recording.exists():
        record_host(recording, arguments.seconds)
    if not store.exists():
        with ProcessPoolExecutor(1) as pool:  # or the commands would inherit its peak memory
            pool.submit(build_store, store, recording, arguments.hours + 3).result()
    # Either way the longer range needs summaries of every width.
    for ends, minutes in (("between chunks", 20), ("inside chunks", 25)):
        until = MIDNIGHT + (arguments.hours + 2) * HOUR + minutes * 60 * SECOND
        since = until - arguments.hours * HOUR
        for name, *options in (["top"], ["flame", "-o", os.devnull]):
            command = [STACKREEL, name, *options, "--file", store, "--until", until, "--since"]
            commands = {"hour": [*command, until - HOUR], "all": [*command, since]}
            (short, _), (long, memory) = compare(commands, arguments.repeats).values()
            print(
                f"{name}, ends {ends}: {short:.2f} s, all {long:.2f} s, {memory:.0f} MB; {long / short:.2f}x"
            )
    if arguments.scan:
        answers = []
        for use_summaries in (True, False):
            began = time.perf_counter()
            whole = Recording([str(store)], Selection(since=since, until=until, mode="wall"))
            whole.use_summaries = use_summaries
            answers.append(folded(whole))
        print(f"a full scan: {time.perf_counter() - began:.0f} s; equal: {answers[0] == answers[1]}")


def replay(arguments):
    ours, theirs = arguments.folder / "server.reel", arguments.folder / "server.bin"
    tachyon = [find_python("3.15"), "-m", "profiling.sampling"]
    if not (ours.exists() and theirs.exists()):
        with Targets() as targets:
            pid = targets.start(WORKLOADS / "load.py", "server", python=tachyon[0]).pid
            options = ["-r", 100, "-d", arguments.seconds, "-a", "--binary", "-o", theirs, pid]
            recorders = [
                targets.spawn(*tachyon, "attach", *options),
                targets.spawn(
                    STACKREEL,
                    "record",
                    "--pid",
                    pid,
                    "--rate",
                    100,
                    "--duration",
                    f"{arguments.seconds}s",
                    "-o",
                    ours,
                ),
            ]
            assert [recorder.wait() for recorder in recorders] == [0, 0]
    output = arguments.folder / "server.folded"
    commands = {
        "stackreel": [
            STACKREEL,
            "export",
            "--format",
            "folded",
            "--mode",
            "wall",
            "--file",
            ours,
            "-o",
            output,
        ],
        "tachyon": [*tachyon, "replay", "--collapsed", "-o", output, theirs],
    }
    (mine, _), (peer, _) = compare(commands, arguments.repeats).values()
    coverage = json.loads(stackreel("top", "--file", ours, "--json").stdout)["coverage"]
    print(
        f"{(coverage['last'] - coverage['first']) / SECOND:.0f} s, {coverage['share']:.0%} covered: "
        f"export {mine:.2f} s, Tachyon's replay {peer:.2f} s, ratio {mine / peer:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["scale", "replay"])
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--seconds", type=int, help="to record: 60 for scale, 600 for replay")
    parser.add_argument("--hours", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scan", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    given.seconds = given.seconds or {"scale": 60, "replay": 600}[given.benchmark]
    given.folder.mkdir(parents=True, exist_ok=True)
    {"scale": scale, "replay": replay}[given.benchmark](given)
