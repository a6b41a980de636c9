"""Ticks that cost no system call, for a process whose threads all sleep."""

import select
from collections.abc import Collection

from stackreel.sampler.linux.alarm import Alarm

_MAX_THREADS = 48  # of one process; each alarm locks two pages of memory
_MAX_ALARMS = 512


class Bell:
    """What the sampler sleeps on while every target rests: the alarms that are set, and the daemon's pipe."""

    def __init__(self) -> None:
        self.poller = select.epoll()
        self.alarms = 0
        self.news = 0  # counts whatever may have begun or ended a rest

    def listen(self, seconds: float) -> None:
        if self.poller.poll(seconds, 8):
            self.news += 1


class Rest:
    """While no alarm has gone off, no thread has been on a CPU, so every stack and state stands."""

    def __init__(self, bell: Bell) -> None:
        self._bell = bell
        self._alarms: dict[int, Alarm] = {}
        self._refused = False
        self._missing: list[int] = []
        self.set_alarms: list[Alarm] = []

    def begin(self, tids: Collection[int]) -> None:
        """Sets an alarm on each thread, or on none. Only what is read afterwards is proved to stand."""
        self._drop(self._alarms.keys() - tids)
        missing, before = [tid for tid in tids if tid not in self._alarms], self._missing
        self._missing = missing
        if missing and missing != before:  # an alarm costs too much for a thread that may soon end
            return
        if self._refused or len(tids) > _MAX_THREADS or self._bell.alarms + len(missing) > _MAX_ALARMS:
            return
        try:
            for tid in missing:
                self._alarms[tid] = Alarm(tid)
                self._bell.alarms += 1
        except OSError as error:
            self._refused = not isinstance(error, ProcessLookupError)
            self.close()
            return
        self.set_alarms = list(self._alarms.values())
        self._bell.news += 1
        for alarm in self.set_alarms:
            alarm.set()
            self._bell.poller.register(alarm.fd, select.EPOLLIN)

    def is_undisturbed(self) -> bool:
        return not any(map(Alarm.has_rung, self.set_alarms))

    def end(self) -> None:
        for alarm in self.set_alarms:
            self._bell.poller.unregister(alarm.fd)
            alarm.clear()
            self._bell.news += 1
        self.set_alarms = []

    def close(self) -> None:
        self.end()
        self._drop(list(self._alarms))

    def _drop(self, tids: Collection[int]) -> None:
        for tid in tids:
            self._alarms.pop(tid).close()
            self._bell.alarms -= 1
