"""Seven deadlocks with threads stuck behind them, beside waits that only look like one."""

import concurrent.futures
import sys
import threading
import time

INDEX_LOCK, AGAIN, POOL_LOCK, JOIN_LOCK, LEFT, RIGHT, SLOW = (threading.Lock() for _ in range(7))


class Books:
    def __init__(self):
        self.ledger_lock = threading.RLock()

    def post(self, both):
        with self.ledger_lock:  # took ledger
            both.wait()
            with INDEX_LOCK:  # wants index
                pass

    def reindex(self, both):
        with INDEX_LOCK:
            both.wait()
            with self.ledger_lock:
                pass


def take(lock):
    with lock:
        pass


def twice():
    with AGAIN:
        take(AGAIN)


def submit():
    with POOL_LOCK:
        concurrent.futures.ThreadPoolExecutor(1, "pool").submit(take, POOL_LOCK).result()


def wait_for_jobs(name, how, *other_jobs):
    lock, pool = threading.Lock(), concurrent.futures.ThreadPoolExecutor(2, name)
    with lock:
        list(how([pool.submit(*job) for job in ((take, lock), *other_jobs)]))


def join_under_lock():
    with JOIN_LOCK:
        start("joined", take, JOIN_LOCK).join()


def join_back():
    me = threading.current_thread()
    start("back", me.join).join()


def with_timeout(first, second, both, timeout):
    with first:
        both.wait()
        second.acquire(timeout=timeout)


def slow():
    with SLOW:
        start("patient", take, SLOW)
        time.sleep(3600)


def start(name, function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


both = threading.Barrier(2)
start("timed", with_timeout, LEFT, RIGHT, both, 3600)
start("untimed", with_timeout, RIGHT, LEFT, both, -1)
start("slow", slow)
start("hopeful", wait_for_jobs, "either", concurrent.futures.as_completed, (time.sleep, 3600))
print("ready", flush=True)
sys.stdin.readline()

books, both = Books(), threading.Barrier(3)
poster = start("poster", books.post, both)
start("reindexer", books.reindex, both)
both.wait()
start("auditor", take, INDEX_LOCK)
start("twice", twice)
start("submitter", submit)
start("gatherer", wait_for_jobs, "all", concurrent.futures.wait, (time.sleep, 3600))
start("collector", wait_for_jobs, "each", concurrent.futures.as_completed, (int,))
start("joiner", join_under_lock)
start("forth", join_back)
poster.join()
