import asyncio
import contextlib
import random

import aiohttp
import pytest

from fleetsim.server import FakeSettings, FakeVllm
from fleetsim.tiny_model import words
from tests import waiting

BODY = {"prompt": words(random.Random(1), 200), "max_tokens": 4}
OFFER = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


@pytest.fixture
async def pair():
    async with contextlib.AsyncExitStack() as stack:

        async def pair(**settings):
            return [
                await stack.enter_async_context(FakeVllm(FakeSettings(role=role, events=False, **settings)))
                for role in ("prefill", "decode")
            ]

        yield pair


async def post(fake, **fields):
    async with aiohttp.request("POST", f"http://{fake.address}/v1/completions", json=BODY | fields) as answer:
        return answer.status, await answer.json()


async def test_a_nixl_decoder_pulls_the_prompt_and_reports_the_prefillers_hit(pair):
    prefiller, decoder = await pair(connector="nixl")
    _, alone = await post(prefiller)
    _, offer = await post(prefiller, **OFFER)
    assert prefiller.stats()["open_transfers"] == 1

    _, answer = await post(decoder, kv_transfer_params=offer["kv_transfer_params"])
    tokens = answer["usage"]["prompt_tokens"]
    assert answer["choices"] == alone["choices"]
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == (tokens - 1) // 16 * 16
    assert (decoder.stats()["pulled_tokens"], decoder.stats()["computed_tokens"]) == (tokens, 1)
    assert prefiller.stats()["open_transfers"] == 0


async def test_a_pull_fails_for_another_prompt_and_after_the_lease(pair):
    prefiller, decoder = await pair(connector="nixl")
    _, offer = await post(prefiller, **OFFER)
    status, answer = await post(decoder, prompt="other", kv_transfer_params=offer["kv_transfer_params"])
    assert status == 500 and "another prompt" in answer["error"]["message"]

    prefiller, _ = await pair(connector="nixl", transfer_wait_s=0.01)
    _, offer = await post(prefiller, **OFFER)
    await waiting.until(lambda: prefiller.stats()["open_transfers"] == 0)
    assert (await post(decoder, kv_transfer_params=offer["kv_transfer_params"]))[0] == 500


async def test_the_engines_of_a_bootstrap_room_wait_for_each_other(pair):
    prefiller, decoder = await pair(connector="bootstrap")
    assert (await post(decoder))[0] == 400
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefiller.connector.port, "bootstrap_room": 7}
    first = asyncio.create_task(post(prefiller, **room))
    await waiting.until(lambda: prefiller.stats()["open_transfers"] == 1)
    assert prefiller.stats()["computed_tokens"] == 0

    _, answer = await post(decoder, **room)
    assert answer["usage"]["completion_tokens"] == 4
    assert (await first)[1]["usage"]["completion_tokens"] == 1
    assert prefiller.stats()["computed_tokens"] == answer["usage"]["prompt_tokens"]
    assert decoder.stats()["computed_tokens"] == 1
    assert prefiller.stats()["open_transfers"] == decoder.stats()["open_transfers"] == 0
