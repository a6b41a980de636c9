"""Many kinds of wait at once, each for good. Threads are called SCENE-holder and SCENE-waiter.

The test finds the lines that matter by their comments.
"""

import concurrent.futures
import contextlib
import importlib.util
import logging
import multiprocessing
import os
import queue
import sys
import threading
import time
import types

PLAIN, REENTRANT, BARE, BARE_REENTRANT = (
    threading.Lock(),
    threading.RLock(),
    threading.Lock(),
    threading.RLock(),
)
TRIED, HANDLED, MANAGED, SPUN, TIMED, LET_GO, UNLOCKED = (threading.Lock() for _ in range(7))
HELPED, PASSED, BESIDE, OTHER = (threading.Lock() for _ in range(4))
ORPHANED = threading.RLock()
SHARDS = {"a secret": threading.Lock()}
SHARED = multiprocessing.get_context("fork").Lock()
CHANGED, TAKEN_OVER = threading.Condition(), threading.Condition(threading.Lock())
READY, SLOTS, JOBS, SIMPLE = threading.Event(), threading.Semaphore(0), queue.Queue(1), queue.SimpleQueue()
RESULT = concurrent.futures.Future()
log = logging.getLogger("scenes")
reader, _ = os.pipe()
inside = threading.Semaphore(0)


class Books:
    registry_lock = threading.Lock()

    def __init__(self):
        self.ledger_lock = threading.Lock()


class Cache:
    def __init__(self):
        self.lock = threading.Lock()

    def refill(self):
        with self.lock:
            self.prepare()
            stay()

    def prepare(self):
        self.unlock()

    def unlock(self):
        self.lock.release()


class StuckHandler(logging.Handler):
    def emit(self, record):
        stay()


books, cache = Books(), Cache()
app = types.SimpleNamespace(books=books)
log.addHandler(StuckHandler())


def stay():
    inside.release()
    os.read(reader, 1)  # stay


@contextlib.contextmanager
def managed():
    with MANAGED:  # took contextmanager
        yield


@contextlib.contextmanager
def unlocked(lock):
    lock.release()
    try:
        yield
    finally:
        lock.acquire()


def hold(scene):
    if scene == "plain":
        with PLAIN:  # took plain
            stay()
    elif scene == "rlock":
        with REENTRANT:  # took rlock
            stay()
    elif scene == "try":
        with open(os.devnull), TRIED:  # took try
            try:
                for _ in range(1):
                    with contextlib.suppress(KeyError):
                        stay()
            finally:
                log.debug("done")
    elif scene == "except":
        with HANDLED:  # took except
            try:
                raise KeyError
            except KeyError:
                stay()
    elif scene == "contextmanager":
        with managed():
            stay()
    elif scene == "attribute":
        with books.ledger_lock:  # took attribute
            stay()
    elif scene == "class":
        with Books.registry_lock:  # took class
            stay()
    elif scene == "dict":
        with SHARDS["a secret"]:  # took dict
            stay()
    elif scene == "timed":
        with TIMED:  # took timed
            stay()
    elif scene == "condition":
        with CHANGED:  # took condition
            stay()
    elif scene == "behind_wait":
        with TAKEN_OVER:  # took behind_wait
            stay()
    elif scene == "logging":
        log.error("slow disk")
    elif scene == "import":
        import slow_import  # noqa: F401


def hold_bare(lock):
    lock.acquire()
    stay()


GUARDED, OUTER_GUARD, ALIASED, RELAXED, HOPEFUL, INSIDE_OUT = (threading.Lock() for _ in range(6))


class Account:
    def __init__(self):
        self.lock = threading.Lock()

    def hold(self):
        OUTER_GUARD.acquire()  # took outer_guard
        try:
            self.lock.acquire()  # took inner_guard
            try:
                with contextlib.suppress(KeyError):
                    stay()
            finally:
                self.lock.release()
        finally:
            OUTER_GUARD.release()


account = Account()


def hold_guarded(lock):
    lock.acquire()  # took guard
    try:
        return stay()
    finally:
        lock.release()


def let_go_in_guard():
    RELAXED.acquire()
    try:
        RELAXED.release()
        stay()
    finally:
        RELAXED.release()


def let_go_by_alias():
    other = ALIASED
    ALIASED.acquire()
    try:
        other.release()
        stay()
    finally:
        ALIASED.release()


def go_on_without():
    HOPEFUL.acquire(False)
    try:
        stay()
    finally:
        HOPEFUL.release()


def take_too_late():
    try:
        stay()
        INSIDE_OUT.acquire()
    finally:
        INSIDE_OUT.release()


def hold_spinning():
    with SPUN:  # took running
        inside.release()
        while True:
            sum(range(20_000))
            time.sleep(0.002)


def wait_inside(condition):
    with condition:
        inside.release()
        condition.wait()


def let_go():
    with LET_GO:
        LET_GO.release()
        stay()


def let_go_by_manager():
    with UNLOCKED, unlocked(UNLOCKED):
        stay()


STEPPED = threading.Lock()


def release_helped():
    HELPED.release()


def release_other():
    OTHER.release()


def release_given(lock):
    lock.release()


def let_go_by_helper():
    with HELPED:
        release_helped()
        stay()


def let_go_by_argument():
    with PASSED:
        release_given(PASSED)
        stay()


def run_under(lock, step):
    with lock:
        step()
        inside.release()  # not through `stay`, which would be a helper that releases something
        os.read(reader, 1)


def release_stepped():
    STEPPED.release()


def hold_beside():
    OTHER.acquire()
    with BESIDE:  # took beside
        release_other()
        stay()


def wait_for(lock):
    lock.acquire()


def wait(scene):
    if scene == "plain":
        with PLAIN:  # wait plain
            pass
    elif scene == "rlock":
        with REENTRANT:  # wait rlock
            pass
    elif scene == "try":
        TRIED.acquire()  # wait try
    elif scene == "except":
        HANDLED.acquire(True)  # wait except
    elif scene == "contextmanager":
        with managed():
            pass
    elif scene == "attribute":
        app.books.ledger_lock.acquire()  # wait attribute
    elif scene == "class":
        books.registry_lock.acquire()  # wait class
    elif scene == "dict":
        SHARDS["a secret"].acquire()  # wait dict
    elif scene == "timed":
        TIMED.acquire(timeout=3600)  # wait timed
    elif scene == "condition":
        with CHANGED:  # wait condition
            pass
    elif scene == "behind_wait":
        TAKEN_OVER.acquire()  # wait behind_wait
    elif scene == "logging":
        log.error("waits")  # wait logging
    elif scene == "import":
        import slow_import  # noqa: F401  # wait import
    elif scene == "bare":
        BARE.acquire()  # wait bare
    elif scene == "bare_rlock":
        BARE_REENTRANT.acquire()  # wait bare_rlock
    elif scene == "running":
        SPUN.acquire()  # wait running
    elif scene == "let_go":
        LET_GO.acquire()  # wait let_go
    elif scene == "unlocked":
        UNLOCKED.acquire()  # wait unlocked
    elif scene == "beside":
        BESIDE.acquire()  # wait beside
    elif scene == "orphaned":
        ORPHANED.acquire()  # wait orphaned
    elif scene == "shared":
        with SHARED:  # wait shared
            pass
    elif scene == "Event":
        READY.wait()  # wait Event
    elif scene == "Semaphore":
        SLOTS.acquire()  # wait Semaphore
    elif scene == "Queue":
        JOBS.put(2)  # wait Queue
    elif scene == "SimpleQueue":
        SIMPLE.get()  # wait SimpleQueue
    elif scene == "Future":
        RESULT.result()  # wait Future
    elif scene == "join":
        next(each for each in threading.enumerate() if each.name == "plain-holder").join()  # wait join


def start(name, function, *arguments):
    threading.Thread(target=function, args=arguments, name=name, daemon=True).start()
    if not name.endswith("waiter"):
        inside.acquire()


class SlowImport:
    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self) if name == "slow_import" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        stay()


def hold_shared(tell):
    with SHARED:  # took shared
        os.write(tell, b"!")
        stay()


def main():
    told, tell = os.pipe()
    if not (child := os.fork()):
        hold_shared(tell)
    os.read(told, 1)

    sys.meta_path.append(SlowImport())
    JOBS.put(1)
    start("condition-sleeper", wait_inside, CHANGED)
    start("behind_wait-sleeper", wait_inside, TAKEN_OVER)
    held = "plain rlock try except contextmanager attribute class dict timed"
    held += " condition behind_wait logging import"
    for scene in held.split():
        start(f"{scene}-holder", hold, scene)
    start("running-holder", hold_spinning)
    start("let_go-former", let_go)
    start("unlocked-former", let_go_by_manager)
    start("beside-holder", hold_beside)
    start("guard-holder", hold_guarded, GUARDED)
    start("guards-holder", account.hold)
    start("hopeful-holder", hold_bare, HOPEFUL)
    start("hopeful-former", go_on_without)
    guards = {"guard": GUARDED, "outer_guard": OUTER_GUARD, "inner_guard": account.lock, "hopeful": HOPEFUL}
    for scene, lock in guards.items():
        start(f"{scene}-waiter", wait_for, lock)
    start("harmless-step", run_under, threading.Lock(), time.monotonic)
    for scene, former, lock in [
        ("step", lambda: run_under(STEPPED, release_stepped), STEPPED),
        ("relaxed", let_go_in_guard, RELAXED),
        ("alias", let_go_by_alias, ALIASED),
        ("late", take_too_late, INSIDE_OUT),
        ("helper", let_go_by_helper, HELPED),
        ("argument", let_go_by_argument, PASSED),
        ("method", cache.refill, cache.lock),
    ]:
        start(f"{scene}-former", former)
        start(f"{scene}-holder", hold_bare, lock)
        start(f"{scene}-waiter", wait_for, lock)
    for scene, lock in {
        "bare": BARE,
        "bare_rlock": BARE_REENTRANT,
        "let_go": LET_GO,
        "unlocked": UNLOCKED,
    }.items():
        start(f"{scene}-holder", hold_bare, lock)
    others = "running beside bare bare_rlock let_go unlocked shared"
    others += " Event Semaphore Queue SimpleQueue Future join"
    for scene in held.split() + others.split():
        start(f"{scene}-waiter", wait, scene)

    # No thread may start after this one ends, or it would inherit its id, and with that the lock.
    taken = threading.Event()
    threading.Thread(
        target=lambda: (taken.wait(), wait("orphaned")), name="orphaned-waiter", daemon=True
    ).start()
    owner = threading.Thread(target=ORPHANED.acquire)
    owner.start()
    owner.join()
    taken.set()
    print(child, flush=True)
    sys.stdin.read()
    os.kill(child, 9)
    os._exit(0)


main()
