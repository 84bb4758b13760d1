"""A pool of three fake vLLM servers behind real Envoy, as a client sees it.

With E2E_ENVOY_URL and E2E_ADMIN_URL set, it tests that pool, which may have other traffic. Compose runs it
so, from an image that holds this file, pytest and openai and nothing else. Otherwise it starts its own.
"""

import json
import os
import random
import string
import time
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import openai
import pytest

# The client warns so at each call of /v1/completions, which vLLM still serves.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

MODEL = "tiny"
ENDPOINTS = 3
BLOCK = 16
PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}


@dataclass
class Answer:
    headers: dict
    text: str
    prompt_tokens: int
    cached_tokens: int


class Pool:
    def __init__(self, envoy_url, admin_url):
        self.envoy_url, self._admin_url = envoy_url, admin_url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._http = openai.DefaultHttpxClient(trust_env=False)
        eventually(self._is_ready, "the pool to be up, with Envoy using the router")
        self.addresses = [row["address"] for row in self._admin("/status")["endpoints"]]

    def close(self):
        self._http.close()

    def client(self, address=None):
        """For Envoy, or straight to the endpoint named."""
        url = f"http://{address}" if address else self.envoy_url
        return openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=30, http_client=self._http
        )

    def ask(self, api, body, stream=False, address=None, **options):
        client = self.client(address)
        resource = client.chat.completions if api == "chat" else client.completions
        if stream:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        response = resource.with_raw_response.create(**body, max_tokens=4, **options)
        parts = list(response.parse()) if stream else [response.parse()]
        choices = [choice for part in parts for choice in part.choices]
        if api == "chat":
            text = "".join((each.delta if stream else each.message).content or "" for each in choices)
        else:
            text = "".join(each.text for each in choices)
        usage = parts[-1].usage
        cached = usage.prompt_tokens_details.cached_tokens
        return Answer(dict(response.headers), text, usage.prompt_tokens, cached)

    def explain(self, api, body):
        answer = self._admin(f"/explain{PATHS[api]}", body)
        return answer | {"cached": {row["address"]: row["cached_tokens"] for row in answer["endpoints"]}}

    def warm(self, address, api, body):
        """Past Envoy, so that only the server's KV events can tell the router."""
        self.wait_for_events(address, api, body, self.ask(api, body, address=address))

    def wait_for_events(self, address, api, body, answer):
        whole = (answer.prompt_tokens - 1) // BLOCK * BLOCK
        eventually(lambda: self.explain(api, body)["cached"][address] == whole, f"events from {address}")

    def _admin(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with self._opener.open(self._admin_url + path, data, timeout=30) as response:
            return json.load(response)

    def _is_ready(self):
        with suppress(OSError, openai.APIError):
            rows = self._admin("/status")["endpoints"]
            is_up = [row["health"] == "up" and row["events_connected"] for row in rows] == [True] * ENDPOINTS
            return is_up and "x-prefixroute-endpoint" in self.client().models.with_raw_response.list().headers
        return False


def eventually(holds, what):
    until = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < until, f"waited a minute for {what}"
        time.sleep(0.02)


def new_text(words):
    """Not seeded: a pool that outlives the test run must not have seen it."""
    return " ".join("".join(random.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def request(api, prefix, question):
    if api == "completions":
        return {"model": MODEL, "prompt": f"{prefix}\n{question}"}
    messages = [{"role": "system", "content": prefix}, {"role": "user", "content": question}]
    return {"model": MODEL, "messages": messages}


def assert_routed(answer, address, cached_tokens):
    assert answer.headers["x-prefixroute-reason"] == "scored"
    assert answer.headers["x-prefixroute-endpoint"] == address
    assert int(answer.headers["x-prefixroute-cached-tokens"]) == cached_tokens
    # The server's own word. Only the one that holds the prefix can report this many.
    assert answer.cached_tokens == cached_tokens > 1000


@pytest.fixture(scope="module")
def pool():
    with ExitStack() as cleanup:
        if "E2E_ENVOY_URL" in os.environ:
            urls = os.environ["E2E_ENVOY_URL"], os.environ["E2E_ADMIN_URL"]
        else:
            from fleetsim.stack import Stack

            stack = cleanup.enter_context(Stack())
            fakes = stack.start_fakes(ENDPOINTS, block_size=BLOCK)
            router = stack.start_router(fakes, response_headers=True, deadline_seconds=10)
            urls = stack.start_envoy(router).url, f"http://{router.settings['admin']}"
        pool = Pool(*urls)
        cleanup.callback(pool.close)
        yield pool


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", PATHS)
def test_a_request_follows_its_prefix_to_each_endpoint(pool, api, stream):
    for address in pool.addresses:
        prefix = new_text(300)
        pool.warm(address, api, request(api, prefix, new_text(20)))
        body = request(api, prefix, new_text(20))
        explained = pool.explain(api, body)

        answer = pool.ask(api, body, stream)

        assert_routed(answer, address, explained["cached"][address])
        assert explained["picked"] == address
        assert explained["prompt_tokens"] == answer.prompt_tokens > answer.cached_tokens
        assert [each for each, tokens in explained["cached"].items() if tokens] == [address]
        assert answer.text


@pytest.mark.parametrize("api", PATHS)
def test_the_longest_match_wins_and_every_prediction_holds(pool, api):
    parts = [new_text(300) for _ in pool.addresses]
    for count, address in enumerate(pool.addresses, 1):
        pool.warm(address, api, request(api, " ".join(parts[:count]), "first"))
    body = request(api, " ".join(parts), new_text(20))
    predicted = pool.explain(api, body)["cached"]
    *others, longest = pool.addresses

    assert_routed(pool.ask(api, body), longest, predicted[longest])
    for address in others:
        assert 0 < pool.ask(api, body, address=address).cached_tokens == predicted[address]


def test_a_chat_stays_on_the_endpoint_of_its_first_turn(pool):
    body = request("chat", new_text(300), new_text(20))
    answer = pool.ask("chat", body, stream=True)
    address = answer.headers["x-prefixroute-endpoint"]
    assert answer.cached_tokens == 0
    for _ in range(3):
        pool.wait_for_events(address, "chat", body, answer)
        body["messages"] += [
            {"role": "assistant", "content": answer.text},
            {"role": "user", "content": new_text(20)},
        ]
        before = answer.cached_tokens

        answer = pool.ask("chat", body, stream=True)

        assert answer.headers["x-prefixroute-endpoint"] == address
        assert answer.cached_tokens > before


def test_a_client_cannot_choose_the_endpoint(pool):
    holder, other, _ = pool.addresses
    body = request("chat", new_text(300), "again")
    pool.warm(holder, "chat", body)

    answer = pool.ask("chat", body, extra_headers={"x-gateway-destination-endpoint": other})

    assert_routed(answer, holder, (answer.prompt_tokens - 1) // BLOCK * BLOCK)


def test_what_cannot_be_scored_gets_the_engines_own_answer(pool):
    assert [model.id for model in pool.client().models.list()] == [MODEL]
    with pytest.raises(openai.NotFoundError) as refusal:
        pool.ask("chat", request("chat", "hello", "world") | {"model": "another"})
    headers = refusal.value.response.headers
    assert headers["x-prefixroute-reason"] == "unknown_model"
    assert "x-fake-endpoint" in headers
