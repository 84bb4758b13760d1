"""A fleet with fake engines in this process, over real ZMQ and HTTP."""

from contextlib import AsyncExitStack

import aiohttp
import pytest

from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet
from extproc.fleet.eligibility import Need
from extproc.fleet.fleet import Fleet, load_models
from fleetsim.server import FakeSettings, fake_server
from scorer import cached_tokens
from tests.blocks import request_of
from tests.waiting import until


class Bench:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        self.is_deciding = lambda: False

    async def fake(self, **settings):
        return await self._stack.enter_async_context(
            fake_server(FakeSettings(**{"tokenizer": str(self._folder), **settings}))
        )

    async def start(self, *endpoints, **settings):
        listed = [each if isinstance(each, dict) else each.address for each in endpoints]
        models = [{"name": "tiny", "tokenizer": str(self._folder)}]
        config = Config.model_validate({"models": models, "endpoints": listed, **settings})
        self.fleet = Fleet(config, load_models(config), lambda: self.is_deciding())
        self._stack.push_async_callback(self.fleet.close)
        self.endpoint_set = EndpointSet(config, self.fleet.sync)
        await self.endpoint_set.refresh()
        self.fleet.listen()
        await self.fleet.warm_up()

    def candidates(self, name):
        return self.fleet.eligibility.of(Need(name)).candidates

    def endpoint(self, fake):
        return self.fleet.endpoints[fake.address]

    def cached(self, fake, tokens, rank=0, **line):
        holder = self.endpoint(fake).ranks[rank].holder
        return cached_tokens(self.fleet.router.index, request_of(tokens, **line), [holder])[holder]

    async def send(self, fake, tokens, rank=0, **body):
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            body = {"prompt": tokens, "max_tokens": 1, **body}
            headers = {"x-data-parallel-rank": str(rank)}
            await session.post(f"http://{fake.address}/v1/completions", json=body, headers=headers)

    async def warm(self, fake, tokens, rank=0):
        await until(lambda: fake.stats()["subscribed"] == fake.settings.ranks)
        await self.send(fake, tokens, rank)
        await until(lambda: self.cached(fake, tokens, rank))


@pytest.fixture
async def bench(tiny_folder):
    async with AsyncExitStack() as stack:
        yield Bench(stack, tiny_folder)
