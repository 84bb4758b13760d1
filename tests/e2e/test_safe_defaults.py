"""What a client cannot choose, and answers that must never be wrong, through real Envoy."""

import gzip
import json
import socket
from contextlib import ExitStack, closing, contextmanager

import pytest

from extproc import addresses
from tests.e2e.clients import CHAT, begin, chat, ext_proc_of, send, text
from tests.e2e.modes import MODES, start_envoys
from tests.e2e.stub_engine import StubEngine
from tests.extproc.proxy.test_front_door import UPGRADE
from tests.stack import Stack
from tests.waiting import eventually

HOSTS = [
    {"kv_transfer_params": {"remote_kv_source": {"remote_host": "127.0.0.1", "remote_port": 1}}},
    {"kv_transfer_params": {"max_load_tokens": "}", "remote_host": "127.0.0.1"}},
    {"vllm_xargs": {"kv_transfer_params": {"remote_host": "127.0.0.1"}}},
    {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1},
]
HARMLESS = {"kv_transfer_params": {"max_offload_tokens": 0}}
HEADERS = {"x-data-parallel-rank": "1", "x-vllm-priority": "-9", "x-prefiller-host-port": "127.0.0.1:1"}
PICKED = "x-gateway-destination-endpoint"


class Pool:
    def __init__(self, stack, engines, **settings):
        self.stack, self.engines = stack, engines
        self.router = stack.start_router([each.entry() for each in engines], **settings)
        self.envoys = start_envoys(stack, self.router)
        self.envoy = self.envoys["buffered"]
        for envoy in self.envoys.values():
            eventually(lambda envoy=envoy: send(envoy, path="/health").body == b'{"status": "ok"}')

    def ask(self, *request, envoy=None, **more):
        """The status, and the requests that each engine then got."""
        for each in self.engines:
            each.seen.clear()
        return send(envoy or self.envoy, *request, **more).status, *(list(each.seen) for each in self.engines)


@contextmanager
def starting():
    with ExitStack() as opened:
        stack = opened.enter_context(Stack())

        def start(*engines, **settings):
            names = dict.fromkeys(each.card["id"] for each in engines)
            models = [{"name": name, "tokenizer": str(stack.tokenizer)} for name in names]
            return Pool(stack, [opened.enter_context(each) for each in engines], models=models, **settings)

        yield start


@pytest.fixture
def start():
    with starting() as start:
        yield start


@pytest.fixture(scope="module")
def plain():
    with starting() as start:
        yield start(StubEngine())


@pytest.fixture(scope="module")
def unattended():
    with starting() as start:
        pool = start(StubEngine())
        pool.router.kill()
        yield pool


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("path", [CHAT, "/v1/score"])
def test_a_client_names_no_host_rank_or_priority(plain, mode, path):
    for named in [*HOSTS, {"priority": -9, "routed_dp_rank": 1}]:
        body = chat()
        status, (seen,) = plain.ask(body | named, path, HEADERS, envoy=plain.envoys[mode])
        assert (status, seen.json) == (200, body | ({"vllm_xargs": {}} if "vllm_xargs" in named else {}))
        assert not HEADERS.keys() & seen.headers.keys()


def test_envoy_alone_refuses_a_host(unattended):
    for named in HOSTS:
        sent = json.dumps(chat(**named))
        for body in (sent.encode(), sent.encode("utf-16"), sent.replace("_", "\\u005f").encode()):
            assert unattended.ask(body) == (400, [])
    status, (seen,) = unattended.ask(chat(json.dumps(HOSTS)), headers=HEADERS)
    assert status == 200 and not HEADERS.keys() & seen.headers.keys()


def test_parameters_that_name_no_host_pass(plain, unattended):
    for pool in (plain, unattended):
        status, (seen,) = pool.ask(body := chat(**HARMLESS))
        assert (status, seen.json) == (200, body)


def test_trusted_clients_name_what_they_like(start):
    pool, body = start(StubEngine(), trust_clients=True), chat(priority=-9, **HOSTS[0])
    _, (seen,) = pool.ask(body, headers=HEADERS)
    assert seen.json == body and HEADERS.items() <= seen.headers.items()
    pool.router.kill()
    assert pool.ask(body)[0] == 200


def test_health_tells_whether_a_request_would_be_served(start, unattended):
    assert send(unattended.envoy, path="/health").status == 200
    pool = start(StubEngine())
    pool.engines[0].health = pool.engines[0].status = 503
    eventually(lambda: send(pool.envoy, path="/health").status == 503)
    pool.router.kill()
    assert send(pool.envoy, path="/health").status == 503


@pytest.mark.parametrize("kind", ["sglang", "llamacpp"])
def test_no_path_leads_to_another_model(start, kind):
    pool = start(StubEngine("tiny", kind), StubEngine("other", kind), ejection=False)
    right = pool.engines[0]
    assert [len(seen) for seen in pool.ask(chat())[1:]] == [1, 0]
    right.status = 503
    for envoy in pool.envoys.values():
        for body, path in ((chat(), CHAT), ({"a": {"model": "other"}, "model": "tiny"}, "/v1/score")):
            status, _, wrong = pool.ask(body, path, envoy=envoy)
            assert (status, wrong) == (503, [])
    right.status = 200
    assert pool.ask(chat(model="unknown")) == (404, [], [])
    assert pool.ask(gzip.compress(json.dumps(chat()).encode()), headers={"content-encoding": "gzip"}) == (
        503,
        [],
        [],
    )
    assert pool.ask(None, "/v1/realtime?model=tiny", UPGRADE) == (503, [], [])

    pool.router.write_config(shadow=True)
    eventually(lambda: pool.router.metric("shadow"))
    for _ in range(6):
        status, _, wrong = pool.ask(chat())
        assert (status, wrong) == (200, [])

    pool.router.kill()
    for envoy in (pool.envoy, pool.stack.start_envoy(pool.router)):
        assert pool.ask(chat(), envoy=envoy) == (503, [], [])
        assert send(envoy, path="/health").status == 503


def test_engines_that_check_the_model_keep_their_own_status_and_serve_without_the_router(start):
    pool = start(StubEngine("tiny"), StubEngine("other"), ejection=False)
    pool.engines[0].status, pool.engines[1].status = 503, 404
    assert pool.ask(chat())[::2] == (503, [])
    pool.engines[0].status = 200
    pool.router.kill()
    assert [pool.ask(chat())[0] for _ in range(6)] == [200] * 6


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_transfer_parameters_reach_one_decoder_once(start, kind):
    engines = prefiller, *decoders = [StubEngine(owned_by=kind) for _ in range(3)]
    prefiller.role, decoders[0].role, decoders[1].role = "prefill", "decode", "decode"
    prefiller.answer = {"kv_transfer_params": {"do_remote_prefill": True, "remote_block_ids": [1]}}
    pool = start(*engines, disaggregation="direct", ejection=False, queue=False)

    def as_a_gateway(document):
        _, ext_proc = ext_proc_of(document)
        ext_proc["grpc_service"]["initial_metadata"].pop(0)

    gateway = pool.stack.start_envoy(pool.router, edit=as_a_gateway)
    eventually(lambda: send(gateway, path="/health").body == b'{"status": "ok"}')
    with ExitStack() as open_requests:
        # With so many requests on the decoders, a long prompt is worth a split.
        for decoder in decoders:
            open_requests.callback(decoder.goes_on.set)
        for _ in range(32):
            open_requests.enter_context(closing(begin(pool.envoy, chat("a"), headers={"x-stall": "1"})))
        eventually(lambda: sum(len(each.seen) for each in decoders) == 32)
        decoders[0].status = decoders[1].status = 503
        for envoy in (*pool.envoys.values(), gateway):
            status, _, first, second = pool.ask(chat(text(2000)), envoy=envoy)
            (seen,) = first + second
            assert status == 503 and seen.json.keys() & {"kv_transfer_params", "bootstrap_room"}
        # A request that has none is still retried.
        _, _, first, second = pool.ask({"model": "tiny", "input": "a"}, "/v1/embeddings")
        assert first and second


def test_a_split_that_would_lose_the_prompts_log_probabilities_is_refused(start):
    engines = prefiller, decoder = [StubEngine(owned_by="sglang") for _ in range(2)]
    prefiller.role, decoder.role = "prefill", "decode"
    pool, asked = start(*engines, disaggregation="direct"), {"text": "a b", "return_logprob": True}
    assert pool.ask(asked | {"logprob_start_len": 0}, "/generate") == (400, [], [])
    assert (
        pool.ask({"model": "tiny", "prompt": "a", "echo": True, "logprobs": 0}, "/v1/completions")[0] == 400
    )
    assert pool.ask(asked, "/generate")[0] == 200


def stall(envoy, header, sent=b""):
    connection = socket.create_connection(addresses.split(envoy.address), 30)
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: a\r\n{header}\r\n\r\n".encode() + sent)
    return connection


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("count", "header"),
    [
        (128, f"content-length: {512 << 10}"),
        (2, f"content-length: {24 << 20}"),
        (24, "transfer-encoding: chunked"),
    ],
)
def test_uploads_that_stall_keep_no_other_request_from_being_read(plain, mode, count, header):
    envoy, router = plain.envoys[mode], plain.router

    def is_read(body):
        before = router.metric("unscored_requests_total", reason="overloaded")
        assert plain.ask(body, envoy=envoy)[0] == 200
        return router.metric("unscored_requests_total", reason="overloaded") == before

    with ExitStack() as stalled:
        for _ in range(count):
            stalled.enter_context(stall(envoy, header))
        # A router that is short of CPU lets some pass, so more take their place.
        eventually(
            lambda: router.metric("open_streams") >= count or not stalled.enter_context(stall(envoy, header))
        )
        eventually(lambda: is_read(chat()))
        eventually(lambda: is_read(chat(padding="a" * 1_000_000)))
    eventually(lambda: router.metric("open_streams") == router.metric("body_bytes") == 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_slow_upload_that_lost_its_claim_is_still_served_whole(plain, mode):
    envoy, router = plain.envoys[mode], plain.router
    body = json.dumps(chat(padding="a" * 600_000)).encode()
    before = router.metric("slow_uploads_total")
    with stall(envoy, f"content-length: {len(body)}", body[:1000]) as slow:
        eventually(lambda: router.metric("body_bytes") == len(body))
        with stall(envoy, f"content-length: {32 << 20}"), stall(envoy, f"content-length: {15 << 20}"):
            large = chat(padding="a" * 1_000_000)
            eventually(lambda: send(envoy, large) and router.metric("slow_uploads_total") > before)
        slow.sendall(body[1000:])
        assert slow.recv(12) == b"HTTP/1.1 200"
    assert plain.engines[0].seen[-1].body == body
