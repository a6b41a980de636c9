"""The socket's methods. docs/protocol.md describes each."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from stackreel.config.errors import StackreelError
from stackreel.daemon import incidents, status
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.server import Packed, Request
from stackreel.daemon.traces import TraceRequest

if TYPE_CHECKING:
    from stackreel.daemon.service import Daemon

_GLANCE = 0.25  # seconds that `ps` waits for news
_FIRST_HOLDS = 0.05  # seconds for the sampler to find out whether it may hold a thread


class Nothing(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Named(Nothing):
    name: str


class Query(Named):
    selection: dict[str, Any] = {}
    options: dict[str, Any] = {}
    progress: bool = False


async def _status(daemon: "Daemon", request: Request, _: Nothing) -> Any:
    return status.status(daemon, request.caller)


async def _ps(daemon: "Daemon", request: Request, _: Nothing) -> Any:
    # A process that has only just started should be there, with figures.
    await daemon.discovery.settle(_GLANCE)
    if any(not watched.ticks and not watched.problem for watched in daemon.recorder.processes.values()):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(daemon.recorder.drain(), _GLANCE)
    return status.processes(daemon, request.caller)


async def _query(daemon: "Daemon", request: Request, query: Query) -> Any:
    def progress(done: int, total: int) -> None:
        request.notify("progress", [done, total])

    # The turn lasts until the answer is sent, which bounds the answers that the daemon holds.
    await request.until_sent.enter_async_context(daemon.turn(request.caller))
    answer = await daemon.run_query(
        request.caller, query.name, query.selection, query.options, progress if query.progress else None
    )
    return Packed(answer)


async def _start_trace(daemon: "Daemon", request: Request, wanted: TraceRequest) -> Any:
    await daemon.discovery.settle(2)
    for pid in Selection.from_wire(wanted.selection).pids:
        await status.require_recorded(daemon, request.caller, pid)
    trace = await daemon.agents.start(request.caller, wanted)
    if trace.exact:
        await asyncio.sleep(_FIRST_HOLDS)
        await daemon.recorder.drain()
    return daemon.traces.describe(trace)


async def _stop_trace(daemon: "Daemon", request: Request, named: Named) -> Any:
    trace = daemon.traces.find(request.caller, named.name)
    await daemon.agents.stop(trace)
    return daemon.traces.describe(trace)


async def _dump_trace(daemon: "Daemon", request: Request, named: Named) -> Any:
    trace = daemon.traces.find(request.caller, named.name)
    await daemon.agents.dump(trace)
    return daemon.traces.describe(trace)


async def _list_traces(daemon: "Daemon", request: Request, _: Nothing) -> Any:
    return [daemon.traces.describe(trace) for trace in daemon.traces.visible(request.caller)]


async def _stop(daemon: "Daemon", request: Request, _: Nothing) -> Any:
    if not request.caller.admin:
        raise StackreelError("only root and the admin group may stop the daemon; try sudo")
    request.until_sent.callback(daemon.stopping.set)


# Name -> the type of its arguments, and the function that answers.
METHODS: dict[str, tuple[type, Callable[["Daemon", Request, Any], Awaitable[Any]]]] = {
    "status": (Nothing, _status),
    "ps": (Nothing, _ps),
    "query": (Query, _query),
    "trace_start": (TraceRequest, _start_trace),
    "trace_stop": (Named, _stop_trace),
    "trace_dump": (Named, _dump_trace),
    "trace_list": (Nothing, _list_traces),
    "incident_list": (Nothing, incidents.list_method),
    "incident_get": (Named, incidents.get_method),
    "stop": (Nothing, _stop),
}


async def answer(daemon: "Daemon", request: Request) -> Any:
    if request.method not in METHODS:
        raise StackreelError(f"there is no method {request.method[:40]!r}; there are {', '.join(METHODS)}")
    shape, method = METHODS[request.method]
    try:
        arguments: Any = msgspec.convert(request.arguments, shape)
    except (msgspec.ValidationError, OverflowError) as error:
        raise StackreelError(f"{request.method} takes one map of named arguments: {error}") from None
    with daemon.meter.serving():
        return await method(daemon, request, arguments)
