"""What each query found, in one shape and on one scale, for `why` to rank."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stackreel.daemon.query import collector, gil, hang, locks, slow, stalls, tasks
from stackreel.daemon.query.places import describe, own_frame, remarks
from stackreel.daemon.query.profile import Row
from stackreel.daemon.query.recording import Recording
from stackreel.daemon.query.selection import SECOND
from stackreel.daemon.query.states import WAITS, is_at_work
from stackreel.daemon.query.stretches import LONG
from stackreel.sampler.records import Activity, Frame
from stackreel.sampler.wait_records import HELD_KINDS

_LOOKED_AT = 200  # of each kind
_PLACE = ("function", "file", "line", "own", "via", "stack")
# What goes on all the time is ranked by its average: one core, or one waiting thread, equals this delay.
_STEADY = SECOND
_NOTABLE = 0.2  # cores, threads or tasks
_DOING = {"sleep": "asleep", "lock": "on a lock or condition", "gc": "in GC", "idle": "on an empty queue"}


@dataclass
class Finding:
    kind: str
    query: str  # the one that tells more
    weight: float  # microseconds of delay, or what ranks with them
    place: dict[str, Any] | None
    length: int = 0
    start: int | None = None  # None for what is spread over the selection
    error: int = 0
    service: str = ""
    pid: int = 0
    before: str = ""  # words that go around the place
    after: str = ""
    lock: str = ""
    tids: set[int] = field(default_factory=set)  # the threads whose slow calls this explains
    # Time of all the threads that it delayed, for each function whose steady cost it thereby explains.
    delayed: Counter[tuple[str, str]] = field(default_factory=Counter)
    routine: bool = False  # likely by design, such as a background thread's sleep
    count: int = 1


def _place(found: dict[str, Any] | None) -> dict[str, Any] | None:
    return found and {key: found[key] for key in _PLACE}


def _timed(kind: str, query: str, found: dict[str, Any], place: dict[str, Any] | None) -> Finding:
    length = found["length"] if "length" in found else found["end"] - found["start"]
    finding = Finding(kind, query, length, _place(place), length, found["start"], found.get("error", 0))
    finding.service, finding.pid = found["service"], found["pid"]
    finding.tids = {found["tid"]} if "tid" in found else set()
    if place:
        finding.delayed[place["function"], place["file"]] = length
    return finding


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def _doing(cause: str, call: str) -> str:
    return _DOING.get(cause, f"in {call or 'I/O'}" * (cause == "io"))


def find_hangs(recording: Recording) -> Iterator[Finding]:
    answer = hang.hang(recording)
    for deadlock in answer["deadlocks"]:
        finding = _timed("deadlock", "hang", deadlock, deadlock["cycle"][0])
        finding.weight = float("inf")
        finding.after = "until the process went on" * deadlock["resolved"]
        finding.delayed = Counter()
        for member in deadlock["cycle"] + deadlock["behind"]:
            finding.delayed[member["function"], member["file"]] += finding.length
        finding.before = " and ".join(member["thread"] for member in deadlock["cycle"][:3]) + " in"
        finding.tids = {member["tid"] for member in deadlock["cycle"] + deadlock["behind"]}
        yield finding
    for stuck in answer["stuck"]:
        at_work = is_at_work([Frame(*frame) for frame in stuck["stack"]])
        if stuck["kind"] in HELD_KINDS or (stuck["activity"] in ("sleep", "lock") and not at_work):
            continue  # contention has its own finding, and a thread may rest for as long as it likes
        finding = _timed("wait" if stuck["activity"] == "idle" else "stuck", "hang", stuck, stuck)
        finding.after = _doing(stuck["activity"], stuck["call"])
        finding.routine = stuck["activity"] in ("io", "idle") and not at_work
        yield finding


def find_contention(recording: Recording) -> Iterator[Finding]:
    for episode in locks.locks(recording, LONG // 2, _LOOKED_AT, lines=False)["episodes"]:
        holder = episode["holder"]
        place = holder and (holder["doing"] or holder["took"])
        finding = _timed("lock", "locks", episode, place or episode["waits"][0])
        finding.weight *= episode["waiters"] ** 0.5
        finding.lock = episode["lock"]
        for wait in episode["waits"]:
            finding.delayed[wait["function"], wait["file"]] += wait["end"] - wait["start"]
        finding.tids = {each["tid"] for each in (*episode["waits"], holder) if each}
        who = (
            "held by"
            if place
            else f"held by {holder['thread']}, wanted by"
            if holder
            else "holder unknown, wanted by"
        )
        finding.before = (
            f"{episode['lock'] or episode['kind']}, {_plural(episode['waiters'], 'waiter')}; {who}"
        )
        finding.after = _doing(holder["activity"], holder["call"]) if place else ""
        yield finding


def find_stalls(recording: Recording) -> Iterator[Finding]:
    answer = stalls.stalls(recording, limit=_LOOKED_AT)
    for number, stall in enumerate(answer["longest"] + answer["unsure"]["longest"]):
        finding = _timed("stall", "stalls", stall, stall)
        finding.weight *= 2  # everything else on that loop waited too
        starved = {"gil": "waiting for the GIL", "runnable": "waiting for a CPU", "stopped": "stopped"}
        finding.after = starved.get(stall["cause"]) or _doing(stall["cause"], stall["call"])
        if number >= len(answer["longest"]):
            finding.weight /= 4
            finding.after = ", ".join(filter(None, (finding.after, "perhaps far briefer")))
        yield finding


def find_gil_waits(recording: Recording, span: int) -> Iterator[Finding]:
    answer = gil.gil(recording, limit=_LOOKED_AT)
    for episode in answer["longest"]:
        holder = episode["holder"]
        finding = _timed("gil", "gil", episode, holder)
        finding.weight *= len(episode["waiters"]) ** 0.5
        for function in finding.delayed:
            finding.delayed[function] *= len(episode["waiters"])
        finding.tids = {each["tid"] for each in (*episode["waiters"], holder) if each}
        finding.before = (
            f"{_plural(len(episode['waiters']), 'waiter')}; {'held by' if holder else 'holder unknown'}"
        )
        yield finding
    if answer["holders"] and (average := answer["waited"] / span) >= _NOTABLE:
        before = f"{average:.1f} threads wait on average, most for"
        yield Finding(
            "gil", "gil", average * _STEADY, _place(answer["holders"][0]), answer["waited"], before=before
        )


def find_collections(recording: Recording, span: int) -> Iterator[Finding]:
    answer = collector.gc(recording, limit=_LOOKED_AT)
    for pause in answer["longest"]:
        yield _timed("gc", "gc", pause, pause)
    if answer["gc"] and (share := answer["gc"] / answer["cpu"]) >= 0.1:
        place, weight = _place(answer["triggers"][0]), 2 * _STEADY * answer["gc"] / span
        yield Finding("gc", "gc", weight, place, answer["gc"], before=f"{share:.0%} of CPU, most set off by")


def find_slow_calls(recording: Recording, span: int) -> Iterator[Finding]:
    answer = slow.slow(recording, limit=_LOOKED_AT)
    for call in answer["longest"] + answer["unsure"]["longest"]:
        if call["cause"] in ("gil", "runnable"):
            continue  # the call is not to blame, and what is has a finding of its own
        on_condition = call["kind"] and call["kind"] not in HELD_KINDS
        finding = _timed("wait" if on_condition else call["cause"], "slow", call, call)
        listens = call["cause"] == "io" and call["at_least"] and call["length"] >= 0.9 * span
        finding.routine = (listens or call["cause"] in ("sleep", "lock")) and not call["in_request"]
        after = [_doing("io", call["call"])] * (call["cause"] == "io") + remarks(call)
        if not call["single"]:
            finding.weight *= 0.7
            after.append("one call or several")
        finding.after = ", ".join(after)
        yield finding


def find_task_growth(recording: Recording) -> Iterator[Finding]:
    for group in tasks.tasks(recording)["groups"]:
        if group["count"] >= 10 and (growth := group["growth"] or 0) >= 0.1:
            before = f"{group['count']:,} tasks, +{growth:.1f}/s, in"
            after = f"awaiting {group['awaits']}"
            yield Finding(
                "tasks",
                "tasks",
                2 * LONG,
                _place(group),
                service=group["service"],
                before=before,
                after=after,
            )


def find_task_queues(recording: Recording) -> Iterator[Finding]:
    for queue in tasks.queues_of_tasks(recording):
        if queue["average"] >= _NOTABLE or queue["most"] >= 5:
            finding = Finding(
                "tasks", "tasks", queue["average"] * _STEADY, _place(queue), start=queue["time"]
            )
            finding.service, finding.before = queue["service"], f"{_plural(queue['most'], 'task')} in"
            finding.after = f"queued for a {queue['awaits']}"
            yield finding


def find_steady_costs(recording: Recording, rows: list[Row], span: int) -> Iterator[Finding]:
    """The lines with most CPU, and those where requests wait most, however short each wait."""
    by_stack: Counter[tuple[int, str]] = Counter()
    for row in rows:
        if row.cpu:
            by_stack[row.stack, "cpu"] += row.cpu
        elif row.state.activity in WAITS:
            by_stack[row.stack, row.state.activity.value] += row.wall
    cpu = sum(row.cpu for row in rows)
    by_line: Counter[tuple[Any, str]] = Counter()
    heaviest: dict[tuple[Any, str], list[Frame]] = {}
    for (stack, kind), weight in by_stack.most_common(20_000):
        frames = recording.stacks.frames(stack)
        if kind == "cpu" or is_at_work(frames):
            key = own_frame(frames)[: 2 if kind == "cpu" else 3], kind
            by_line[key] += weight
            heaviest.setdefault(key, frames)
    for key, weight in by_line.most_common(8):
        kind, average = key[1], weight / span
        if average >= _NOTABLE or (kind == "cpu" and average >= 0.01 and weight >= cpu / 5):
            after = (
                f"{weight / cpu:.0%} of CPU" if kind == "cpu" else f"{average:.1f} threads wait on average"
            )
            yield Finding(kind, "top", average * _STEADY, describe(heaviest[key]), weight, after=after)
    queued = sum(row.wall for row in rows if row.state.activity is Activity.RUNNABLE)
    if queued >= _NOTABLE * span and queued >= cpu / 2:
        before = f"{queued / span:.1f} threads wait for a CPU on average: a busy host, or a CPU quota"
        yield Finding("runnable", "top", _STEADY * queued / span / 2, None, queued, before=before)
