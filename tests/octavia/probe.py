"""Asks an address for a page fifty times a second, each time on a new connection.

It says when the first answer has come. Once its input has ended, it waits for one more and prints the longest gap.
"""

import asyncio
import contextlib
import itertools
import sys
import time

answered: list[float] = []


async def ask() -> None:
    with contextlib.suppress(OSError, TimeoutError):
        # Shorter than the wait for a second SYN, so that an answer says something about its own moment.
        async with asyncio.timeout(0.9):
            reader, writer = await asyncio.open_connection(sys.argv[1], 80)
            with contextlib.closing(writer):
                writer.write(b"GET / HTTP/1.0\r\n\r\n")
                if (await reader.read()).endswith(b"8001"):
                    answered.append(time.monotonic())
                    if len(answered) == 1:
                        print("answered", flush=True)


async def main() -> None:
    async def ended_at() -> float:
        await asyncio.to_thread(sys.stdin.read)
        return time.monotonic()

    async with asyncio.TaskGroup() as tasks:
        end = tasks.create_task(ended_at())
        while not (end.done() and answered and answered[-1] > end.result()):
            tasks.create_task(ask())
            await asyncio.sleep(0.02)
    print(max((later - earlier for earlier, later in itertools.pairwise(answered)), default=0))


asyncio.run(main())
