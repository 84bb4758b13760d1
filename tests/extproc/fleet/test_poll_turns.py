"""Polls give way to requests, but only for a moment."""

import asyncio
import time

from extproc.fleet import poller
from extproc.fleet.poller import PollTurns


async def test_polls_start_one_at_a_time_once_no_request_is_being_decided(monkeypatch):
    monkeypatch.setattr(poller, "_TICK_SECONDS", 600)
    is_deciding = True
    turns = PollTurns(lambda: is_deciding)
    polls = [asyncio.create_task(turns.wait(0)) for _ in range(5)]
    assert not (await asyncio.wait(polls, timeout=0.02))[0]
    is_deciding, started = False, set()
    while len(polls) not in started:
        await asyncio.sleep(0)
        started.add(sum(each.done() for each in polls))
    assert started >= {1, 2, 3, 4, 5}


async def test_on_an_overloaded_loop_no_poll_waits_for_the_whole_line():
    turns, passes = PollTurns(lambda: True), 0
    polls = asyncio.gather(*(turns.wait(0) for _ in range(200)))
    while not polls.done():
        time.sleep(0.02)
        await asyncio.sleep(0)
        passes += 1
    assert passes < 20
