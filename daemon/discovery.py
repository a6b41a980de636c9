"""Finding Python processes, and keeping the reason why one is not recorded.

When nothing was started, a scan is one read. Linux announces an exec only to the privileged, so
processes that are not recorded are looked at again, less often the older they are.
"""

import asyncio
import heapq
import logging
import math
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from stackreel.config.errors import StackreelError
from stackreel.config.settings import Target
from stackreel.daemon import naming, procfs
from stackreel.daemon.allowance import Allowance
from stackreel.daemon.interpreters import Interpreters, NoPermission, NoSuchProcess, NotPython
from stackreel.daemon.procfs import Description, Stat
from stackreel.daemon.recorder import Recorder, Watched

log = logging.getLogger(__name__)

UNMATCHED = "no [[targets]] entry matches it; add one to the settings, then send the daemon SIGHUP"
LONGEST_PAUSE = 32  # seconds between looks at an old process
_LOOKS_PER_AGE = 16
_SETTLING = 8  # seconds in which a process may still change its title, user or cgroup
_YOUNG = 0.9
_LOADING = 0.1
# For a minute after a worker was recycled there are more scans, so that little of the next one is missed.
_QUICK_SECONDS, _QUICK_PAUSE, _QUICK_MOST_NEW = 60, 0.25, 8
_SHORTEST_WORKER = 2
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "fish", "ksh", "zsh"}


@dataclass(slots=True, eq=False)
class Candidate:
    stat: Stat
    target: Target | None = None  # the entry that it or an ancestor matched
    service: str = ""  # what its descendants are called, unless they have a better name
    program: str = ""
    problem: str = ""  # only for Python processes
    libraries: int | None = None  # their size, if it was found not to be Python
    watched: Watched | None = None
    enrolled: bool = False  # at any time
    examining: asyncio.Task[None] | None = None
    aside_until: float = 0.0
    due: float = 0.0


class Discovery:
    def __init__(self, recorder: Recorder, targets: Iterable[Target], *, eager: bool = False) -> None:
        """An `eager` one takes on any number of young processes, and reads only its targets' trees."""
        self.known: dict[int, Candidate] = {}
        self.interpreters = Interpreters()
        self._recorder = recorder
        self._targets = [naming.with_user_id(target) for target in targets]
        self._eager = eager
        self._stopped = False
        self._quick_until = 0.0
        self._quick_scan: asyncio.TimerHandle | None = None
        self._new_pids = procfs.NewPids()
        self._looks: list[tuple[float, int]] = []
        self._shells: dict[
            int, str
        ] = {}  # checked at each scan: a start-up script may wait long before its exec
        self._young = Allowance(burst=32, per_second=1)
        self._threads = ThreadPoolExecutor(4, "describe")
        self._own_cgroup = procfs.cgroup_of(os.getpid())
        recorder.on_ended = self._release

    def scan(self) -> None:
        if self._stopped:
            return
        now = time.monotonic()
        try:
            pids = list(self._new_pids.find(self.known, now))
        except OSError:  # out of descriptors; the next scan lists everything
            return
        while self._looks and self._looks[0][0] <= now:
            due, pid = heapq.heappop(self._looks)
            if pid in self.known and self.known[pid].due == due:
                pids.append(pid)
        pids += [pid for pid, shell in self._shells.items() if procfs.executable(pid) != shell]
        count = len(self.known)
        for pid in pids:
            self._look(pid)
        if len(self.known) - count > _QUICK_MOST_NEW:
            self._quick_until = 0
        if self._quick_scan:
            self._quick_scan.cancel()
            self._quick_scan = None
        if now < self._quick_until:
            self._quick_scan = asyncio.get_running_loop().call_later(_QUICK_PAUSE, self.scan)

    async def settle(self, seconds: float) -> None:
        """Scans, and waits for the processes that are being examined."""
        self.scan()
        if tasks := [candidate.examining for candidate in self.known.values() if candidate.examining]:
            await asyncio.wait(tasks, timeout=seconds)

    def retarget(self, targets: Iterable[Target]) -> None:
        previous, self._targets = self._targets, [naming.with_user_id(target) for target in targets]
        if self._targets != previous:
            for candidate in self.known.values():
                if candidate.target not in self._targets:
                    candidate.target = None
                if not candidate.stat.kernel:
                    candidate.libraries, candidate.service = None, ""
                    self._start_examining(candidate)

    def stop(self) -> None:
        self._stopped = True
        for candidate in self.known.values():
            if candidate.examining:
                candidate.examining.cancel()

    def _look(self, pid: int) -> None:
        known = self.known.get(pid)
        self._shells.pop(pid, None)
        try:
            stat = procfs.read_stat(pid)
        except OSError:
            return self._look_later(known) if known else self._new_pids.list_again()
        if stat is None:
            if known:
                self._forget(known)
        elif known is None or known.stat.start_time != stat.start_time:
            self.known[pid] = candidate = Candidate(stat)
            if not stat.kernel:
                self._start_examining(candidate)
        elif not (known.watched or known.examining or stat.kernel):
            before, known.stat = known.stat, stat
            if time.monotonic() < known.aside_until and before.same_program(stat):
                return self._look_later(known)
            if stat.image != before.image:
                known.libraries, known.service = None, ""
            elif not self._may_have_changed(known, before):
                return self._look_later(known)
            self._start_examining(known)
        return None

    def _forget(self, candidate: Candidate) -> None:
        del self.known[candidate.stat.pid]
        parent = self.known.get(candidate.stat.parent)
        if candidate.enrolled and parent and parent.watched and candidate.stat.age > _SHORTEST_WORKER:
            self._quick_until = time.monotonic() + _QUICK_SECONDS

    def _may_have_changed(self, candidate: Candidate, before: Stat) -> bool:
        if candidate.libraries is not None:  # it may have loaded libpython since
            return candidate.stat.size != before.size and _libraries(before.pid) != candidate.libraries
        if self._targets and not candidate.target:
            return candidate.stat.age < _SETTLING
        return True

    def _look_later(self, candidate: Candidate) -> None:
        # Rounded to a power of two, so that looks fall together and share warm caches.
        pause = 2.0 ** math.floor(
            math.log2(min(max(candidate.stat.age / _LOOKS_PER_AGE, 0.01), LONGEST_PAUSE))
        )
        if pause > 1 and os.path.basename(program := procfs.executable(candidate.stat.pid)) in _SHELLS:
            self._shells[candidate.stat.pid] = program
        due = (time.monotonic() // pause + 1) * pause
        if due != candidate.due:
            candidate.due = due
            heapq.heappush(self._looks, (due, candidate.stat.pid))

    def _start_examining(self, candidate: Candidate) -> None:
        if candidate.examining:
            candidate.examining.cancel()
        if not self._stopped:
            candidate.examining = asyncio.create_task(self._examine(candidate))

    async def _examine(self, candidate: Candidate) -> None:
        pid = candidate.stat.pid
        try:
            await self._enroll_if_python(candidate)
        except (FileNotFoundError, ProcessLookupError, NoSuchProcess):
            candidate.problem = ""
        except PermissionError:  # /proc is mounted with hidepid
            candidate.problem, candidate.libraries = "", 0
        except OSError as error:
            log.debug("pid %d will be examined again: %s", pid, error)
        except Exception:
            log.exception("pid %d could not be examined", pid)
            candidate.problem = "Stackreel failed to examine it; report the error in the daemon's log"
            candidate.aside_until = time.monotonic() + 600
        candidate.examining = None
        if not candidate.watched and self._may_become_target(candidate):
            self._look_later(candidate)

    def _may_become_target(self, candidate: Candidate) -> bool:
        if self._targets and not candidate.target:
            return not all(target.pid or target.parent for target in self._targets) or self._is_named(
                candidate.stat
            )
        return not (
            naming.is_stackreel(candidate.program)
            and os.getpid() in (candidate.stat.pid, candidate.stat.parent)
        )

    def _is_named(self, stat: Stat) -> bool:
        return any(target.pid == stat.pid or target.parent == stat.parent for target in self._targets)

    async def _enroll_if_python(self, candidate: Candidate) -> None:
        stat = candidate.stat
        parent = self.known.get(stat.parent)
        if parent and parent.stat.start_time > stat.start_time:
            parent = None
        if parent and parent.examining:
            await asyncio.wait([parent.examining])
        inherited = candidate.target or (parent.target if parent else None)
        if self._eager and not (inherited or self._is_named(stat)):
            return
        description = await asyncio.get_running_loop().run_in_executor(
            self._threads, procfs.describe, stat.pid
        )
        candidate.target = self._choose_target(stat, description, inherited)
        candidate.program = naming.program_name(description.arguments)
        candidate.service = candidate.service or (parent.service if parent else "")
        candidate.problem = ""
        forked = bool(parent and parent.watched and parent.stat.image[1:] == stat.image[1:])
        resembles = forked or naming.looks_like_python(description.arguments)

        if naming.is_stackreel(candidate.program) and not (
            candidate.target and candidate.target.pid == stat.pid
        ):
            candidate.libraries = _libraries(stat.pid)
        elif self._targets and not candidate.target:
            candidate.problem = UNMATCHED if resembles else ""
            if candidate.watched:
                self._recorder.disenroll(candidate.watched)
                candidate.watched = None
        # In a storm of short-lived processes, only those that last a second are worth their cost.
        elif self._eager or stat.age > _YOUNG or not resembles or self._young.take():
            await self._identify(candidate, description, resembles)

    def _choose_target(self, stat: Stat, description: Description, inherited: Target | None) -> Target | None:
        own = [target for target in self._targets if naming.matches(target, stat, description)]
        choices = [*own, inherited] if inherited else own
        return next((target for target in choices if target.service), choices[0] if choices else None)

    async def _identify(self, candidate: Candidate, description: Description, resembles: bool) -> None:
        pid = candidate.stat.pid
        libraries = _libraries(pid)
        try:
            runtime = await self.interpreters.identify(pid)
        except (NotPython, NoPermission) as error:
            if not resembles:
                candidate.libraries = libraries
            elif isinstance(error, NoPermission) or candidate.stat.age > _YOUNG:
                candidate.problem = str(error)
            else:  # the loader is still at work
                asyncio.get_running_loop().call_later(_LOADING, self._look, pid)
            return
        except NoSuchProcess:
            raise
        except StackreelError as error:
            candidate.problem = str(error)
            return
        # The name and the interpreter must both belong to the program that runs now.
        if not (candidate.watched or candidate.stat.same_program(procfs.read_stat(pid))):
            return
        service = (
            (candidate.target and candidate.target.service)
            or (description.cgroup != self._own_cgroup and naming.service_of_cgroup(description.cgroup))
            or candidate.service
            or naming.service_of_program(candidate.program)
        )
        candidate.service = service if naming.passes_on(service) else ""
        if candidate.watched and candidate.watched.service == service:
            return
        if candidate.watched:
            self._recorder.disenroll(candidate.watched)
        candidate.enrolled = True
        candidate.watched = self._recorder.enroll(candidate.stat, service, candidate.program, runtime)

    def _release(self, watched: Watched, aside: float) -> None:
        """The sampler has let go of a process, which may have ended, run exec, or failed."""
        candidate = self.known.get(watched.pid)
        if candidate and candidate.watched is watched:
            candidate.watched = None
            candidate.problem = watched.problem
            candidate.aside_until = time.monotonic() + aside
            self._look(watched.pid)


def _libraries(pid: int) -> int:
    return procfs.kilobytes(pid, "status", b"VmLib")
