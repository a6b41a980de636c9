"""One thread that sleeps, and now and then starts a second one that only sleeps too. Prints their spans."""

import threading
import time


def helper():
    start = time.time()
    time.sleep(0.8)
    print(start, time.time(), flush=True)


for _ in range(3):
    time.sleep(0.55)
    thread = threading.Thread(target=helper)
    thread.start()
    thread.join()
time.sleep(0.2)
