"""The features whose other tests raise `deadline_seconds` through `tests.stack`, each on the default.

A busy machine may rightly make one request miss the deadline. So each case tries new prompts until one works.
"""

import sys
from contextlib import ExitStack

import pytest

from fleetsim.stack import Process, Stack, free_port
from tests.e2e.clients import begin, chat, predicted, send, text
from tests.e2e.split_pools import ENGINE, long_chat, start_pool
from tests.waiting import eventually


@pytest.fixture
def stack():
    with Stack() as stack:
        yield stack


def with_image():
    image = {"type": "image_url", "image_url": {"url": f"https://pictures.invalid/{hash(text())}.png"}}
    return chat([image, {"type": "text", "text": text()}])


@pytest.mark.parametrize(
    ("engine", "settings", "new_body", "reason"),
    [
        pytest.param({}, {"audit_share": 1}, chat, "scored", id="audits"),
        pytest.param({"kind": "sglang", "health_s": 0}, {}, chat, "scored", id="SGLang"),
        pytest.param({}, {}, with_image, "scored", id="images"),
        pytest.param({"events": False}, {"expect_events": False}, chat, "scored", id="estimates"),
        pytest.param({}, {"models": [{"name": "tiny", "tokenize": "engine"}]}, chat, "scored", id="engine"),
        pytest.param({}, {"models": [{"name": "tiny", "tokenize": "none"}]}, chat, "no_tokenizer", id="none"),
    ],
)
def test_chats_return_to_their_engines(stack, engine, settings, new_body, reason):
    fakes = stack.start_fakes(2, **engine)
    envoy = stack.start_envoy(stack.start_router(fakes, response_headers=True, **settings))

    def all_return():
        bodies = [new_body() for _ in range(12)]
        homes = [send(envoy, body).endpoint for body in bodies]
        for body in bodies:
            body["messages"] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go."}]
        answers = [send(envoy, body) for body in reversed(bodies)]
        went = [(each.endpoint, each.headers["x-prefixroute-reason"]) for each in reversed(answers)]
        return len(set(homes)) == 2 and went == [(home, reason) for home in homes]

    # By chance, all twelve would return once in 4,096 tries.
    assert any(all_return() for _ in range(5))


def test_shadow_mode_scores_requests(stack):
    (fake,) = stack.start_fakes(1)
    router = stack.start_router([fake], shadow=True)
    envoy, body = stack.start_envoy(router), chat()
    eventually(lambda: fake.stats()["subscribed"])
    send(fake, body)
    eventually(lambda: predicted(router, fake, body))
    eventually(lambda: send(envoy, body).status == 200 and router.metric("best_expected_tokens_total"))


@pytest.mark.parametrize("disaggregation", ["direct", "sidecar"])
def test_a_prefill_may_take_longer_than_envoy_waits_for_a_pick(stack, disaggregation):
    (decoder,) = stack.start_fakes(1, connector="nixl", **ENGINE)
    (prefiller,) = stack.start_fakes(1, connector="nixl", **ENGINE | {"prefill_rate": 1500})
    address = decoder.address
    if disaggregation == "sidecar":
        port = free_port()
        argv = [sys.executable, "-m", "fleetsim.server.transfer.sidecar", "--port", port, "--engine", address]
        address = f"127.0.0.1:{port}"
        stack.spawn(Process, "sidecar", [*argv, "--no-tls"], address).wait_ready()
    pool = start_pool(stack, decoder, [prefiller], address, disaggregation=disaggregation)

    def is_split():
        before = decoder.stats()["pulled_tokens"]
        assert send(pool.envoys["buffered"], long_chat()).status == 200
        return decoder.stats()["pulled_tokens"] - before > 1900

    with ExitStack() as connections:

        def is_busy():
            """Adds one long answer. A burst of them could put the router behind."""
            body = chat("go", max_tokens=20_000, stream=True)
            connections.enter_context(begin(pool.envoys["buffered"], body).getresponse())
            return pool.router.explain(long_chat())["split"]["prefiller"]

        eventually(lambda: is_busy() and is_split())
