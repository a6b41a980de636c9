"""A target that keeps making threads, processes and code objects. Prints `ready`, then runs until killed."""

import itertools
import os
import threading
import time


def work(number):
    scope = {"time": time}
    exec(f"def job_{number}():\n    sum(range(20_000))\n    time.sleep(0.15)", scope)
    scope[f"job_{number}"]()


print("ready", flush=True)
for number in itertools.count():
    threads = [threading.Thread(target=work, args=(4 * number + n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if number % 10 == 0:
        if not (child := os.fork()):
            for _ in range(10):
                work(number)
            os._exit(0)
        os.waitpid(child, 0)
