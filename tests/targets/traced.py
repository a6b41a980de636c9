"""Runs the scene that each line of its input names, and answers with the scene's own truth as JSON."""

import asyncio
import contextlib
import cProfile
import gc
import json
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

RATES_LOCK = threading.Lock()
EARLY_LOCK = threading.Lock()
LINES_SEEN = []


def in_threads(*targets):
    threads = [threading.Thread(target=target, name=target.__name__) for target in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def line():
    return sys._getframe(1).f_lineno


# Calls


def leaf(number):
    return number + 1


def fibonacci(number):
    return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)


def numbers(count):
    for number in range(count):
        with contextlib.suppress(KeyError):
            yield leaf(number)


def delegating(count):
    yield from numbers(count)


def failing(depth):
    if depth:
        failing(depth - 1)
    raise ValueError(depth)


async def napping():
    for _ in range(3):
        await asyncio.sleep(0)
    await asyncio.sleep(100)


async def cancelling():
    task = asyncio.ensure_future(napping())
    for _ in range(6):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])


def mixed():
    for _ in range(40):
        fibonacci(9)
        sum(delegating(20))
        interrupted = delegating(5)
        next(interrupted)
        interrupted.throw(KeyError())
        interrupted.close()
        with contextlib.suppress(ValueError):
            failing(4)
    asyncio.run(cancelling())


def threaded():
    in_threads(mixed, mixed, mixed)
    for _ in range(30):
        in_threads(brief)
    return {}


def counted():
    """cProfile watches the same calls as the agent."""
    profile = cProfile.Profile(builtins=False)
    profile.runcall(cushioned, 30)
    return {
        entry.code.co_qualname: entry.callcount
        for entry in profile.getstats()
        if getattr(entry.code, "co_filename", "") == __file__ and entry.code is not cushioned.__code__
    }


def cushioned(depth):
    """cProfile has one stack for all threads, and counts twice what another thread leaves at its bottom."""
    return cushioned(depth - 1) if depth else threaded()


def brief():
    leaf(1)


def flood(count):
    for number in range(int(count)):
        leaf(number)


def last_words():
    leaf(0)


def parked(event):
    event.wait()


def park():
    threading.Thread(target=parked, args=[threading.Event()], name="parked", daemon=True).start()


def timed(function, *arguments):
    start = time.monotonic()
    function(*arguments)
    return time.monotonic() - start


def fetch():
    time.sleep(0.3)


def handler():
    leaf(1)
    fetch()


def cached(missing):
    if missing:
        time.sleep(0.6)


def slow_ones():
    for _ in range(100_000):
        cached(False)
    return {"handler": timed(handler), "cached": timed(cached, True)}


def pooled():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(handler).result()
        time.sleep(0.8)


def alarmed():
    """A signal handler raises at random moments, most of which are inside the agent's callbacks."""

    def ring(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    for _ in range(150):
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
            until_interrupted()
    handler()


def until_interrupted():
    while True:
        fibonacci(3)


# Locks


class Books:
    def __init__(self):
        self.lock = threading.RLock()

    def post(self):
        with self.lock, self.lock:
            pass


def contended(take):
    """The holder lets go once the waiter has waited for a while."""
    holding, truth = threading.Event(), {}

    def holder():
        truth["took"] = line() + 1
        RATES_LOCK.acquire()
        holding.set()
        while "asked" not in truth:
            time.sleep(0.001)
        time.sleep(0.4)
        RATES_LOCK.release()

    def by_with():
        holding.wait()
        truth["asked"] = line() + 1
        with RATES_LOCK:
            pass

    def by_acquire():
        holding.wait()
        truth["refused"] = [RATES_LOCK.acquire(False), RATES_LOCK.acquire(timeout=0.001)]
        truth["asked"] = line() + 1
        if RATES_LOCK.acquire(timeout=60):
            RATES_LOCK.release()

    in_threads(holder, locals()[take])
    return truth


def every_lock_use():
    books, jobs, ready = Books(), queue.Queue(), threading.Condition()
    for _ in range(7):
        books.post()
    failed = threading.Lock()
    for _ in range(5):
        with contextlib.suppress(ValueError), failed:
            failing(0)
    stacked = threading.Lock()
    with contextlib.ExitStack() as stack:
        stack.enter_context(stacked)
    with ready:
        ready.wait(0.05)
    with contextlib.suppress(queue.Empty):
        jobs.get(timeout=0.05)


def hammer():
    busy = threading.Lock()

    def hammering():
        for _ in range(500):
            with busy:
                time.sleep(0)

    in_threads(hammering, hammering, hammering)


def alarmed_in_locks():
    """Returns how often an exception from a signal handler left the lock locked."""

    def ring(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    leaks = 0
    for _ in range(300):
        guarded = threading.Lock()
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
            lock_until_interrupted(guarded)
        leaks += guarded.locked()
    return leaks


def warm_up_locks():
    """Each instruction has one event before it is disabled. A handler that raised there could leak a lock."""
    lock_until_interrupted(threading.Lock(), 2)


def lock_until_interrupted(guarded, times=10**9):
    for _ in range(times):
        with guarded:
            pass


def take_early():
    EARLY_LOCK.acquire()
    return line() - 1


def want_early():
    threading.Thread(target=lambda: EARLY_LOCK.acquire(), name="latecomer", daemon=True).start()
    time.sleep(0.3)


# The process


def tools():
    return [sys.monitoring.get_tool(number) for number in range(6)]


def instrumented():
    """The names of this file's functions that still have an instrumented instruction after a call."""
    import dis

    functions = (leaf, fibonacci, Books.post)
    leaf(1), fibonacci(2), Books().post()
    opcodes = {function.__name__: function.__code__._co_code_adaptive[::2] for function in functions}
    return [
        name for name, some in opcodes.items() if any("INSTRUMENTED" in dis.opname[each] for each in some)
    ]


def take_tools():
    for number in (3, 4, 5):
        sys.monitoring.use_tool_id(number, "rival")


def watch_lines():
    """Another tool, which disables each line of `leaf` once it has seen it, as coverage does."""

    def seen(code, number):
        LINES_SEEN.append(number)
        return sys.monitoring.DISABLE

    sys.monitoring.use_tool_id(sys.monitoring.COVERAGE_ID, "coverage")
    sys.monitoring.register_callback(sys.monitoring.COVERAGE_ID, sys.monitoring.events.LINE, seen)
    sys.monitoring.set_local_events(sys.monitoring.COVERAGE_ID, leaf.__code__, sys.monitoring.events.LINE)


def lines_seen():
    leaf(0)
    return len(LINES_SEEN)


def memory():
    if not tracemalloc.is_tracing():
        gc.disable()
        tracemalloc.start()
    return {"bytes": tracemalloc.get_traced_memory()[0], "files": len(os.listdir("/proc/self/fd"))}


def fork():
    """The child takes over the conversation."""
    if os.fork():
        os.wait()
        os._exit(0)
    return os.getpid()


def work_in_children():
    for _ in range(3):
        child = multiprocessing.get_context("fork").Process(target=work_once_traced)
        child.start()
        child.join()


def work_once_traced():
    while "stackreel" not in tools():
        time.sleep(0.01)
    time.sleep(0.1)  # the id is taken a moment before events begin
    flood(100)


def bottomless(lock):
    with lock:
        bottomless(lock)


def overflow():
    """Returns the files in the tracebacks, and whether the lock was left free."""
    lock, files = threading.RLock(), set()
    for _ in range(5):
        flood(1000)
        try:
            bottomless(lock)
        except RecursionError as error:
            files |= {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
        doze()
    return sorted(files), not lock._is_owned()


def doze():
    time.sleep(0.05)


def close_everything():
    """Returns files that now have the numbers of whatever was open."""
    numbers = [number for number in map(int, os.listdir("/proc/self/fd")) if number > 2]
    os.closerange(3, 4096)
    file = os.open(os.environ["SCRATCH"], os.O_RDWR | os.O_CREAT)
    for number in numbers:
        os.dup2(file, number)
    return numbers


def sizes(*numbers):
    return [os.fstat(int(number)).st_size for number in numbers]


def spin_in_a_thread():
    def until_traced():
        while tools().count("stackreel") < 2:
            time.sleep(0.01)

    in_threads(until_traced)


def own_session():
    session = sys.modules["_stackreel_agent.session"].Session
    return next(each for each in gc.get_objects() if type(each) is session)


def session_number():
    return own_session().id


def send(message):
    """Through the agent's own connection."""
    link = own_session().link
    with link.lock:
        link.post(bytes.fromhex(message))
        link.pump()


def load_agent(root):
    sys.path.append(root)
    import stackreel.agent  # noqa: F401


def converse():
    print("ready", flush=True)
    for request in sys.stdin:
        name, *arguments = request.split()
        print(json.dumps(globals()[name](*arguments)), flush=True)


converse()
