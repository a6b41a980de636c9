"""Triggers and push. Neither is imported until the settings ask for it."""

import asyncio
from typing import TYPE_CHECKING

from stackreel.config.push import Push

if TYPE_CHECKING:
    from stackreel.daemon.push import Pusher
    from stackreel.daemon.service import Daemon
    from stackreel.daemon.triggers import Triggers


class Extras:
    def __init__(self, daemon: "Daemon") -> None:
        self.triggers: Triggers | None = None
        self.pusher: Pusher | None = None
        self._daemon = daemon
        self._push: Push | None = None
        self._pushing: asyncio.Task[None] | None = None

    @property
    def push_problem(self) -> str:
        return self.pusher.problem if self.pusher and self._push else ""

    def follow_settings(self) -> None:
        daemon, settings = self._daemon, self._daemon.settings
        if settings.triggers and not self.triggers:
            from stackreel.daemon.triggers import Triggers

            self.triggers = Triggers(daemon)
            daemon.recorder.listeners.append(self.triggers.check)
        if settings.push != self._push:
            self._push = settings.push
            if self._pushing:
                self._pushing.cancel()
            if settings.push:
                from stackreel.daemon.push import Pusher

                self.pusher = self.pusher or Pusher(daemon)
                self._pushing = daemon.spawn(self.pusher.run(settings.push))
