"""Prints what a program can see of its surroundings, forks in several ways, and exits with status 7."""

import json
import os
import signal
import subprocess
import sys
import threading
import warnings


def status(field):
    with open("/proc/self/status") as file:
        return next(line.split()[1] for line in file if line.startswith(field + ":"))


def threads_before_exec():
    os.write(1, status("Threads").encode())


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(20):
        if not os.fork():
            os._exit(0)
        os.wait()

# A thread that had not blocked this signal would get it, and the process would die.
blocked = status("SigBlk")
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)
signal.sigwait([signal.SIGUSR1])

seen = {
    "warnings": [str(each.message) for each in caught],
    "threads before exec": subprocess.check_output(["true"], preexec_fn=threads_before_exec).decode(),
    # Signals 32 and 33 are the C library's own, which it sets up when any thread starts.
    "signals": [blocked, *(int(status(kind), 16) & ~(3 << 31) for kind in ("SigIgn", "SigCgt"))],
    "threads": [thread.name for thread in threading.enumerate()],
    "path": sys.path,
    "sitecustomize": getattr(sys.modules.get("sitecustomize"), "__file__", None),
    "next descriptor": os.open(os.devnull, os.O_RDONLY),
    "tools": [sys.monitoring.get_tool(number) for number in range(6)] if hasattr(sys, "monitoring") else [],
    "kernel threads": int(status("Threads")),
}
print(json.dumps(seen))
sys.exit(7)
