"""What the daemon says about itself. Each function shows a caller only that caller's processes."""

import os
from typing import TYPE_CHECKING

from stackreel.config.errors import StackreelError
from stackreel.daemon import procfs
from stackreel.daemon.access import Caller
from stackreel.daemon.answers import GapInfo, ProcessInfo, Status, StoreInfo, Uncovered
from stackreel.daemon.discovery import UNMATCHED
from stackreel.daemon.interpreters import NoSuchProcess
from stackreel.daemon.recorder import Watched

if TYPE_CHECKING:
    from stackreel.daemon.service import Daemon

_GAPS = 20


def processes(daemon: "Daemon", caller: Caller) -> list[ProcessInfo]:
    found = []
    for watched in _visible(daemon, caller):
        rate, cores = daemon.meter.rate_and_cores(watched)
        found.append(
            ProcessInfo(
                pid=watched.pid,
                service=watched.service,
                program=watched.program,
                python=watched.python,
                owner=watched.owner,
                since=watched.since.wall,
                threads=watched.report.threads if watched.report else 0,
                cores=cores,
                rate=rate,
                waiting_rate=_waiting_rate(watched) or rate,
                planned_rate=watched.plan.rate,
                exact=watched.plan.exact,
                missed=watched.missed,
                problem=watched.problem,
            )
        )
    return sorted(found, key=lambda process: (process["service"], process["pid"]))


def status(daemon: "Daemon", caller: Caller) -> Status:
    recorder, settings = daemon.recorder, daemon.settings
    visible = _visible(daemon, caller)
    continuous = (daemon.meter.rate_and_cores(watched)[0] for watched in visible if not watched.plan.account)
    rates = sorted(rate for rate in continuous if rate is not None)
    own = [os.getpid(), *([recorder.sampler.pid] if recorder.sampler else [])]
    streams = [stream for owner, stream in daemon.store.streams.items() if caller.sees(owner)]
    losses = sorted({loss for owner, loss in daemon.store.losses if caller.sees(owner)})
    return Status(
        pid=own[0],
        sampler_pid=own[1] if recorder.sampler else None,
        sampler_restarts=recorder.restarts,
        started=daemon.started,
        admin=caller.admin,
        settings_file=daemon.settings_file,
        settings_problem=daemon.settings_problem if caller.admin else "",
        push_problem=daemon.extras.push_problem if caller.admin else "",
        cores=daemon.meter.own_cores(),
        cpu_budget=float(settings.sampling.cpu_budget),
        memory=1024 * sum(procfs.kilobytes(pid, "smaps_rollup", b"Pss") for pid in own),
        rate=settings.sampling.rate,
        rate_reached=rates[len(rates) // 2] if rates else None,
        lowest_waiting_rate=min(filter(None, map(_waiting_rate, visible)), default=None),
        processes=len(visible),
        services=len({watched.service for watched in visible}),
        missed=sum(watched.missed for watched in visible),
        traces=sum(trace in daemon.traces.running for trace in daemon.traces.visible(caller)),
        store=StoreInfo(
            directory=str(settings.storage.directory),
            size=daemon.housekeeping.used(caller.sees),
            max_size=int(settings.storage.max_size),
            max_age=float(settings.storage.max_age),
            problem=next((stream.problem for stream in streams if stream.problem), ""),
        ),
        gaps=[GapInfo(start=start, end=end, reason=reason) for start, end, reason in losses[-_GAPS:]],
        uncovered=_uncovered(daemon, caller, visible),
    )


def _waiting_rate(watched: Watched) -> float | None:
    report = watched.report
    return round(report.waiting_rate, 1) if report and report.waiting_rate < report.rate else None


async def require_recorded(daemon: "Daemon", caller: Caller, pid: int) -> None:
    """To a caller who may not see a process, it does not exist."""
    if any(watched.pid == pid for watched in _visible(daemon, caller)):
        return
    await explain_absence(daemon, caller, pid)
    if caller.admin:
        raise NoSuchProcess(pid)
    raise StackreelError(
        f"no process of yours has pid {pid}; `stackreel ps` lists yours, and others need sudo"
    )


async def explain_absence(daemon: "Daemon", caller: Caller, pid: int) -> None:
    """Raises the reason, if the caller has a process with that pid and it is not being recorded."""
    candidate = daemon.discovery.known.get(pid)
    if (
        not procfs.read_stat(pid)
        or not caller.sees(procfs.owner_of(pid))
        or (candidate and candidate.watched)
    ):
        return
    if candidate and daemon.settings.targets and not candidate.target:
        raise StackreelError(f"pid {pid} is not recorded: {UNMATCHED}")
    await daemon.discovery.interpreters.identify(pid)
    if candidate and candidate.problem:
        raise StackreelError(f"pid {pid} is not recorded: {candidate.problem}")
    raise StackreelError(f"pid {pid} is not recorded yet; try again in a second")


def _visible(daemon: "Daemon", caller: Caller) -> list[Watched]:
    # The owner is read again, since a process may have run a setuid program since the last drain.
    return [
        watched
        for watched in daemon.recorder.processes.values()
        if caller.admin or (caller.sees(watched.owner) and caller.sees(procfs.owner_of(watched.pid)))
    ]


def _uncovered(daemon: "Daemon", caller: Caller, visible: list[Watched]) -> list[Uncovered]:
    found = [Uncovered(pid=w.pid, program=w.program, problem=w.problem) for w in visible if w.problem]
    for pid, candidate in daemon.discovery.known.items():
        if candidate.problem and not candidate.watched and caller.sees(procfs.owner_of(pid)):
            stat = procfs.read_stat(pid)
            if stat and stat.start_time == candidate.stat.start_time:
                found.append(Uncovered(pid=pid, program=candidate.program, problem=candidate.problem))
    return sorted(found, key=lambda process: process["pid"])
