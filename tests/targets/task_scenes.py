"""Suspended asyncio tasks of many shapes, a leak that grows, and two tasks that burn CPU.

Arguments: how many tasks wait for an event, and `uvloop` or `asyncio`.
"""

import asyncio
import contextlib
import sys
import time


async def wait_for_ack(event):
    await event.wait()  # await event


async def deliver(event):
    await wait_for_ack(event)


async def query_orders(slots):
    async with slots:  # await slots
        pass


async def nap():
    await asyncio.sleep(3600)  # await sleep


async def rows():
    await asyncio.Queue().get()  # await generator
    yield


async def stream():
    async for _ in rows():
        pass


@contextlib.asynccontextmanager
async def connection():
    await asyncio.Event().wait()  # await manager
    yield


async def transact():
    async with connection():
        pass


async def supervise(task):
    await task  # await task


async def on_python_task(future):
    await future  # await python


async def leaked(future):
    await future  # await leak


async def crunch():
    while True:
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass
        await asyncio.sleep(0.08)


async def main():
    loop, event, slots = asyncio.get_running_loop(), asyncio.Event(), asyncio.Semaphore(0)
    coroutines = [deliver(event) for _ in range(int(sys.argv[1]))] + [query_orders(slots) for _ in range(3)]
    kept = [
        asyncio.create_task(each) for each in (*coroutines, stream(), transact(), crunch(), asyncio.sleep(0))
    ]
    kept.append(asyncio.create_task(nap(), name="napper"))
    kept.append(asyncio.create_task(supervise(kept[-1])))
    kept.append(asyncio.create_task(crunch(), name="cruncher"))
    kept.append(asyncio.tasks._PyTask(on_python_task(loop.create_future())))
    await asyncio.sleep(0.01)
    print("ready", flush=True)
    start, count = time.monotonic(), 0
    while True:
        for _ in range(count, count := int(20 * (time.monotonic() - start))):
            kept.append(asyncio.create_task(leaked(loop.create_future())))
        await asyncio.sleep(0.05)


if sys.argv[2] == "uvloop":
    import uvloop

    uvloop.run(main())
else:
    asyncio.run(main())
