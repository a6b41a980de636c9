"""What the benchmarks share: targets, the peers' command lines, and counting CPU."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from daemons import record, running_daemon, stackreel
from support import ROOT, STACKREEL, WORKLOADS, Targets, find_python, wait_until

__all__ = [
    "ROOT",
    "STACKREEL",
    "WORKLOADS",
    "Targets",
    "find_python",
    "record",
    "running_daemon",
    "stackreel",
    "wait_until",
]

PEERS = ROOT / ".peers"
SHAPES = ["idle", "busy", "server", "crowd"]
REAL = ["django", "asyncio", "tests", "numpy"]
HOST = ["idle"] * 8 + ["server"] * 3 + ["busy"]
# The CPython that each peer's targets run on. Tachyon reads only its own, and the others not yet that one.
PEER_VERSIONS = {"py-spy": "3.13", "austin": "3.13", "tachyon": "3.15"}


def start_shape(targets: Targets, folder: Path, shape: str, version: str) -> list[int]:
    """Returns the processes to profile, once they are all at work."""
    names = HOST if shape == "host" else [shape]
    environment = os.environ | {"PYTHONPATH": str(PEERS / f"site-{version}"), "WORKLOAD_FOLDER": str(folder)}
    started = []
    for name in names:
        script = "real.py" if name in REAL else "torn.py" if name in ("f", "g") else "load.py"
        started.append(targets.spawn(find_python(version), WORKLOADS / script, name, env=environment))
    pids = []
    for process in started:
        words = process.stdout.readline().split()
        assert words[:1] == ["ready"], f"{shape} did not start on {version}"
        pids.append(int(words[1]) if shape in REAL else process.pid)
    return pids


def unlimited(rate: int) -> str:
    """Settings for the work that the peers do: every thread at every tick."""
    return (
        f'[sampling]\nrate = {rate}\ncpu_budget = "100%"\nmax_running_threads = 0\nmax_waiting_threads = 0\n'
    )


def only(pids: list[int]) -> str:
    return "".join(f"[[targets]]\npid = {pid}\n" for pid in pids)


def start_peer(
    targets: Targets, peer: str, pid: int, rate: int, seconds: int, output: Path, form: str = "--binary"
) -> subprocess.Popen:
    """Wall mode, all threads, written to disk, and without pausing, which is each one's cheaper way."""
    arguments = {
        "py-spy": f"record --nonblocking --idle --threads -f raw -r {rate} -d {seconds} -o {output} -p {pid}",
        "austin": f"-i {1_000_000 // rate} -x {seconds} -o {output} -p {pid}",
        "tachyon": f"attach --all-threads {form} -r {rate} -d {seconds} -o {output} {pid}",
    }[peer]
    if not (program := PEERS / "bin" / peer).exists():
        sys.exit(f"{program} is missing; run benchmarks/install-peers.sh")
    return targets.spawn(program, *arguments.split(), stderr=subprocess.STDOUT)


def peer_rate(peer: str, process: subprocess.Popen, threads: int) -> float | None:
    """The ticks a second that a peer says it reached. None if it is so far behind that it does not end."""
    try:
        said = re.sub(r"\x1b\[[\d;]*m", "", process.communicate(timeout=2.5)[0])
    except subprocess.TimeoutExpired:
        return None
    if found := re.search(r"Sample rate: ([\d,.]+)", said):
        return float(found[1].replace(",", ""))
    if found := re.search(r"Total duration[ .]*([\d.]+)s.*Error rate[ .]*(\d+)/(\d+)", said, re.DOTALL):
        return (int(found[3]) - int(found[2])) / threads / float(found[1])
    if found := re.search(r"Samples: (\d+)", said):
        return (
            None
            if "behind" in said
            else int(found[1]) / threads / int(process.args[process.args.index("-d") + 1])
        )
    raise RuntimeError(f"{peer} failed: {said}")


def family(pid: int) -> list[int]:
    children = [
        int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()
    ]
    return [pid, *(descendant for child in children for descendant in family(child))]


def cpu_seconds(pid: int) -> float:
    """Of one process, all threads."""
    return time.clock_gettime(~pid << 3 | 2)


def family_cpu(pid: int) -> float:
    """Seconds used by a process and all its descendants, those that have ended included."""
    total = 0.0
    for member in family(pid):
        reaped = Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()[13:15]
        total += cpu_seconds(member) + sum(map(int, reaped)) / os.sysconf("SC_CLK_TCK")
    return total


def share_of_a_core(pids: list[int], seconds: float) -> float:
    before, start = sum(map(family_cpu, pids)), time.monotonic()
    time.sleep(seconds)
    return (sum(map(family_cpu, pids)) - before) / (time.monotonic() - start)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
