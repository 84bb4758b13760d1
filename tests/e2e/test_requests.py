"""Every kind of request through real Envoy with the config that we ship."""

import gzip
import hashlib
import json
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from extproc import addresses
from extproc.proxy.names import DESTINATION
from tests.e2e.clients import CHAT, begin, chat, predicted, send, text
from tests.stack import Stack
from tests.tools import ROOT
from tests.waiting import eventually


@pytest.fixture(scope="module")
def pool():
    with Stack() as stack:
        fakes = stack.start_fakes(2) + stack.start_fakes(1, adapters=["north"], ranks=2)
        outsider = stack.start_fakes(1)[0]
        router = stack.start_router(
            fakes,
            audit_share=1,
            response_headers=True,
            score_metadata=True,
            paths=["inference", "/tokenize"],
            log_format="json",
            log_level="debug",
        )
        envoy = stack.start_envoy(router, access_log=True)
        yield SimpleNamespace(fakes=fakes, outsider=outsider, router=router, envoy=envoy, folder=stack.folder)


def warm(pool, fake, body, path=CHAT, headers=None):
    assert send(fake, body, path, headers).status == 200
    return eventually(lambda: predicted(pool.router, fake, body, path))


def command(pool, *words):
    argv = [sys.executable, "-m", "extproc", *words, "--config", pool.router.config_path]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("path", "make"),
    [
        (CHAT + "?api-version=1", lambda words: chat(words)),
        ("/v1/completions", lambda words: {"prompt": words}),
        ("/v1/responses", lambda words: {"model": "tiny", "input": words}),
        ("/v1/messages", lambda words: chat(words)),
        ("/v1/embeddings", lambda words: {"model": "tiny", "input": words}),
    ],
)
def test_each_api_follows_its_prefix(pool, path, make):
    for fake in pool.fakes[:2]:
        body = make(text())
        cached = warm(pool, fake, body, path.partition("?")[0])
        answer = send(pool.envoy, body, path)
        assert (answer.status, answer.endpoint) == (200, fake.address)
        assert answer.headers["x-prefixroute-cached-tokens"] == str(cached)


def test_the_rank_that_holds_the_prefix_is_picked_whatever_the_client_asks(pool):
    for rank in "10":
        body = chat()
        cached = warm(pool, pool.fakes[2], body, headers={"x-data-parallel-rank": rank})
        answer = send(pool.envoy, body, headers={"x-data-parallel-rank": "0"})
        assert (answer.headers["x-fake-rank"], answer.cached_tokens) == (rank, cached)


def test_an_adapter_goes_only_where_it_is_loaded_and_has_its_own_cache(pool):
    body = chat()
    warm(pool, pool.fakes[0], body)
    answer = send(pool.envoy, body | {"model": "north"})
    assert (answer.endpoint, answer.headers["x-prefixroute-cached-tokens"]) == (pool.fakes[2].address, "0")
    for _ in range(3):
        assert (
            send(pool.envoy, {"model": "north", "prompt": "a"}, "/tokenize").endpoint == pool.fakes[2].address
        )


def test_another_salt_sees_no_hit(pool):
    body = chat()
    warm(pool, pool.fakes[0], body | {"cache_salt": "ours"})
    for other in ({}, {"cache_salt": "theirs"}):
        assert send(pool.envoy, body | other).headers["x-prefixroute-cached-tokens"] == "0"


@pytest.mark.parametrize(
    ("reason", "path", "body", "headers"),
    [
        ("unknown_path", "/v1/models", None, {}),
        ("no_body", CHAT, b"", {}),
        ("unknown_path", "/v2/rerank", b"{}", {}),
        ("unknown_model", CHAT, chat(model='x"{evil}'), {}),
        ("bad_json", CHAT, b'{"model": ', {}),
        ("bad_json", CHAT, b'{"prompt": "\xff\xfe"}', {}),
        ("bad_json", CHAT, b"[" * 200_000, {}),
        ("bad_request", CHAT, {"model": "tiny", "messages": 5}, {}),
        ("bad_request", "/v1/completions", b'{"prompt": "a\\ud800b"}', {}),
        ("compressed", CHAT, gzip.compress(json.dumps(chat()).encode()), {"content-encoding": "gzip"}),
        ("untrusted_template", CHAT, chat(chat_template="{{ 1 }}"), {}),
        ("too_large", CHAT, {"model": "tiny", "messages": [{"role": "user", "content": ""}] * 1_000_000}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_scored_reaches_an_engine_and_is_counted(pool, reason, path, body, headers):
    before = pool.router.metric("unscored_requests_total", reason=reason)
    data = json.dumps(body, separators=(",", ":")).encode() if isinstance(body, dict) else body
    answer = send(pool.envoy, data, path, headers | {DESTINATION: pool.outsider.address})
    assert answer.endpoint in {fake.address for fake in pool.fakes}
    assert answer.headers["x-fake-body-sha256"] == hashlib.sha256(data or b"").hexdigest()
    assert answer.headers["x-prefixroute-reason"] == reason
    assert pool.router.metric("unscored_requests_total", reason=reason) == before + 1
    assert "evil" not in pool.router.metrics()


@pytest.mark.parametrize("size", [33_000, 2 << 20, 20 << 20, 32 << 20])
@pytest.mark.both_transports
def test_large_bodies_arrive_byte_for_byte(pool, size):
    head = b'{"z": 1.50, "model":"tiny", "prompt": "the river", "max_tokens": 1, "user": "'
    data = head + b"x" * (size - len(head) - 2) + b'"}'
    answer = send(pool.envoy, data, "/v1/completions")
    assert (answer.status, answer.headers["x-prefixroute-reason"]) == (200, "scored")
    assert answer.headers["x-fake-body-sha256"] == hashlib.sha256(data).hexdigest()


@pytest.mark.both_transports
def test_an_audited_response_above_grpcs_default_limit_passes(pool):
    body = {
        "model": "tiny",
        "prompt": "a",
        "max_tokens": 30_000,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    answer = send(pool.envoy, body, "/v1/completions")
    assert len(answer.body) > 4 << 20
    assert answer.body.count(b"data: ") == 30_002


def test_a_body_past_the_limit_gets_413_before_it_is_sent(pool):
    connection = begin(pool.envoy, b"{", headers={"content-length": str((32 << 20) + 1)})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, "body_too_large")
    connection.close()


@pytest.mark.both_transports
def test_a_chunked_body_past_the_limit_gets_413(pool):
    with socket.create_connection(addresses.split(pool.envoy.address), 30) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n".encode())
        client.sendall(b"%x\r\n" % (33 << 20) + b" " * ((32 << 20) + 1))
        assert client.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("more", [{}, {"stream": True, "stream_options": {"include_usage": True}}])
def test_audits_hold_predictions_against_usage(pool, more):
    fake, body = pool.fakes[0], chat(**more)
    names = ("audit_predicted_cached_tokens_total", "audit_actual_cached_tokens_total")

    def totals():
        return [pool.router.metric(name, endpoint=fake.address) for name in names]

    cached, before = warm(pool, fake, body), totals()
    assert send(pool.envoy, body).endpoint == fake.address
    assert eventually(lambda: totals() != before and totals()) == [each + cached for each in before]


def test_the_decision_is_in_both_logs_and_the_prompt_in_neither(pool):
    answer = send(pool.envoy, chat("a private matter"), headers={"x-request-id": "find-me"})

    def entry(process):
        return next((json.loads(line) for line in process.log().splitlines() if "find-me" in line), None)

    assert eventually(lambda: entry(pool.router))["endpoint"] == answer.endpoint
    decision = eventually(lambda: entry(pool.envoy))["decision"]
    has_ranks = answer.endpoint == pool.fakes[2].address
    rank = {"rank": int(answer.headers["x-prefixroute-rank"])} if has_ranks else {}
    assert 0 <= decision.pop("wait_ms") <= decision.pop("predicted_ttft_ms")
    assert decision.pop("prompt_tokens") == answer.json["usage"]["prompt_tokens"]
    whose = {"model": "tiny", "tenant": ""}
    assert decision == {"endpoint": answer.endpoint, "cached_tokens": 0, "reason": "scored", **whose, **rank}
    assert "private" not in pool.router.log() + pool.envoy.log()


def test_explain_changes_no_state_and_refuses_what_it_cannot_score(pool):
    admin = SimpleNamespace(address=pool.router.settings["admin"])
    body, requests = chat(), pool.router.metric("requests_total")
    answers = [send(admin, body, f"/explain{CHAT}?tokens=true").json for _ in range(3)]
    assert answers[0]["token_ids"] == send(pool.fakes[0], body, "/tokenize").json["tokens"]
    assert {row["expected_tokens"] for answer in answers for row in answer["endpoints"]} == {0}
    assert "token_ids" not in pool.router.explain(body)
    assert pool.router.metric("requests_total") == requests
    refused = send(admin, b"{", f"/explain{CHAT}")
    assert (refused.status, refused.json["error"]["reason"]) == (422, "bad_json")


def test_the_explain_and_status_commands(pool):
    rules, rest = text(50), text(100)
    for name, clock in (("first", "09:00"), ("second", "09:15")):
        (pool.folder / name).write_text(json.dumps(chat(f"{rules} [bold]It is {clock}. {rest}")), "utf-8-sig")
    cached = warm(pool, pool.fakes[1], chat(f"{rules} [bold]It is 09:00. {rest}"))

    one = command(pool, "explain", pool.folder / "first")
    assert re.search(rf"\* +{pool.fakes[1].address} +{cached} ", one)
    assert f"Picked {pool.fakes[1].address}: it holds the longest prefix" in one
    two = command(pool, "explain", pool.folder / "first", pool.folder / "second")
    assert re.search(r'\[bold\]It is 09:"\n  first +"00\..*\n  second +"15\..*\n.*up to 1\d\d of', two)
    assert all(re.search(rf"{fake.address}.* up ", command(pool, "status")) for fake in pool.fakes[2:])


def test_the_reference_lists_every_metric_and_no_other(pool):
    exported = set(re.findall(r"^# TYPE prefixroute_(?!process_)(\w+)", pool.router.metrics(), re.MULTILINE))
    listed = re.findall(
        r"^\| `prefixroute_(\w+)` \|", (ROOT / "docs" / "metrics.md").read_text(), re.MULTILINE
    )
    assert set(listed) == exported
