"""Planted lock faults that log their own truth, one JSON line for each time that a lock was taken.

A WSGI application (`locked:application`), or as a script a pool of processes: `locked.py METHOD`.
LOCK_LOG names the log. With LOCK_PACE=healthy the holds are short, nested and unending.
"""

import contextlib
import json
import multiprocessing
import os
import random
import sys
import threading
import time

LOG = os.open(os.environ["LOCK_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
HEALTHY = os.environ.get("LOCK_PACE") == "healthy"
RATES, STOCK, SESSION, GUARDED, BARE, OUTER, INNER = (threading.Lock() for _ in range(7))
CATALOG, CHANGED = threading.RLock(), threading.Condition(threading.Lock())
shared = None


def line():
    return sys._getframe(1).f_lineno


def work(burn=False):
    seconds = random.uniform(0, 0.04) if HEALTHY else random.choice([0.002, random.uniform(0.15, 0.45)])
    until = time.monotonic() + seconds
    while burn and time.monotonic() < until:
        sum(range(200))
    time.sleep(0 if burn else seconds)


def note(lock, asked, got, took):
    entry = {"lock": lock, "pid": os.getpid(), "tid": threading.get_native_id(), "line": took}
    os.write(LOG, json.dumps(entry | {"asked": asked, "got": got, "left": time.time()}).encode() + b"\n")


def plain():
    asked = time.time()
    with RATES:
        got, took = time.time(), line() - 1
        work()
        note("RATES", asked, got, took)


def try_inside_with():
    asked = time.time()
    with STOCK:
        got, took = time.time(), line() - 1
        try:
            work(burn=random.random() < 0.3)
        finally:
            note("STOCK", asked, got, took)


@contextlib.contextmanager
def session():
    asked = time.time()
    with SESSION:
        got, took = time.time(), line() - 1
        yield
        note("SESSION", asked, got, took)


def managed():
    with session():
        work()


def reentrant():
    asked = time.time()
    with CATALOG:
        got, took = time.time(), line() - 1
        with CATALOG:
            work()
        note("CATALOG", asked, got, took)


def condition():
    asked = time.time()
    with CHANGED:
        got, took = time.time(), line() - 1
        work()
        note("CHANGED", asked, got, took)
        # Still inside the `with`, and no longer the holder.
        if random.random() < 0.3:
            CHANGED.wait(0.02 if HEALTHY else 0.3)


def guarded():
    asked = time.time()
    GUARDED.acquire()
    got, took = time.time(), line() - 1
    try:
        work()
        note("GUARDED", asked, got, took)
    finally:
        GUARDED.release()


def bare():
    asked = time.time()
    BARE.acquire()
    got, took = time.time(), line() - 1
    work()
    note("BARE", asked, got, took)
    BARE.release()


def across_processes():
    asked = time.time()
    with shared:
        got, took = time.time(), line() - 1
        work()
        note("shared", asked, got, took)


def nested():
    """Takes two locks in either order, and backs off where a deadlock would be."""
    if random.random() < 0.8:
        with OUTER:
            work()
            with INNER:
                work()
    else:
        with INNER:
            if OUTER.acquire(timeout=random.choice([0.01, 0.1, 1.2])):
                OUTER.release()


def fault(faults):
    # Threads agree on the fault of the moment, so that they meet at its lock.
    chosen = random.choice(faults) if HEALTHY else faults[int(time.time() / 1.5) % len(faults)]
    chosen()


FAULTS = [plain, try_inside_with, managed, reentrant, condition, guarded, bare] + [nested] * 3 * HEALTHY


def application(environ, start_response):
    fault(FAULTS)
    start_response("200 OK", [("Content-Length", "0")])
    return []


def keep_faulting(faults):
    while True:
        fault(faults)
        time.sleep(random.uniform(0, 0.001 if HEALTHY else 0.4))


def worker(lock):
    global shared
    shared = lock
    for _ in range(8 if HEALTHY else 3):
        threading.Thread(target=keep_faulting, args=([*FAULTS, across_processes],)).start()


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    lock = context.Lock()
    workers = [context.Process(target=worker, args=(lock,)) for _ in range(2)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()
