"""Several routers behind one Envoy. bench/replicas.py has the timed comparison."""

import asyncio
import random
from functools import partial

import aiohttp
import pytest

from bench.replicas import LiveOutcome, ScriptedChat, ScriptedTurn, restart_in_turn, send_chats
from fleetsim.stack import MODEL, fetch
from fleetsim.stack.chat_client import ask
from fleetsim.tiny_model import words
from tests import waiting
from tests.stack import Stack

rng = random.Random(0)


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="module")
def fakes(stack):
    return stack.start_fakes(3, step_s=0.01, num_blocks=16_384)


@pytest.fixture(scope="module")
def routers(stack, fakes):
    return [router.wait_ready() for router in [stack.start_router(fakes, wait=False) for _ in range(3)]]


@pytest.fixture(scope="module")
def envoy(stack, routers):
    return stack.start_envoy(*routers)


until = partial(waiting.until, seconds=60)


def chats(count, turns, output_tokens):
    return [
        ScriptedChat(
            0, words(rng, 300), [ScriptedTurn(0.1, words(rng, 40), output_tokens) for _ in range(turns)]
        )
        for _ in range(count)
    ]


def new_body():
    return {"model": MODEL, "messages": [{"role": "user", "content": words(rng, 300)}], "max_tokens": 1}


def cached(router, body):
    return {each["address"]: each["cached_tokens"] for each in router.explain(body)["endpoints"]}


def have_caught_up(routers, fakes):
    """Whether every router knows all the blocks of every engine, and that the engines are idle."""
    held = {fake.address: (fake.stats()["blocks"], 0) for fake in fakes}
    return all(
        {address: (row["blocks"], row["open_requests"]) for address, row in router.status().items()} == held
        for router in routers
    )


async def test_replicas_agree_on_scores_and_share_the_load(fakes, routers, envoy):
    outcome = LiveOutcome()
    talks = [[{"role": "system", "content": words(rng, 300)}] for _ in range(36)]
    async with aiohttp.ClientSession(envoy.url, raise_for_status=True) as session:
        for _ in range(3):
            for messages in talks:
                messages.append({"role": "user", "content": words(rng, 40)})
            replies = await asyncio.gather(*(ask(session, messages, 10) for messages in talks))
            for messages, reply in zip(talks, replies, strict=True):
                outcome.add(reply)
                messages.append({"role": "assistant", "content": reply.text})
            # A turn that meets a backlog of first turns may rightly leave its prefix.
            await until(lambda: have_caught_up(routers, fakes))
    assert all(router.metric("requests_total", outcome="scored") >= 18 for router in routers)
    # Later turns can hit 0.61 of all tokens. By chance, or by a replica's own picks, they would hit 0.3.
    assert outcome.hit_rate > 0.5
    assert max(outcome.by_engine.values()) <= 1.5 * 36

    for _ in range(3):
        body = new_body()
        fetch(f"{envoy.url}/v1/chat/completions", body)
        await until(lambda body=body: all(any(cached(router, body).values()) for router in routers))
        assert cached(routers[0], body) == cached(routers[1], body) == cached(routers[2], body)


async def test_load_that_a_replica_did_not_place_counts(fakes, routers):
    """With two engines busy, only the third is right. No fixed choice passes for two different thirds."""
    long = {"max_tokens": 10_000, "stream": True}
    for idle in fakes[:2]:
        async with aiohttp.ClientSession() as session:
            urls = [f"http://{fake.address}/v1/chat/completions" for fake in fakes if fake is not idle]
            responses = await asyncio.gather(
                *(session.post(url, json=new_body() | long) for url in urls * 12)
            )
            await until(
                lambda idle=idle: all(r.explain(new_body())["picked"] == idle.address for r in routers)
            )
            for response in responses:
                response.close()
        await until(lambda: not any(fake.stats()["running"] for fake in fakes))


async def test_a_new_replica_is_warm_when_it_turns_ready(stack, fakes):
    bodies = [new_body() for _ in range(30)]
    holders = [fakes[number % 3].address for number in range(30)]
    for body, holder in zip(bodies, holders, strict=True):
        fetch(f"http://{holder}/v1/chat/completions", body)
    late = stack.start_router(fakes)
    blocks = {address: row["blocks"] for address, row in late.status().items()}
    assert blocks == {fake.address: fake.stats()["blocks"] for fake in fakes}
    assert [late.explain(body)["picked"] for body in bodies] == holders
    ready_line = next(line for line in late.log().splitlines() if " ready " in line)
    assert f"blocks={sum(blocks.values())}" in ready_line
    late.kill()


@pytest.mark.both_transports
async def test_restarting_each_under_load_fails_no_request(routers, envoy):
    restarts = asyncio.create_task(restart_in_turn(routers))
    outcomes = []

    async def client():
        while not restarts.done():
            outcomes.append(await send_chats(envoy.url, chats(1, 2, rng.randint(1, 100))))

    await asyncio.gather(restarts, *(client() for _ in range(8)))
    assert [failure for outcome in outcomes for failure in outcome.failures] == []
    assert len(outcomes) >= 8
    assert all(router.log().count(" draining ") == 1 for router in routers)
