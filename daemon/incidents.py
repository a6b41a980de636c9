"""The socket's methods for the recordings that triggers saved. A caller gets only what it may see."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stackreel.config.errors import StackreelError
from stackreel.daemon.server import Request
from stackreel.daemon.store.incidents import Incident, list_incidents

if TYPE_CHECKING:
    from stackreel.daemon.methods import Named
    from stackreel.daemon.service import Daemon


async def _visible(daemon: "Daemon", request: Request) -> list[Incident]:
    await request.until_sent.enter_async_context(daemon.turn(request.caller))
    found = await asyncio.to_thread(list_incidents, daemon.settings.storage.directory)
    return [incident for incident in found if request.caller.sees(incident.owner)]


async def list_method(daemon: "Daemon", request: Request, _: object) -> list[dict[str, Any]]:
    triggers = daemon.extras.triggers
    # Taken first, so that one that ends while the folder is read is not called complete with its old size.
    under_way = set().union(*triggers.under_way.values()) if triggers else set()
    found = await _visible(daemon, request)
    under_way = under_way.union(*triggers.under_way.values()) if triggers else under_way
    return [
        {"name": name, "owner": owner, "saved": saved, "size": size, "complete": name not in under_way}
        for saved, name, owner, size, _ in found
    ]


async def get_method(daemon: "Daemon", request: Request, named: "Named") -> bytes:
    for incident in await _visible(daemon, request):
        if incident.name == named.name:
            try:
                return await asyncio.to_thread(Path(incident.path).read_bytes)
            except FileNotFoundError:
                break
    raise StackreelError(f"there is no incident called {named.name[:80]}; `stackreel incidents` lists them")
