"""Waits for what another process or socket will do. The limit is generous: no test is about speed."""

import asyncio
import time

_SECONDS = 30


def eventually(condition, seconds=_SECONDS):
    until = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < until, "the condition never came true"
        time.sleep(0.05)
    return result


async def until(condition):
    async with asyncio.timeout(_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)
