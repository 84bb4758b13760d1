"""Waits for what another process or socket will do. The limit is generous: no test is about speed."""

import asyncio
import time

_SECONDS = 30


def eventually(condition, seconds=_SECONDS, what="the condition"):
    until = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < until, f"waited {seconds} s in vain for {what}"
        time.sleep(0.05)
    return result


async def until(condition, seconds=_SECONDS):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)
