"""A small service to record: a master, three threaded workers that are recycled, and its own customers.

It has two faults to find: `export_catalog` burns CPU, and `refresh_rates` holds a lock while it waits.
"""

import ctypes
import difflib
import json
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

CATALOG = [{"name": f"item {n:04}", "price": n / 7, "tags": ["new", str(n % 13)]} for n in range(1500)]
RATES_LOCK = threading.Lock()
PR_SET_PTRACER = 0x59616D61


def search():
    return difflib.get_close_matches("item 0042", [item["name"] for item in CATALOG[:150]])


def export_catalog():
    return "\n".join(json.dumps(item, indent=1, sort_keys=True) for item in CATALOG * 8)


def refresh_rates():
    time.sleep(0.4)  # stands for a call to another service


def checkout():
    with RATES_LOCK:
        if random.random() < 0.04:
            refresh_rates()
        return sum(item["price"] for item in CATALOG)


def worker(lifetime):
    with ThreadPoolExecutor(8, "request") as pool:
        for _ in range(int(lifetime * 25)):
            pool.submit(random.choices([search, checkout, export_catalog], [45, 54, 1])[0])
            time.sleep(0.04)


def allow_reading_by(pid):
    """Where Yama lets users read only their own descendants, the daemon needs to be named."""
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, pid, 0, 0, 0)


def main(daemon):
    allow_reading_by(daemon)
    workers = 0
    while True:
        if workers == 3:
            os.wait()
            workers -= 1
        if not os.fork():
            allow_reading_by(daemon)
            worker(random.uniform(5, 9))
            sys.exit()
        workers += 1


if __name__ == "__main__":
    main(int(sys.argv[1]))
