"""Samples stand for the right amount of time."""

import os
import signal
import sys
import time
from collections import Counter

import pytest
from daemons import record, running_daemon, stackreel
from hypothesis import given
from hypothesis import strategies as st
from sampling import cpu_by_function, open_recording, runs_of
from support import TARGETS, wait_until

from stackreel.sampler.budget import Throttle
from stackreel.sampler.cadence import Cadence
from stackreel.sampler.records import Activity
from stackreel.sampler.round_robin import Cursor


def kernel_cpu(pid):
    return time.clock_gettime_ns(~pid << 3 | 2) // 1000


def now():
    return time.time_ns() // 1000


def sample_until(daemon, pid, enough):
    """Records until the process has used `enough` microseconds. Returns the span and the kernel's count."""
    daemon.wait_for(pid)
    since, before = now(), kernel_cpu(pid)
    wait_until(lambda: kernel_cpu(pid) - before > enough, 90)
    until, used = now(), kernel_cpu(pid) - before
    daemon.query("dump", pids=[pid])
    return {"since": since, "until": until}, used


def store_of(daemon):
    (folder,) = (path for path in daemon.directory.iterdir() if path.is_dir())
    return folder


FAST = '[sampling]\nrate = 1000\ncpu_budget = "100%"\n'


def test_cpu_shares_and_total_match_the_kernels(targets, tmp_path):
    pid = targets.start("spending.py", "shares").pid
    with running_daemon(tmp_path, FAST) as daemon:
        span, used = sample_until(daemon, pid, 4_000_000)
    cpu = cpu_by_function(store_of(daemon), **span)
    assert cpu["total"] == pytest.approx(used, rel=0.05)
    sampled = cpu["total"] - cpu["[unsampled]"]
    assert sampled > 0.7 * used
    for name, share in {"sixty": 0.6, "thirty": 0.3, "ten": 0.1}.items():
        assert cpu[name] / sampled == pytest.approx(share, abs=0.03)


def test_a_busy_thread_is_native_just_while_it_has_let_go_of_the_gil(targets, tmp_path):
    pid = targets.start("spending.py", "mostly_without_the_gil").pid
    ticks = Counter()
    for run, frames in runs_of(record(tmp_path, pid=pid, duration="4s", rate=500)):
        if run.state.activity in (Activity.PYTHON, Activity.NATIVE):
            function = next((frame.name for frame in reversed(frames) if frame.file), "")
            ticks[function, run.state.activity] += run.ticks
    assert ticks["squeeze", Activity.NATIVE] / ticks.total() > 0.4  # zlib sets itself up with the GIL
    assert ticks["burn", Activity.PYTHON] / ticks.total() == pytest.approx(0.3, abs=0.08)
    assert ticks["burn", Activity.NATIVE] / ticks.total() < 0.01


@pytest.mark.parametrize("rate", [50, 1000])
def test_cpu_goes_to_the_work_and_not_to_the_sleep_after_it(rate, targets, tmp_path):
    cpu = cpu_by_function(
        record(tmp_path, pid=targets.start("spending.py", "bursts").pid, duration="3s", rate=rate)
    )
    assert cpu["work"] > 0.35 * cpu["total"]
    assert cpu["nap"] < 0.15 * cpu["total"]


def test_with_a_limit_every_thread_gets_its_turn_and_shares_hold(targets, tmp_path):
    pid = targets.start("spending.py", "tenth").pid
    wait_until(lambda: len(os.listdir(f"/proc/{pid}/task")) == 200)
    limits = '[sampling]\nrate = 100\ncpu_budget = "100%"\nmax_running_threads = 8\nmax_waiting_threads = 8\n'
    with running_daemon(tmp_path, limits) as daemon:
        daemon.wait_for(pid)
        since = now()
        wait_until(lambda: now() > since + 7_000_000)
        daemon.query("dump", pids=[pid])
    runs = runs_of(store_of(daemon), since=since)

    assert any(run.state.activity is Activity.SKIPPED for run, _ in runs)
    assert len({run.thread.tid for run, frames in runs if frames}) == 200
    ticks = sum(run.ticks * run.interval for run, _ in runs)
    assert sum(run.weight for run, _ in runs) == pytest.approx(ticks, rel=0.01)
    rare = sum(run.weight for run, frames in runs if any(frame.name.endswith(".rare") for frame in frames))
    assert rare / (ticks / 200) == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("neighbours", [0, 5])
def test_a_resting_process_is_seen_as_soon_as_it_wakes(targets, tmp_path, neighbours):
    target = targets.start("spending.py", "wakes")
    for _ in range(neighbours):
        targets.start("spending.py", "wakes")
    if neighbours:  # one that keeps the sampler ticking, while it passes over those that rest
        targets.spawn(sys.executable, "-c", "import time\nwhile True: time.sleep(0.01)")
    spans = []
    with running_daemon(tmp_path, "[sampling]\nrate = 200\ncpu_budget = '50%'") as daemon:
        daemon.wait_for(target.pid)
        for _ in range(4):
            rested = now() + 650_000  # alarms are set after two quiet rounds of states
            wait_until(lambda rested=rested: now() > rested)
            print(file=target.stdin, flush=True)
            spans.append([float(word) * 1e6 for word in target.stdout.readline().split()])
        wait_until(lambda: daemon.query("dump", pids=[target.pid])["time"] > spans[-1][1] + 20_000)
    woken = [
        run for run, frames in runs_of(store_of(daemon)) if any(".woken" in frame.name for frame in frames)
    ]
    for start, end in spans:
        assert any(run.start < end and run.end > start for run in woken)
    assert all(
        any(start - 15_000 < run.end and run.start < end + 15_000 for start, end in spans) for run in woken
    )


def test_a_second_thread_that_only_sleeps_is_seen_from_its_start_to_its_end(tmp_path):
    path = tmp_path / "helpers.reel"
    said = stackreel("record", "-o", path, "--", sys.executable, TARGETS / "helpers.py").stdout
    runs = [run for run, frames in runs_of(path) if frames and frames[-1].name == "helper"]
    errors = []
    for start, end in ([float(word) * 1e6 for word in line.split()] for line in said.splitlines()):
        seen = [run for run in runs if run.start < end and run.end > start]
        errors.append(abs(seen[0].start - start) + abs(seen[-1].end - end) if seen else end - start)
    assert sorted(errors)[1] < 250_000  # a crowded machine may spoil one of the three


def test_late_ticks_are_a_gap_and_weigh_nothing(targets, tmp_path):
    pid = targets.start("spending.py", "bursts").pid
    with running_daemon(tmp_path) as daemon:
        daemon.wait_for(pid)
        sampler, since = daemon.call("status")["sampler_pid"], now()
        os.kill(sampler, signal.SIGSTOP)
        wait_until(lambda: now() > since + 1_000_000)
        until = now()
        os.kill(sampler, signal.SIGCONT)
        wait_until(lambda: daemon.query("dump", pids=[pid])["time"] > until + 100_000)
    weight = sum(
        run.weight for run, _ in runs_of(store_of(daemon), thread="bursts", since=since, until=until)
    )
    assert weight < 200_000


def test_the_rate_falls_to_keep_the_budget(targets, tmp_path):
    pid = targets.start("spending.py", "tenth").pid
    with running_daemon(tmp_path, '[sampling]\nrate = 2000\ncpu_budget = "3%"') as daemon:
        daemon.wait_for(pid)
        wait_until(lambda: daemon.processes()[pid]["rate"] < 500, 60)
    assert open_recording(store_of(daemon)).coverage().processes


def skips_waits(daemon, pid):
    seen = daemon.wait_for(pid)
    return seen["waiting_rate"] < 0.6 * seen["rate"]


def test_on_a_short_budget_waits_are_sampled_less_often_and_keep_their_shares(targets, tmp_path):
    pid = targets.start("spending.py", "pool").pid
    with running_daemon(tmp_path) as daemon:
        # What is short depends on the machine.
        for budget in (1, 0.8, 0.6, 0.45, 0.3):
            daemon.configure(f'[sampling]\ncpu_budget = "{budget}%"')
            daemon.reload()
            settled = now() + 6_000_000
            wait_until(lambda settled=settled: skips_waits(daemon, pid) or now() > settled)
            if skips_waits(daemon, pid):
                break
        else:
            pytest.fail("waits were sampled at the full rate on every budget")
        since = now()
        wait_until(lambda: now() > since + 6_000_000)
        daemon.query("dump", pids=[pid])
    runs = runs_of(store_of(daemon), since=since)
    assert any(run.state.activity is Activity.SKIPPED for run, _ in runs)
    total = sum(run.weight for run, _ in runs)
    assert total == pytest.approx(sum(run.ticks * run.interval for run, _ in runs), rel=0.15)
    short = sum(run.weight for run, frames in runs if any(frame.name.endswith(".short") for frame in frames))
    assert short / total == pytest.approx(0.2, abs=0.1)


def test_signals_sent_during_exact_sampling_all_arrive(targets, tmp_path):
    target = targets.start("spending.py", "signals")
    target.stdout.readline()
    with running_daemon(tmp_path, FAST + 'transition = "block"') as daemon:
        assert daemon.wait_for(target.pid)["exact"]
        arrived = 0
        for sent in range(100, 3001, 100):
            for _ in range(100):
                os.kill(target.pid, signal.SIGRTMIN)
            while arrived < sent:
                arrived = int(target.stdout.readline())
    assert arrived == 3000


threads_over_time = st.lists(st.sets(st.integers(0, 30)), min_size=1, max_size=40)


@given(threads_over_time, st.integers(1, 8))
def test_a_tick_visits_up_to_its_limit_and_nobody_twice(ticks, limit):
    cursor = Cursor(int)
    for threads in ticks:
        chosen, skipped = cursor.choose(list(threads), limit)
        assert len(chosen) == min(limit, len(threads))
        assert sorted(chosen + skipped) == sorted(threads)


@given(threads_over_time, st.integers(1, 8))
def test_threads_that_stay_take_strict_turns_while_others_come_and_go(ticks, limit):
    cursor, staying, visits = Cursor(int), {3, 11, 12, 29}, Counter()
    waited = dict.fromkeys(staying, 0)
    for threads in ticks:
        chosen, _ = cursor.choose(list(threads | staying), limit)
        visits.update(chosen)
        assert max(visits[t] for t in staying) - min(visits[t] for t in staying) <= 1
        waited = {thread: 0 if thread in chosen else count + 1 for thread, count in waited.items()}
        assert max(waited.values()) * limit <= 31


@given(st.lists(st.integers(0, 50_000), max_size=60))
def test_every_slot_is_either_one_tick_or_missed(delays):
    cadence = Cadence(10_000, start=0)
    for expected, delay in enumerate(delays):
        assert cadence.slot <= cadence.due < cadence.slot + 10_000
        taken_at = cadence.due + delay
        assert cadence.advance(taken_at) == expected
        assert 0 <= taken_at - (cadence.slot - 10_000) < 20_000
    assert (cadence.ticks + sum(cadence.missed_since(0)[1::2])) * 10_000 == cadence.slot


def test_ticks_fall_evenly_over_their_slots():
    cadence, fifths = Cadence(10_000, start=0), Counter()
    for _ in range(1021):
        fifths[(cadence.due - cadence.slot) // 2000] += 1
        cadence.advance(cadence.due)
    assert min(fifths[n] for n in range(5)) > 130


@given(st.floats(1e-5, 1e-2))
def test_the_throttle_settles_within_the_budget_without_wasting_it(tick_cost):
    throttle, rate = Throttle(), 50.0
    used = []
    for _ in range(40):
        used.append(rate * tick_cost)
        throttle.adjust(used[-1], 0.02, [tick_cost])
        pace = throttle.pace(50.0, tick_cost)
        rate = pace.rate / pace.round_length
    assert sum(used[20:]) / 20 <= 0.02
    assert rate == 50 or (rate + 1) * tick_cost > 0.012
