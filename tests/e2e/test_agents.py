"""A CPU tier, and a pool that scales from zero, through real Envoy."""

import json

import pytest
import yaml

from tests.e2e.clients import begin, chat, predicted, send, text
from tests.stack import Stack
from tests.waiting import eventually


@pytest.fixture
def stack():
    with Stack() as stack:
        yield stack


def test_a_prompt_that_only_the_cpu_tier_has_goes_back_to_its_engine(stack):
    fakes = stack.start_fakes(2, num_blocks=128, host_tokens=50_000, prefill_rate=10_000)
    router = stack.start_router(fakes)
    envoy = stack.start_envoy(router)
    eventually(lambda: all(fake.stats()["subscribed"] for fake in fakes))
    body = chat(text(300))
    first = send(envoy, body)
    (home,) = (fake for fake in fakes if fake.address == first.endpoint)
    hit = (first.json["usage"]["prompt_tokens"] - 1) // 16 * 16
    for _ in range(3 * 128 * 16 // hit):
        send(home, last := chat(text(300)))
    eventually(lambda: predicted(router, home, last) > 16)
    eventually(lambda: not router.status()[home.address]["open_requests"])
    assert predicted(router, home, body) == hit

    again = send(envoy, body)
    assert (again.endpoint, again.cached_tokens) == (home.address, hit)
    assert home.stats()["loaded_tokens"] >= hit - 16


def test_an_empty_pool_holds_a_request_until_its_first_engine_has_started(stack):
    (fake,) = stack.start_fakes(1)
    fake.kill()
    router = stack.start_router([])
    envoy = stack.start_envoy(router)

    def is_held(count):
        return router.metric("queue_requests") == count

    eventually(lambda: b"no_endpoint" in send(envoy, path="/v1/models").body)
    held = [begin(envoy, chat())]
    eventually(lambda: is_held(1))
    router.config_path.write_text(yaml.safe_dump(router.settings | {"endpoints": [fake.address]}))
    eventually(lambda: router.status().get(fake.address, {}).get("health") == "down")
    held.append(begin(envoy, chat()))
    eventually(lambda: is_held(2))

    fake.start()
    for connection in held:
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 2
        connection.close()
    assert is_held(0) and router.metric("queue_exits_total", reason="room") >= 2
