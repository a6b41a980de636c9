"""Tells a thread that waits for work from one whose work waits. Only the stack shows the difference."""

import functools
from collections.abc import Sequence
from itertools import pairwise

from stackreel.daemon.query.places import is_own, library_path
from stackreel.sampler.records import Activity, Frame, State

ON_CPU = frozenset({Activity.PYTHON, Activity.NATIVE, Activity.GC})
WAITS = frozenset({Activity.LOCK, Activity.IO, Activity.SLEEP})

Place = tuple[str, str]  # a library's file, and a function's name without its class


def _places(table: dict[str, str]) -> frozenset[Place]:
    return frozenset((file, name) for file, names in table.items() for name in names.split())


# These only wait; their caller knows what for.
_WAITING_FILES = frozenset(
    {"selectors.py", "queue.py", "socket.py", "ssl.py"}
    | {f"multiprocessing/{name}.py" for name in ("connection", "queues", "synchronize")}
    | {f"multiprocessing/popen_{name}.py" for name in ("fork", "forkserver")}
)
_JOINS = _places({"threading.py": "join", "multiprocessing/process.py": "join"})
_WAITING = _JOINS | _places({"threading.py": "wait acquire __enter__ _wait_for_tstate_lock"})
QUEUE_GET = Frame("[SimpleQueue.get]")
_GETS = _places({"queue.py": "get", "multiprocessing/queues.py": "get", "": "get]"})

EVENT_LOOPS = _places(
    {
        "asyncio/base_events.py": "_run_once",
        # uvloop has no frames of its own, so its caller is the leaf.
        "asyncio/runners.py": "run",
        "uvloop/__init__.py": "run",
        "uvicorn/_compat.py": "asyncio_run",
        "aiohttp/web.py": "run_app",
    }
)
_WAITING_FOR_WORK = _places(
    {
        "concurrent/futures/thread.py": "_worker",
        "concurrent/futures/process.py": "_process_worker wait_result_broken_or_wakeup",
        "multiprocessing/pool.py": "worker _handle_tasks _handle_results _handle_workers _wait_for_updates",
        "multiprocessing/queues.py": "_feed",
        "multiprocessing/resource_tracker.py": "main",
        "multiprocessing/forkserver.py": "main",
        "logging/handlers.py": "dequeue",
        "socketserver.py": "serve_forever",
        "threading.py": "_shutdown",
        "anyio/_backends/_asyncio.py": "run",
        "trio/_core/_run.py": "run",
        "trio/_core/_io_epoll.py": "get_events",
        "trio/_core/_thread_cache.py": "_work",
        "gevent/hub.py": "run",
        "gevent/libev/corecffi.py": "run",
        "gevent/_threading.py": "acquire_with_timeout",
        "gunicorn/arbiter.py": "sleep wait_for_signals",
        "gunicorn/workers/sync.py": "wait",
        "gunicorn/workers/gthread.py": "run wait_for_and_dispatch_events",
        "uvicorn/supervisors/multiprocess.py": "run pong ping",
        "uvicorn/supervisors/basereload.py": "pause",
        "waitress/task.py": "handler_thread",
        "waitress/wasyncore.py": "poll poll2",
        "billiard/connection.py": "_recv",
        "kombu/utils/eventio.py": "poll",
    }
)
# Below one of these a request or a job is under way, and whatever it waits for is its own delay.
_AT_WORK = _places(
    {
        "concurrent/futures/thread.py": "run",
        "asyncio/events.py": "_run",
        "multiprocessing/pool.py": "mapstar starmapstar",
        "socketserver.py": "finish_request",
        "gunicorn/workers/sync.py": "handle_request",
        "gunicorn/workers/gthread.py": "handle_request",
        "gunicorn/workers/base_async.py": "handle_request",
        "waitress/task.py": "service",
        "flask/app.py": "wsgi_app",
        "django/core/handlers/base.py": "get_response",
        "uvicorn/protocols/http/h11_impl.py": "run_asgi",
        "uvicorn/protocols/http/httptools_impl.py": "run_asgi",
        "celery/app/trace.py": "trace_task",
    }
)
_PACKAGED_FILES = sorted({file for file, _ in EVENT_LOOPS | _WAITING_FOR_WORK | _AT_WORK if "/" in file})
_ANYIO_WORKER = ("anyio/_backends/_asyncio.py", "run")
_CALLS_FOR_WORK = frozenset({"accept", "accept4", "pause", "rt_sigsuspend", "rt_sigtimedwait"})


def place_of(frame: Frame) -> Place:
    return _known_path(frame.file), frame.name.rpartition(".")[2]


@functools.lru_cache(maxsize=1 << 14)
def _known_path(file: str) -> str:
    """Also knows a server or pool that was installed outside site-packages, as `pip --target` does."""
    if path := library_path(file):
        return path
    return next((known for known in _PACKAGED_FILES if file.endswith(f"/{known}")), "")


def is_at_work(frames: Sequence[Frame]) -> bool:
    """Whether a server or a pool is known to be running a request or a job here."""
    return _at_work([place_of(frame) for frame in frames])


def _at_work(places: list[Place]) -> bool:
    return not _AT_WORK.isdisjoint(places) or _ANYIO_WORKER in places[:-1]


def is_idle(frames: Sequence[Frame], state: State) -> bool:
    if state.activity not in WAITS:
        return False
    places = [place_of(frame) for frame in frames]
    depth = len(frames)
    while depth and _only_waits(frames[depth - 1], places[depth - 1]):
        depth -= 1
    if not depth:
        return not frames  # a server that embeds Python, such as uWSGI, between requests
    caller, outer, inner = places[depth - 1], places[: depth - 1], places[depth:]
    # A pool's own frame is also the leaf while it runs a job that is written in C.
    if caller in _WAITING_FOR_WORK and (
        state.activity != Activity.SLEEP or caller[1] not in ("worker", "run")
    ):
        return True
    if state.task or _at_work(places):
        return False
    if caller in EVENT_LOOPS:
        return state.activity == Activity.IO
    if state.call in _CALLS_FOR_WORK or ("socket.py", "accept") in inner:
        return True
    if not is_own(frames[depth - 1]):
        # A library's queue is more often a pool of connections than of jobs.
        return outer[-1:] == [("threading.py", "run")] and not _GETS.isdisjoint(inner)
    if state.call.startswith("epoll") or not _GETS.isdisjoint(inner):
        return True
    supervises = not _JOINS.isdisjoint(inner) or state.call in ("wait4", "waitid")
    return supervises and ("threading.py", "_bootstrap") not in outer


def takes_from_queue(frames: Sequence[Frame]) -> bool:
    """Whether own code calls a queue's `get`."""
    return any(is_own(caller) and place_of(called) in _GETS for caller, called in pairwise(frames))


def _only_waits(frame: Frame, place: Place) -> bool:
    if not frame.file:
        return frame.name not in ("[cut]", "[damaged]")
    return place in _WAITING or (place[0] in _WAITING_FILES and place not in _WAITING_FOR_WORK)
