import asyncio

import pytest

from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet


async def test_a_name_that_resolves_takes_the_address_of_one_that_no_longer_does(monkeypatch):
    ips, published = {"one.test": "127.0.0.1", "two.test": "127.0.0.2"}, []

    async def look_up(name, *_, **__):
        if name not in ips:
            raise OSError("no answer")
        return [(0, 0, 0, "", (ips[name], 0))]

    async def targets():
        await endpoints.refresh()
        return {spec.address: spec.target for spec in published[-1]}

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    config = Config.model_validate({"models": "tiny", "endpoints": ["one.test:80", "two.test:80"]})
    endpoints = EndpointSet(config, published.append)
    await targets()
    del ips["one.test"]
    assert await targets() == {"one.test:80": "127.0.0.1:80", "two.test:80": "127.0.0.2:80"}
    ips["two.test"] = "127.0.0.1"
    assert await targets() == {"one.test:80": None, "two.test:80": "127.0.0.1:80"}
    ips.clear()
    assert await targets() == {"one.test:80": None, "two.test:80": "127.0.0.1:80"}


@pytest.mark.parametrize("key", ["dns", "prefill_dns"])
async def test_the_addresses_of_a_service_with_no_pod_stay_but_are_stale(monkeypatch, key):
    answers, published = [[(0, 0, 0, "", ("127.0.0.1", 0))]], []

    async def look_up(*_, **__):
        if not answers:
            raise OSError("no such name")
        return answers.pop()

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    discovery = {"dns": ["127.0.0.1:81"], key: ["pool.test:80"]}
    config = Config.model_validate({"models": "tiny", "discovery": discovery, "disaggregation": "direct"})
    endpoints = EndpointSet(config, published.extend)
    for _ in range(2):
        await endpoints.refresh()
    assert [(each.target, each.is_stale) for each in published if each.target.endswith(":80")] == [
        ("127.0.0.1:80", each) for each in (False, True)
    ]
