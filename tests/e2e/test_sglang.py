"""The fake SGLang behind real Envoy: alone, as an old release, with ranks, and in one pool with vLLM."""

import asyncio
import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from fleetsim.server import FakeSettings, fake_server
from fleetsim.stack import fetch, free_port
from tests.e2e.clients import CHAT, begin, chat, predicted, send, text
from tests.e2e.modes import MODES, start_envoys
from tests.stack import Stack
from tests.waiting import eventually

# Nothing here differs between the transports, and the other end-to-end tests cover both.
PAGE_1 = {"kind": "sglang", "block_size": 1, "num_blocks": 65_536}
PAGE_16 = {"kind": "sglang", "block_size": 16}


class Engines:
    """Fake engines and relays on a thread of this process, which start much faster than processes."""

    def __init__(self, stack):
        self._tokenizer = str(stack.tokenizer)
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self._started = []

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def start(self, server):
        self.run(server.start())
        self._started.append(server)
        return server

    def fake(self, **settings):
        ports = {key: free_port(settings.get("ranks", 1)) for key in ("events_port", "replay_port")}
        return self.start(fake_server(FakeSettings(tokenizer=self._tokenizer, **ports, **settings)))

    def close(self):
        for server in self._started:
            self.run(server.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._runner.close()


class CuttableLink:
    """Forwards TCP to a port, until it is stopped."""

    def __init__(self, far_port):
        self.port, self._far_port, self._writers = free_port(), far_port, []

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port)

    async def stop(self):
        self._server.close()
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._far_port)
        self._writers += [writer, far_writer]
        copies = self._copy(reader, far_writer), self._copy(far_reader, writer)
        await asyncio.gather(*copies, return_exceptions=True)

    async def _copy(self, reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


@contextmanager
def pool_of(start_fakes, **settings):
    """`start_fakes` returns the fakes, and for some of them more keys of their entry in `endpoints`."""
    with Stack() as stack:
        engines = Engines(stack)
        try:
            fakes, keys = start_fakes(engines)
            endpoints = [{"address": fake.address, **keys.get(fake, {})} for fake in fakes]
            router = stack.start_router(endpoints, response_headers=True, audit_share=1, **settings)
            envoys = start_envoys(stack, router)
            for envoy in envoys.values():
                eventually(lambda at=envoy: "x-prefixroute-reason" in send(at, chat("hi")).headers)
            eventually(lambda: all(fake.stats()["subscribed"] == fake.settings.ranks for fake in fakes))
            yield SimpleNamespace(
                fakes=fakes, router=router, envoys=envoys, envoy=envoys["buffered"], engines=engines
            )
        finally:
            engines.close()


@pytest.fixture(scope="module")
def mixed():
    links = []

    def start(engines):
        fakes = [engines.fake(**PAGE_1), engines.fake(**PAGE_16), engines.fake()]
        links.append(engines.start(CuttableLink(fakes[1].events_port)))
        return fakes, {fakes[1]: {"events": f"tcp://127.0.0.1:{links[0].port}"}}

    with pool_of(start) as pool:
        pool.link = links[0]
        yield pool


def warm(pool, fake, body, path=CHAT):
    """Sends the body past the router, and waits until the router has heard of all its prompt."""
    answer = send(fake, body, path)
    size, tokens = fake.settings.block_size, answer.json.get("usage", answer.json.get("meta_info"))
    hit = (tokens["prompt_tokens"] - 1) // size * size
    eventually(lambda: predicted(pool.router, fake, body, path) == hit)
    return hit


def claimed(answer):
    return int(answer.headers["x-prefixroute-cached-tokens"])


def row(pool, fake):
    return pool.router.status()[fake.address]


def test_each_engine_is_told_by_its_model_list(mixed):
    eventually(lambda: all(row(mixed, fake)["kv_tokens"] for fake in mixed.fakes))
    rows = [row(mixed, fake) for fake in mixed.fakes]
    assert [each["engine"] for each in rows] == ["sglang", "sglang", "vllm"]
    assert [each["kv_tokens"] for each in rows[:2]] == [65_536, 65_536]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("number", [0, 1], ids=["page 1", "page 16"])
def test_cached_tokens_are_exact(mixed, mode, number):
    fake, start = mixed.fakes[number], text(301)
    hit = warm(mixed, fake, chat(start))
    bodies = [chat(start), chat(start, n=2), chat(f"{start} {text(9)}"), chat(start[:-200] + text(30))]
    answers = [send(mixed.envoys[mode], body) for body in bodies]
    assert {each.endpoint for each in answers} == {fake.address}
    assert [claimed(each) for each in answers] == [each.cached_tokens for each in answers]
    assert answers[0].cached_tokens == hit > answers[-1].cached_tokens > 200
    salted = chat(start, cache_salt=mode)
    assert predicted(mixed.router, fake, salted) == send(fake, salted).cached_tokens == 0


def test_each_endpoint_is_matched_on_its_own_engines_tokens(mixed):
    def parted():
        """SGLang joins text parts with a space, and vLLM with a newline."""
        return chat([{"type": "text", "text": text(20)}, {"type": "text", "text": text(300)}])

    for fake in mixed.fakes:
        body = parted()
        hit = warm(mixed, fake, body)
        answer = send(mixed.envoy, body)
        assert (answer.endpoint, claimed(answer), answer.cached_tokens) == (fake.address, hit, hit)
    sglang_ids, vllm_ids = (send(fake, body, "/tokenize").json["tokens"] for fake in mixed.fakes[1:])
    assert sglang_ids[:40] != vllm_ids[:40]


def test_what_one_kind_would_refuse_goes_to_the_other(mixed):
    sglangs = {fake.address for fake in mixed.fakes[:2]}
    for _ in range(6):
        assert send(mixed.envoy, {"text": text()}, "/generate").endpoint in sglangs
        odd_role = send(mixed.envoy, chat() | {"messages": [{"role": "narrator", "content": text()}]})
        assert (odd_role.status, odd_role.endpoint) == (200, mixed.fakes[2].address)


def test_generate_is_scored_and_audited(mixed):
    fake, body = mixed.fakes[0], {"text": text(300), "sampling_params": {"max_new_tokens": 2}}
    hit = warm(mixed, fake, body, "/generate")
    eventually(lambda: not mixed.router.metric("in_flight_requests"))
    before = mixed.router.metric("audits_total", endpoint=fake.address, result="audited")
    answer = send(mixed.envoy, body, "/generate")
    assert answer.endpoint == fake.address
    assert claimed(answer) == answer.json["meta_info"]["cached_tokens"] == hit
    eventually(lambda: mixed.router.metric("audits_total", endpoint=fake.address, result="audited") > before)
    assert [each["problems"] for each in mixed.router.status().values()] == [[]] * 3


def test_a_lost_socket_turns_into_estimates_and_back(mixed):
    fake, body = mixed.fakes[1], {"text": text(300)}
    mixed.engines.run(mixed.link.stop())
    try:
        eventually(lambda: row(mixed, fake)["estimated"])

        def lands_there():
            body["text"] = text(300)
            return send(mixed.envoy, body, "/generate").endpoint == fake.address

        eventually(lands_there)
        body["text"] += " and more"
        explained = mixed.router.explain(body, "/generate")
        (its_row,) = (each for each in explained["endpoints"] if each["address"] == fake.address)
        assert its_row["cached_tokens"] == 0 and its_row["estimated_tokens"] >= 256
        answer = send(mixed.envoy, body, "/generate")
        assert (answer.endpoint, claimed(answer)) == (fake.address, 0)
        assert answer.json["meta_info"]["cached_tokens"] >= 256
        eventually(lambda: mixed.router.metric("endpoint_blind", endpoint=fake.address))
    finally:
        mixed.engines.run(mixed.link.start())
    # The replay brings what was missed.
    eventually(lambda: predicted(mixed.router, fake, body, "/generate") >= 288)
    eventually(lambda: not row(mixed, fake)["estimated"] and not row(mixed, fake)["problems"])


@pytest.mark.parametrize(("mode", "number", "status"), [("buffered", 0, 500), ("duplex", 1, 503)])
def test_a_sick_engine_is_ejected_and_returns(mixed, mode, number, status):
    sick, envoy, body = mixed.fakes[number], mixed.envoys[mode], chat(text(400))
    warm(mixed, sick, body)
    send(sick, {}, f"/fake/fault?kind=status&status={status}")
    try:
        eventually(lambda: send(envoy, body) and row(mixed, sick)["ejected"] == "errors")
        assert send(envoy, chat()).endpoint != sick.address
    finally:
        send(sick, {}, "/fake/fault?kind=none")
    eventually(lambda: not row(mixed, sick)["ejected"], 90)


def health_calls(fake):
    lines = fetch(f"http://{fake.address}/metrics").decode().splitlines()
    by_route = {route: f'endpoint="{route}"' for route in ("/health", "/ready")}
    return {
        route: sum(float(line.split()[-1]) for line in lines if label in line)
        for route, label in by_route.items()
    }


@pytest.fixture(scope="module")
def ranked():
    def start(engines):
        return [engines.fake(**PAGE_16, ranks=3)], {}

    with pool_of(start, engine="sglang", tenants=["bot"]) as pool:
        yield pool


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("path", [CHAT, "/generate"])
def test_a_request_reaches_the_rank_that_has_its_prefix(ranked, mode, path):
    (fake,) = ranked.fakes
    bodies = [chat(text(100)) if path == CHAT else {"text": text(100)} for _ in range(3)]
    for rank, body in enumerate(bodies):
        send(fake, body | {"routed_dp_rank": rank}, path)
        eventually(lambda each=body: predicted(ranked.router, fake, each, path) >= 96)
    # Left to itself, the engine would take its ranks in turn.
    for rank in (2, 2, 1, 0, 0):
        answer = send(ranked.envoys[mode], bodies[rank], path)
        usage = answer.json.get("meta_info") or answer.json["usage"]["prompt_tokens_details"]
        assert (answer.headers["x-fake-rank"], usage["cached_tokens"]) == (str(rank), claimed(answer))
        assert claimed(answer) >= 96


def test_misses_name_a_timestamp_in_the_system_message(ranked):
    rules = text(600)
    for second in range(8):
        system = {"role": "system", "content": f"It is 09:15:0{second} in the garden. {rules}"}
        body = chat() | {"messages": [system, {"role": "user", "content": text(30)}]}
        send(ranked.envoy, body, headers={"x-llm-d-inference-fairness-id": "bot"})
    findings = json.loads(fetch(f"http://{ranked.router.settings['admin']}/misses"))["findings"]
    (finding,) = (each for each in findings if each["cause"] == "diverged" and each["tenant"] == "bot")
    assert finding["part"] == "the system message" and finding["near_token"] < 32


def test_neither_envoy_nor_the_router_calls_the_slow_health_route(ranked):
    calls = health_calls(ranked.fakes[0])
    assert calls["/health"] == 0 < calls["/ready"]


@pytest.fixture(scope="module")
def old():
    def start(engines):
        fake = engines.fake(
            **PAGE_16, old_release=True, prefill_rate=4000, max_step_tokens=512, num_blocks=32_768
        )
        return [fake], {fake: {"events": fake.events_address, "replay": fake.replay_address}}

    queue = {"max_requests": 1, "overflow": "refuse", "trust_priority": True}
    with pool_of(start, queue=queue) as pool:
        yield pool


def test_an_old_release_is_exact_with_health_and_the_configured_sockets(old):
    (fake,), body = old.fakes, chat(text(100))
    hit = warm(old, fake, body)
    answer = send(old.envoy, body)
    assert claimed(answer) == answer.cached_tokens == hit
    status = row(old, fake)
    assert (status["engine"], status["health"], status["problems"]) == ("sglang", "up", [])
    assert health_calls(fake)["/health"] > 0


def test_the_queue_holds_for_a_saturated_sglang_and_follows_its_priorities(old):
    router = old.router
    warm(old, old.fakes[0], chat(text(100)))
    minute_of_prefill = begin(old.envoy, {"input_ids": [7, 8, 9] * 80_000}, "/generate")
    # The fake answers no scrape while it reads the prompt, and nothing is held for an engine that is silent.
    eventually(lambda: old.fakes[0].stats()["running"])
    eventually(lambda: router.metric("saturation") == 1)
    low = begin(old.envoy, chat(text(500), priority=1))
    eventually(lambda: router.metric("queue_requests") == 1)
    # To vLLM, the higher number would be the lower priority.
    high = begin(old.envoy, chat(text(500), priority=5))
    assert low.getresponse().status == 429
    minute_of_prefill.close()
    assert high.getresponse().status == 200
