"""Many threads that wake often, and one C call that keeps the GIL for each number of seconds on the input."""

import ctypes
import sys
import threading
import time


def beat():
    while True:
        time.sleep(0.04)


def hog(seconds):
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


for _ in range(64):
    threading.Thread(target=beat, daemon=True).start()
print("ready", flush=True)
for line in sys.stdin:
    hog(float(line))
    print("done", flush=True)
