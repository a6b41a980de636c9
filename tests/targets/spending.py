"""Programs whose use of time is known: `spending.py NAME`."""

import ctypes
import os
import random
import signal
import sys
import threading
import time
import zlib


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        for _ in range(200):
            pass


def sixty():
    burn(0.006)


def thirty():
    burn(0.003)


def ten():
    burn(0.001)


def shares():
    while True:
        sixty()
        thirty()
        ten()


def squeeze(seconds):
    until, data = time.thread_time() + seconds, random.randbytes(20_000)
    while time.thread_time() < until:
        zlib.compress(data)


def mostly_without_the_gil():
    while True:
        squeeze(0.014)
        burn(0.006)


def work():
    burn(0.002)


def nap():
    time.sleep(0.008)


def bursts():
    def loop():
        while True:
            work()
            nap()

    threading.Thread(target=loop, name="bursts").start()


def tenth():
    """199 threads that keep waking, and one that is in `rare` a tenth of the time, by its own count."""

    def naps():  # a wait in a generator is never recognised at a glance, so each takes a turn
        while True:
            yield time.sleep(0.2)

    def doze():
        for _ in naps():
            pass

    def rare():
        burn(0.004)

    def loop():
        while True:
            start = time.monotonic()
            rare()
            time.sleep(9 * (time.monotonic() - start))

    for number in range(198):
        threading.Thread(target=doze, name=f"dozer {number}").start()
        time.sleep(0.001)
    threading.Thread(target=loop, name="tenth").start()


def pool():
    """40 threads that each spend a fifth of their time in `short`."""

    def short():
        time.sleep(0.01 + random.random() * 0.02)

    def loop():
        while True:
            short()
            time.sleep(0.04 + random.random() * 0.08)

    for _ in range(40):
        threading.Thread(target=loop).start()


def churn():
    while True:
        threads = [threading.Thread(target=time.sleep, args=(0.001,)) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def states():
    def compress():
        data = bytes(range(256)) * 40_000
        while True:
            zlib.compress(data)

    for name, target in {
        "native": compress,
        "sleep": lambda: time.sleep(10**6),
        "io": sys.stdin.read,
        "lock": threading.Event().wait,
        "stackreel-agent": threading.Event().wait,
    }.items():
        threading.Thread(target=target, name=name).start()


def gil():
    def hog():
        time.sleep(0.1)
        ctypes.PyDLL(None).sleep(10**6)

    def behind():
        while True:
            time.sleep(0.2)

    threading.Thread(target=behind, name="behind").start()
    threading.Thread(target=hog, name="hog").start()


def reuse():
    """Each function is freed before the next is made, which so gets its address. Its line is its number."""
    for number in range(1, 10**6):
        scope = {"time": time, "burn": burn}
        action = "time.sleep(0.02)" if number % 2 else "burn(0.02)"
        exec("\n" * (number - 1) + f"def made_{number:06}(): {action}", scope)
        start = time.time()
        scope.popitem()[1]()
        print(number, start, time.time(), flush=True)


def wakes():
    """Sleeps until told, and then spends 50 ms in `woken`."""

    def woken():
        start = time.time()
        time.sleep(0.05)
        print(start, time.time(), flush=True)

    def loop():
        for _ in sys.stdin:
            woken()

    threading.Thread(target=loop).start()


def signals():
    """Counts real-time signals, which are never merged, while it keeps a CPU busy."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGRTMIN, lambda *_: None)

    def count():
        total = 0
        print("counting", flush=True)
        while True:
            total += len(os.read(reader, 1 << 16))
            print(total, flush=True)

    threading.Thread(target=count).start()
    shares()


print("ready", flush=True)
globals()[sys.argv[1]]()
threading.Event().wait()
