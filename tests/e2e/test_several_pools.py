"""The shipped envoy/pools.yaml in front of three pools, each with a real Envoy and a real router."""

import json
from functools import partial

import pytest
import yaml

from fleetsim.stack import free_port
from tests import waiting
from tests.e2e.clients import chat, send, text
from tests.stack import Stack
from tests.tools import ROOT

until = partial(waiting.eventually, seconds=60)
# The pools' ports decide the hashing. With this many conversations, a pool gets none once in 25 million runs.
MANY = 45


class Pools:
    def __init__(self, stack):
        fakes = stack.start_fakes(4, step_s=0.001, prefill_rate=1e6, num_blocks=16_384)
        self.engines = [fakes[:2], fakes[2:3], fakes[3:]]
        routers = [stack.start_router(each, wait=False) for each in self.engines]
        self.routers = [router.wait_ready() for router in routers]
        self.envoys = [stack.start_envoy(router) for router in routers]
        until(lambda: all(send(envoy, path="/v1/models").status == 200 for envoy in self.envoys))
        self.front = stack.start_envoy_with(self._config())
        # Envoy listens before the first health check of every pool has been answered.
        until(lambda: len({self.ask(chat(text(5))) for _ in range(12)}) == 3)

    def _config(self):
        document = yaml.safe_load((ROOT / "envoy/pools.yaml").read_text())
        (listener,), (cluster,) = (document["static_resources"][key] for key in ("listeners", "clusters"))
        listener["address"]["socket_address"]["port_value"] = free_port()
        entries = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"]
        for entry, envoy in zip(entries, self.envoys, strict=True):
            entry["endpoint"]["address"]["socket_address"]["port_value"] = int(envoy.address.split(":")[1])
        # A slow machine must not look like a lost pool.
        cluster["connect_timeout"] = cluster["health_checks"][0]["timeout"] = "60s"
        return document

    def of(self, answer):
        assert answer.status == 200, answer.body
        return next(n for n, own in enumerate(self.engines) if answer.endpoint in [e.address for e in own])

    def ask(self, body, **options):
        """The number of the pool that answers."""
        return self.of(send(self.front, body, **options))


@pytest.fixture(scope="module")
def pools():
    with Stack() as stack:
        yield Pools(stack)


def next_turn(body):
    more = [{"role": "assistant", "content": text(10)}, {"role": "user", "content": text(10)}]
    return body | {"messages": body["messages"] + more}


def test_conversations_with_one_system_prompt_spread_and_each_finds_its_cache(pools):
    system, used = {"role": "system", "content": text(400)}, set()
    for _ in range(MANY):
        body = chat(messages=[system, {"role": "user", "content": text(100)}])
        first = send(pools.front, body)
        second = send(pools.front, next_turn(body))
        assert pools.of(second) == pools.of(first)
        if len(pools.engines[pools.of(first)]) == 1:
            assert second.cached_tokens > first.json["usage"]["prompt_tokens"] - 32
        used.add(pools.of(first))
    assert used == {0, 1, 2}
    assert all(router.metric("prompt_tokens_total") for router in pools.routers)


def test_the_way_that_a_client_writes_the_opening_does_not_move_it(pools):
    for _ in range(12):
        said = f'{text(20)} "role": "assistant"}}] é \\'
        part = {"cache_control": {"type": "ephemeral"}, "text": said, "type": "text"}
        rewritten = next_turn({"stop": ["]"], "metadata": {"input": []}} | chat())
        rewritten["messages"][0] = {"content": [part], "role": "user"}
        responses = {"model": "tiny", "input": chat(said)["messages"], "max_output_tokens": 2}
        pool = pools.ask(chat(said))
        assert pools.ask(json.dumps(rewritten, indent=2).encode()) == pool
        assert pools.ask(responses, path="/v1/responses") == pool


def test_a_session_header_decides_alone_and_a_client_cannot_name_the_opening(pools):
    assert len({pools.ask(chat(text(5)), headers={"x-session-id": "one"}) for _ in range(12)}) == 1
    body = chat(text(5))
    assert len({pools.ask(body, headers={"x-session-id": str(n)}) for n in range(MANY)}) == 3
    assert len({pools.ask(body, headers={"x-prefixroute-opening": str(n)}) for n in range(12)}) == 1


def test_large_odd_and_streamed_requests_pass(pools):
    body = chat(text(5))
    assert pools.ask(json.dumps(body).encode() + b" " * 3_000_000) == pools.ask(body)
    assert send(pools.front, body | {"stream": True}).body.rstrip().endswith(b"data: [DONE]")
    assert send(pools.front, {"model": "tiny", "prompt": text(5)}, "/v1/completions").status == 200
    assert send(pools.front, path="/v1/models").status == 200
    for broken in (b"", b'{"messages": [{"content": "', b"]]}}", b'{"messages": [' + b"[]," * 60_000):
        assert send(pools.front, broken).status == send(pools.envoys[0], broken).status == 400
    assert "script log" not in pools.front.log()


@pytest.mark.parametrize("part", ["envoy", "engines"])
def test_a_lost_pool_fails_no_request_and_gets_its_conversations_back(pools, part):
    bodies = [chat(text(5)) for _ in range(MANY)]
    before = [pools.ask(body) for body in bodies]
    lost = pools.envoys[2] if part == "envoy" else pools.engines[2][0]
    lost.kill()
    after = [pools.ask(next_turn(body)) for body in bodies]
    assert 2 in before and 2 not in after
    # Maglev moves under 1% of the other pools' keys.
    assert sum(old not in (new, 2) for old, new in zip(before, after, strict=True)) <= 5

    lost.start().wait_ready()
    until(lambda: pools.ask(bodies[before.index(2)]) == 2)
    until(lambda: [pools.ask(body) for body in bodies] == before)
