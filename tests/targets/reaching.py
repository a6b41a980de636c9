"""Programs that are hard to sample: `reaching.py NAME`. Each prints a line when it is under way."""

import atexit
import ctypes
import hashlib
import importlib
import os
import signal
import sys
import threading
import time
import zlib


def start(target, name=None):
    thread = threading.Thread(target=target, name=name or target.__name__, daemon=True)
    thread.start()
    return thread


def spin():
    while True:
        for _ in range(1000):
            pass


def rest():
    print(os.getpid(), flush=True)
    threading.Event().wait()


def extensions():
    data = os.urandom(1 << 18)
    packer, numbers = zlib.compressobj(), list(range(10**6))

    def function():
        return [1, 2, len(zlib.compress(data))]

    def method():
        with open(os.devnull):
            for _ in range(1):
                packer.compress(data)

    def keywords():
        try:
            raise KeyError
        except KeyError:
            sorted(numbers, reverse=True)

    def generator():
        yield sum(*[numbers])

    def operator():
        return -1 in numbers

    print(flush=True)
    while True:
        function(), method(), keywords(), next(generator()), operator()


def spinner():
    start(spin)
    rest()


def both():
    start(spin)
    start(lambda: hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9), "native")
    rest()


def subinterpreter():
    name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    module = importlib.import_module(name)
    busy, asleep = module.create(), module.create()

    def enter(interpreter, body):
        module.run_string(interpreter, f"import time\ndef inside():\n    {body}\ninside()")

    start(lambda: enter(asleep, "time.sleep(10**6)"), "guest")
    time.sleep(0.3)
    print(flush=True)
    enter(busy, "for _ in range(10**12): pass")


def blas():
    import numpy

    matrix = numpy.ones((600, 600))
    print(flush=True)
    while True:
        matrix.dot(matrix)


def greenlets():
    import gevent.os

    def job():
        gevent.os.nb_read(0, 1)
        spin()

    gevent.os.make_nonblocking(0)
    print(flush=True)
    gevent.spawn(job).join()


def renamed():
    thread = start(threading.Event().wait, "before")
    print(flush=True)
    input()
    thread.name = "after"
    rest()


def headless():
    def outlive():
        signal.sigwait([signal.SIGUSR1])
        spin()

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    start(outlive)
    print(flush=True)
    input()
    ctypes.CDLL(None).pthread_exit(None)


def successor():
    """Needs a PID namespace of its own, where a thread can be given the id of one that has just ended."""

    def first():
        input()

    def second():
        if threading.get_native_id() == thread.native_id:
            print(flush=True)
            threading.Event().wait()

    thread = start(first)
    print(flush=True)
    thread.join()
    while True:  # the kernel frees the id some time after the thread has ended
        with open("/proc/sys/kernel/ns_last_pid", "w") as file:
            file.write(str(thread.native_id - 1))
        start(second).join()
        time.sleep(0.001)


def leaving():
    """Waits in an exit handler, and then in a finalizer while the interpreter is taken apart."""

    class Lingers:
        def __del__(self, read=os.read):
            read(0, 1)

    def farewell():
        os.read(0, 1)

    start(spin)
    sys.lingers = Lingers()
    atexit.register(farewell)
    print(flush=True)


def crowd():
    threading.stack_size(256 << 10)
    go = threading.Event()
    threads = [start(go.wait, f"member {number}") for number in range(2000)]
    print(flush=True)
    input()
    go.set()
    for thread in threads:
        thread.join()
    rest()


def forked():
    def fork():
        if not os.fork():
            start(spin)
            rest()

    start(fork).join()
    threading.Event().wait()


globals()[sys.argv[1]]()
