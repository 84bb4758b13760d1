"""`disaggregation: direct`, through real Envoy and fake engines that transfer KV."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from fleetsim.stack import fetch
from tests.e2e.clients import begin, chat, predicted, send
from tests.e2e.modes import MODES
from tests.e2e.split_pools import ENGINE, arrived_as, long_chat, rise, start_pool
from tests.stack import Stack
from tests.waiting import eventually


@pytest.fixture(scope="module")
def stack():
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="module")
def vllm(stack):
    decoder, *prefillers = stack.start_fakes(3, connector="nixl", recompute_failed_pulls=True, **ENGINE)
    # Probes would add to the engines' counts.
    return start_pool(stack, decoder, prefillers, disaggregation="direct", audit_share=1, ejection=False)


@pytest.fixture(scope="module")
def sglang(stack):
    settings = {"kind": "sglang", "connector": "bootstrap", "health_s": 0, **ENGINE}
    (prefiller,) = stack.start_fakes(1, role="prefill", ranks=2, **settings)
    (decoder,) = stack.start_fakes(1, role="decode", **settings)
    return start_pool(stack, decoder, [prefiller], disaggregation="direct", ejection=False)


@contextmanager
def faulty(fakes, fault):
    for fake in fakes:
        fetch(f"http://{fake.address}/fake/fault?{fault}", {})
    try:
        yield
    finally:
        for fake in fakes:
            if fake.exit_code() is None:
                fetch(f"http://{fake.address}/fake/fault?kind=none", {})


def total(fakes, name="requests"):
    return sum(fake.stats()[name] for fake in fakes)


def test_an_idle_decoder_computes_the_prompt_and_gets_the_body_unchanged(vllm):
    body = json.dumps(long_chat()).encode()
    assert vllm.router.explain(json.loads(body))["split"]["prefiller"] is None
    answer = send(vllm.envoys["buffered"], body)
    assert (answer.endpoint, answer.headers["x-prefixroute-prefiller"]) == (vllm.decoder.address, None)
    assert arrived_as(answer, body)
    assert vllm.router.metric("splits_total", outcome="local") >= 1


@pytest.mark.parametrize("mode", MODES)
def test_the_decoder_computes_only_what_was_not_transferred(vllm, mode):
    with vllm.busy():
        before = {fake: fake.stats() for fake in (vllm.decoder, *vllm.prefillers)}
        answer = send(vllm.envoys[mode], long_chat(max_tokens=3, min_tokens=3))
        usage, prefiller = answer.json["usage"], vllm.prefiller_of(answer)
        assert (answer.endpoint, usage["completion_tokens"]) == (vllm.decoder.address, 3)
        assert rise(before[prefiller], prefiller, "computed_tokens") == usage["prompt_tokens"]
        found, pulled, computed = (
            rise(before[vllm.decoder], vllm.decoder, f"{name}_tokens")
            for name in ("cached", "pulled", "computed")
        )
        assert (found + pulled, computed) == (usage["prompt_tokens"], 1)
        assert pulled > 1900


def test_a_decoder_passes_over_a_warm_prefiller_of_another_release(stack):
    decoder, same = stack.start_fakes(2, connector="nixl", version="0.36.0", **ENGINE)
    (older,) = stack.start_fakes(1, connector="nixl", version="0.35.0", **ENGINE)
    pool, body = start_pool(stack, decoder, [older, same], disaggregation="direct"), long_chat()
    eventually(lambda: older.stats()["subscribed"])
    send(older, body)
    eventually(lambda: predicted(pool.router, older, body) > 1900)
    with pool.busy():
        answer = send(pool.envoys["buffered"], body)
        assert (answer.status, pool.prefiller_of(answer)) == (200, same)


def test_the_warm_prefiller_is_picked_explained_and_audited(vllm):
    router, body, warm = vllm.router, long_chat(), vllm.prefillers[1]
    eventually(lambda: warm.stats()["subscribed"])
    send(warm, body)
    cached = eventually(lambda: (tokens := predicted(router, warm, body)) > 1900 and tokens)

    def audited(kind):
        return router.metric(f"audit_{kind}_cached_tokens_total", endpoint=warm.address)

    with vllm.busy():
        explained, before = router.explain(body), (audited("predicted"), audited("actual"))
        answer = send(vllm.envoys["buffered"], body)
    costs = explained["split"]["costs"]
    assert (explained["picked"], explained["split"]["prefiller"]) == (vllm.decoder.address, warm.address)
    assert costs["split"]["total"] < costs["local"]["total"]
    assert (vllm.prefiller_of(answer), answer.cached_tokens) == (warm, cached)
    assert (audited("predicted") - before[0], audited("actual") - before[1]) == (cached, cached)


def test_failing_prefillers_fail_no_request(vllm):
    envoy, (first, second) = vllm.envoys["buffered"], vllm.prefillers
    with vllm.busy():
        with faulty([first], "kind=status&status=503"):
            assert [vllm.prefiller_of(send(envoy, long_chat())) for _ in range(3)] == [second] * 3
        with faulty([first, second], "kind=status&status=500"):
            answer = send(envoy, body := json.dumps(long_chat()).encode())
    assert (answer.status, answer.headers["x-prefixroute-prefiller"]) == (200, None)
    assert arrived_as(answer, body)
    assert vllm.router.metric("splits_total", outcome="prefill_failed") == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_client_that_leaves_cancels_the_prefill(vllm, mode):
    fakes = [vllm.decoder, *vllm.prefillers]
    with vllm.busy(), faulty(vllm.prefillers, "kind=hung"):
        requests, computed = total(fakes), total(vllm.prefillers, "computed_tokens")
        with closing(begin(vllm.envoys[mode], long_chat())):
            eventually(lambda: total(fakes) == requests + 1)
        eventually(lambda: vllm.router.metric("open_prefills") == 0)
    assert (total(fakes), total(vllm.prefillers, "computed_tokens")) == (requests + 1, computed)


def test_killed_prefillers_fail_no_request(vllm):
    """It comes last, since it leaves the pool with no prefiller."""
    with vllm.busy(), faulty(vllm.prefillers, "kind=hung"), ThreadPoolExecutor() as clients:
        before = total(vllm.prefillers)
        asked = [clients.submit(send, vllm.envoys[mode], long_chat()) for mode in MODES * 2]
        eventually(lambda: total(vllm.prefillers) == before + len(asked))
        vllm.prefillers[0].kill()
        vllm.prefillers[1].kill()
        assert [each.result().status for each in asked] == [200] * len(asked)
        assert send(vllm.envoys["buffered"], long_chat()).status == 200


@pytest.mark.parametrize("mode", MODES)
def test_sglang_splits_every_request(sglang, mode):
    (prefiller,), decoder = sglang.prefillers, sglang.decoder
    bodies = [(chat(), "/v1/chat/completions"), (chat(stream=True), "/v1/chat/completions")]
    bodies += [
        ({"text": chat()["messages"][0]["content"], "sampling_params": {"max_new_tokens": 2}}, "/generate")
    ]
    before = decoder.stats()
    for body, path in bodies * 2:
        answer = send(sglang.envoys[mode], body, path)
        assert (answer.status, answer.endpoint) == (200, decoder.address)
        assert sglang.prefiller_of(answer) is prefiller
    assert rise(before, decoder, "computed_tokens") == 2 * len(bodies)
    assert rise(before, decoder, "pulled_tokens") > 200 * len(bodies)
    sglang.wait_until_idle()


def test_a_client_that_leaves_sglang_cancels_both_legs(sglang):
    with faulty(sglang.prefillers, "kind=hung"):
        with closing(begin(sglang.envoys["buffered"], chat())):
            eventually(
                lambda: all(fake.stats()["open_transfers"] for fake in (sglang.decoder, *sglang.prefillers))
            )
        sglang.wait_until_idle()
    assert sglang.router.metric("prefills_total", result="cancelled") >= 1


def test_a_failed_sglang_prefill_does_not_leave_the_client_waiting(sglang):
    with faulty(sglang.prefillers, "kind=status&status=500"):
        answer = send(sglang.envoys["buffered"], chat())
    assert (answer.status, answer.json["error"]["code"]) == (503, "prefill_failed")
    sglang.wait_until_idle()
