"""Waits for orders on its input, and answers each with the pid of the process that it concerns."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time

PR_SET_DUMPABLE = 4


def serve():
    while True:
        time.sleep(0.01)


def obey(order, *arguments):
    if order == "fork":
        return os.fork() or serve()
    if order == "spawn":
        worker = multiprocessing.get_context("spawn").Process(target=serve, daemon=True)
        worker.start()
        return worker.pid
    if order == "run":
        return subprocess.Popen(arguments).pid
    if order == "exec":
        os.execvp(arguments[0], arguments)
    if order == "hide":
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    if order == "become":
        os.setgroups([])
        os.setgid(int(arguments[0]))
        os.setuid(int(arguments[0]))
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
    return os.getpid()


if __name__ == "__main__":
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        print(obey(*line.split()), flush=True)
