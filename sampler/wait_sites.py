"""What the waits at each call site are for. Knowing that is what makes an idle pool cost nothing."""

from stackreel.sampler.records import Frame
from stackreel.sampler.slices import Record
from stackreel.sampler.tables import Tables
from stackreel.sampler.wait_records import WaitKind

Key = tuple[Frame, ...]

_MAX_SITES = 512
_FIRST_RETRY = 10_000_000
_LAST_RETRY = 5_000_000_000
# A site is looked at this often, in case it serves several objects and so has no one name.
_LOOKS = 3


class WaitSite:
    __slots__ = ("kind", "looks", "name", "pause", "retry_at")

    def __init__(self) -> None:
        self.kind = self.name = ""
        self.looks = self.retry_at = 0
        self.pause = _FIRST_RETRY

    @property
    def is_known(self) -> bool:
        return self.looks >= _LOOKS

    def put_off(self, now: int) -> None:
        self.retry_at, self.pause = now + self.pause, min(2 * self.pause, _LAST_RETRY)


class WaitSites:
    def __init__(self) -> None:
        self._sites: dict[Key, WaitSite] = {}
        self._unwritten: set[Key] = set()

    def at(self, key: Key) -> WaitSite:
        if (site := self._sites.get(key)) is None:
            if len(self._sites) >= _MAX_SITES:
                del self._sites[next(iter(self._sites))]
            site = self._sites[key] = WaitSite()
        return site

    def learn(self, key: Key, kind: str, name: str) -> None:
        site = self.at(key)
        if site.looks and site.name != name:
            name = ""
        site.looks += 1
        if (site.kind, site.name) != (kind, name):
            site.kind, site.name = kind, name
            self._unwritten.add(key)

    def encode(self, process: int, tables: Tables, fresh: bool, into: list[Record]) -> None:
        if self._unwritten or fresh:
            keys, self._unwritten = (self._sites if fresh else self._unwritten), set()
            sites = [(key, site) for key in keys if (site := self._sites.get(key)) and site.kind]
            if sites:
                into.append(
                    (WaitKind.WAIT_SITES, process, [(tables.stack(k), s.kind, s.name) for k, s in sites])
                )
