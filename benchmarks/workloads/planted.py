"""Programs with planted delays, which log their own truth to the file that $TRUTH names.

`planted:asgi` and `planted:wsgi` answer `/FAULT/MILLISECONDS`. `python planted.py` is a batch job with
every kind of pool, which reads `FAULT MILLISECONDS` from its input and answers `done`.
"""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import http.client
import json
import multiprocessing
import os
import queue
import socket
import sys
import threading
import time


@contextlib.contextmanager
def truth():
    """Logs when the `with` block ran. The fault is on the block's first line."""
    frame = sys._getframe(2)
    entry = {"function": frame.f_code.co_name, "line": frame.f_lineno + 1, "pid": os.getpid()}
    start = time.time_ns() // 1000
    yield
    entry |= {"start": start, "length": time.time_ns() // 1000 - start}
    with open(os.environ["TRUTH"], "a") as log:
        print(json.dumps(entry), file=log)


def nap(seconds):
    with truth():
        time.sleep(seconds)


def spin(seconds):
    end = time.monotonic() + seconds
    with truth():
        while time.monotonic() < end: pass  # noqa: E701  # fmt: skip


def receive(seconds):
    ours, theirs = socket.socketpair()
    ours.settimeout(seconds)
    with ours, theirs, truth(), contextlib.suppress(TimeoutError):
        ours.recv(1)


def await_future(seconds):
    with truth(), contextlib.suppress(TimeoutError):
        concurrent.futures.Future().result(seconds)


def hog(seconds):
    """One C call that keeps the GIL."""
    with truth():
        ctypes.PyDLL(None).usleep(round(seconds * 1e6))


def collect(_seconds):
    gc.disable()
    heap = [[] for _ in range(4_000_000)]
    with truth():
        gc.collect()
    del heap
    gc.enable()


def blink():
    time.sleep(0.003)


def blink_often(seconds):
    for _ in range(round(seconds / 0.003)):
        blink()


FAULTS = {each.__name__: each for each in (nap, spin, receive, await_future, hog, collect, blink_often)}


async def hurry(seconds):
    """Keeps the loop busy, and never blocks it."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(100_000))
        await asyncio.sleep(0)


async def in_anyio_thread(seconds):
    import anyio.to_thread

    await anyio.to_thread.run_sync(time.sleep, seconds)


async def asgi(scope, _receive, send):
    _, name, milliseconds = scope["path"].split("/")
    if name in FAULTS:
        FAULTS[name](int(milliseconds) / 1000)
    else:
        await globals()[name](int(milliseconds) / 1000)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"%d" % os.getpid()})


def wsgi(environ, start_response):
    _, name, milliseconds = environ["PATH_INFO"].split("/")
    FAULTS[name](int(milliseconds) / 1000)
    start_response("200 OK", [])
    return [b"%d" % os.getpid()]


def request(path, fault, milliseconds):
    """Asks the server on the Unix socket `path`. Returns the pid that answered, or None if it is not up."""
    with contextlib.closing(http.client.HTTPConnection("planted")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(path)
        except OSError:
            return None
        connection.request("GET", f"/{fault}/{milliseconds}")
        return int(connection.getresponse().read())


def consume(jobs):
    while True:
        jobs.get()


def tick(stop):
    while not stop.wait(0.01):
        pass


def cross(first, second, both_held):
    with first:
        both_held.wait()
        with second:
            pass


def batch():
    # Forks come before threads.
    multiprocessing.set_start_method("fork")
    multiprocessing.Process(target=consume, args=[multiprocessing.Queue()], daemon=True).start()
    pool = multiprocessing.Pool(1)
    processes, threads = concurrent.futures.ProcessPoolExecutor(1), concurrent.futures.ThreadPoolExecutor(2)
    for jobs in (queue.Queue(), queue.SimpleQueue()):
        threading.Thread(target=consume, args=[jobs], daemon=True).start()
    threads.submit(int).result()
    print(pool.apply(os.getpid), processes.submit(os.getpid).result(), flush=True)
    for line in sys.stdin:
        name, milliseconds = line.split()
        if name == "hog":
            stop = threading.Event()
            threading.Thread(target=tick, args=[stop], name="ticker").start()
            time.sleep(0.1)
            hog(int(milliseconds) / 1000)
            time.sleep(0.1)
            stop.set()
        elif name == "deadlock":
            locks, both_held = [threading.Lock(), threading.Lock()], threading.Barrier(2)
            for order in (locks, locks[::-1]):
                threading.Thread(target=cross, args=[*order, both_held], daemon=True).start()
        else:
            pool.apply(FAULTS[name], [int(milliseconds) / 1000])
        print("done", flush=True)


if __name__ == "__main__":
    batch()
