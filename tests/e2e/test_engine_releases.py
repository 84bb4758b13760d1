"""What only some releases of an engine have or need, through real Envoy."""

import random
from types import SimpleNamespace

import pytest

from tests.e2e.clients import chat, predicted, send, text
from tests.e2e.split_pools import ENGINE, rise, start_pool
from tests.stack import Stack
from tests.waiting import eventually

ROLLOUTS = "/inference/v1/generate"
VLLM = {"version": "0.36.0", "owned_by": "vllm-frontend-rs", "enable_scale_out": True}


@pytest.fixture(scope="module")
def pool():
    """Three engines of vLLM 0.36 with its Rust frontend, and one of SGLang."""
    with Stack() as stack:
        fakes = stack.start_fakes(3, adapters=("north",), **VLLM)
        (sglang,) = stack.start_fakes(1, kind="sglang", health_s=0, adapters=("north",))
        endpoints = [{"address": each.address} for each in (*fakes, sglang)]
        router = stack.start_router(endpoints, response_headers=True)
        envoy = stack.start_envoy(router)
        eventually(lambda: "x-prefixroute-reason" in send(envoy, chat("hi")).headers)
        eventually(lambda: all(fake.stats()["subscribed"] for fake in fakes))
        yield SimpleNamespace(fakes=fakes, router=router, envoy=envoy)


def rollout(seed, length=400, **more):
    ids = random.Random(seed).choices(range(10, 200), k=length)
    return {"model": "tiny", "token_ids": ids, "sampling_params": {"max_tokens": 2}, **more}


def image(name):
    return {"mm_hashes": {"image": [name]}, "mm_placeholders": {"image": [{"offset": 40, "length": 100}]}}


def claimed(answer):
    return int(answer.headers["x-prefixroute-cached-tokens"])


def test_the_rust_frontend_is_vllm(pool):
    assert {pool.router.status()[fake.address]["engine"] for fake in pool.fakes} == {"vllm"}


def test_rollouts_follow_their_cache(pool):
    extras = [{}, {"cache_salt": "a"}, {"model": "north"}]
    bodies = [rollout(number, **extras[number // 4]) for number in range(12)]
    homes = pool.fakes * 4
    for body, home in zip(bodies, homes, strict=True):
        made = send(home, body, ROLLOUTS).json["choices"][0]["token_ids"]
        body["token_ids"] += [*made, 11, 12]
    for body, home in zip(bodies, homes, strict=True):
        eventually(lambda body=body, home=home: predicted(pool.router, home, body, ROLLOUTS) == 400)
        answer = send(pool.envoy, body, ROLLOUTS)
        assert (answer.endpoint, claimed(answer), answer.cached_tokens) == (home.address, 400, 400)
    for other in ({"cache_salt": "b"}, {"model": "north"}):
        answer = send(pool.envoy, bodies[0] | other, ROLLOUTS)
        assert (claimed(answer), answer.cached_tokens) == (0, 0)


def test_a_rollouts_image_is_known_by_its_hash(pool):
    body = rollout("image", features=image("a"))
    first = send(pool.envoy, body, ROLLOUTS)
    (home,) = [fake for fake in pool.fakes if fake.address == first.endpoint]
    eventually(lambda: predicted(pool.router, home, body, ROLLOUTS) == 384)
    again = send(pool.envoy, body, ROLLOUTS)
    assert (again.endpoint, again.cached_tokens) == (home.address, 384)
    assert predicted(pool.router, home, body | {"features": image("b")}, ROLLOUTS) == 32


def test_rollouts_never_go_to_sglang(pool):
    for number in range(8):
        assert send(pool.envoy, rollout(f"cold {number}"), ROLLOUTS).status == 200
        assert send(pool.envoy, b"not JSON", ROLLOUTS).status == 400


def test_a_split_rollout_has_its_prefiller_make_one_token():
    with Stack() as stack:
        decoder, prefiller = stack.start_fakes(2, connector="nixl", **VLLM, **ENGINE)
        split = start_pool(stack, decoder, [prefiller], disaggregation="direct", ejection=False)
        with split.busy():
            before = prefiller.stats()
            body = rollout("split", 2400, sampling_params={"max_tokens": 5, "min_tokens": 5})
            answer = send(split.envoys["buffered"], body, ROLLOUTS)
            assert (split.prefiller_of(answer), answer.json["usage"]["completion_tokens"]) == (prefiller, 5)
            assert rise(before, prefiller, "output_tokens") == 1


def test_a_chat_is_followed_by_its_messages_where_the_engines_ignore_its_ids(pool):
    body, home = chat(text()), pool.fakes[1]
    hit = (send(home, body).json["usage"]["prompt_tokens"] - 1) // 16 * 16
    body["kv_transfer_params"] = {"prompt_token_ids": list(range(10, 90))}
    eventually(lambda: predicted(pool.router, home, body) == hit)
    answer = send(pool.envoy, body)
    assert (answer.endpoint, answer.cached_tokens) == (home.address, hit)


def test_an_old_sglang_prefiller_survives_the_probe_that_follows_an_error():
    settings = {"kind": "sglang", "connector": "bootstrap", "health_s": 0, "version": "0.5.23", **ENGINE}
    with Stack() as stack:
        (prefiller,) = stack.start_fakes(1, role="prefill", ranks=2, **settings)
        (decoder,) = stack.start_fakes(1, role="decode", **settings)
        envoy = start_pool(stack, decoder, [prefiller], disaggregation="direct").envoys["buffered"]
        send(prefiller, {}, "/fake/fault?kind=once&status=500")
        assert send(envoy, chat()).status == 503
        eventually(lambda: prefiller.stats()["requests"], what="the prefiller to accept a probe")
        assert send(envoy, chat()).status == 200
