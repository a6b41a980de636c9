"""A service that does on command what triggers watch for: burn, rest, stall or deadlock."""

import asyncio
import sys
import threading
import time

burning = threading.Event()


def burn():
    while burning.is_set():
        pass


def take_both(first, second, both_have_one):
    with first:
        both_have_one.wait()
        with second:
            pass


def deadlock():
    left, right, barrier = threading.Lock(), threading.Lock(), threading.Barrier(2)
    for locks in ((left, right), (right, left)):
        threading.Thread(target=take_both, args=(*locks, barrier)).start()


def stall():
    time.sleep(2)


def obey():
    command = sys.stdin.readline().strip()
    if command == "burn":
        burning.set()
        threading.Thread(target=burn).start()
    else:
        {"rest": burning.clear, "stall": stall, "deadlock": deadlock}[command]()
    print("done", flush=True)


async def main():
    asyncio.get_running_loop().add_reader(0, obey)
    print("ready", flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
