"""Threads that block in many kinds of stack. Prints what `traceback` says of each, as JSON."""

import asyncio
import contextlib
import json
import os
import select
import sys
import threading
import time
import traceback

never = threading.Lock()
never.acquire()
reader, writer = os.pipe()
arrived = []


def block(wait=never.acquire, *arguments):
    # One line, so that the thread is on it from before it has told anyone until the end.
    return arrived.append(threading.current_thread()), wait(*arguments)


class Shop:
    def __init__(self, *, eager=False):
        if eager:
            block()

    @property
    def stock(self):
        return block(
            time.sleep,
            10**6,
        )

    def __getitem__(self, key):
        return sorted([2, 1], key=lambda item: self.stock)

    def prices(self):
        def größe_価格():
            yield from (self[n] for n in range(2))

        return sum(größe_価格())


class Finalized:
    def __del__(self):
        block(os.read, reader, 1)


def finalize():
    def leave():
        doomed = Finalized()  # noqa: F841

    leave()


@contextlib.contextmanager
def guard():
    yield
    block(select.select, [reader], [], [])


def guarded():
    with guard():
        pass


def failing():
    try:
        raise KeyError
    except KeyError:
        for _ in enumerate(Shop()[0] for _ in range(2)):
            pass


async def rows():
    await asyncio.sleep(0)
    yield block()


async def handler():
    async for _ in rows():
        pass


def deep(depth):
    return deep(depth - 1) if depth else block()


def deep_through_generators(depth):
    yield list(deep_through_generators(depth - 1)) if depth else block()


def main():
    sys.setrecursionlimit(10**5)
    threading.stack_size(64 << 20)
    source = compile("\n\ndef odd(block):\n    block()", "caf\udce9 \N{SNOWMAN}.py", "exec")
    scope = {}
    exec(source, scope)
    cases = {
        "methods": Shop().prices,
        "init": lambda: [Shop(eager=n == 99) for n in range(100)],
        "finalizer": finalize,
        "context manager": guarded,
        "except": failing,
        "coroutines": lambda: asyncio.run(handler()),
        "chunks": lambda: deep(450),
        "generators": lambda: list(deep_through_generators(40)),
        "naïve 名前": lambda: scope["odd"](block),
        "too deep": lambda: deep(20_000),
    }
    for name, case in cases.items():
        threading.Thread(target=case, name=name, daemon=True).start()
    while len(arrived) < len(cases):
        time.sleep(0.01)
    truth = {}
    for thread in arrived:
        frames = traceback.walk_stack(sys._current_frames()[thread.ident])
        stack = [
            (getattr(f.f_code, "co_qualname", f.f_code.co_name), f.f_code.co_filename, n) for f, n in frames
        ]
        truth[thread.name] = {"tid": thread.native_id, "stack": stack[::-1]}
    print(json.dumps(truth), flush=True)
    sys.stdin.read()


main()
