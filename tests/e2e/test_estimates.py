"""Chats stay together behind real Envoy where events or token ids are missing."""

import pytest

from tests.e2e.clients import chat, send, text
from tests.stack import Stack
from tests.waiting import eventually

CHATS = 24


@pytest.fixture
def stack():
    with Stack() as stack:
        yield stack


def talk(envoy, reason):
    """Sends three turns of each chat, in changing order. Returns the bodies, and the engine of each."""
    bodies = [chat(text(300)) for _ in range(CHATS)]
    homes = [send(envoy, body).endpoint for body in bodies]
    for step in (-1, 1):
        for body, home in list(zip(bodies, homes, strict=True))[::step]:
            body["messages"] += [
                {"role": "assistant", "content": "Yes."},
                {"role": "user", "content": text(20)},
            ]
            answer = send(envoy, body)
            assert (answer.endpoint, answer.headers["x-prefixroute-reason"]) == (home, reason)
            assert answer.cached_tokens > 250
    assert len(set(homes)) == 3
    return bodies, homes


def start(stack, fakes, **settings):
    router = stack.start_router(fakes, response_headers=True, audit_share=1, **settings)
    envoy = stack.start_envoy(router)
    eventually(lambda: "x-prefixroute-reason" in send(envoy, chat()).headers)
    return router, envoy


@pytest.mark.parametrize("expect_events", [True, False])
def test_engines_without_events(stack, expect_events):
    fakes = stack.start_fakes(3, events=False, num_blocks=16_384)
    router, envoy = start(stack, fakes, expect_events=expect_events)
    eventually(lambda: router.metric("endpoint_estimated") == 3)
    bodies, homes = talk(envoy, "scored")

    answer = router.explain(bodies[0])
    rows = {row["address"]: row for row in answer["endpoints"]}
    assert answer["picked"] == homes[0] and "probably" in answer["why"]
    assert rows[homes[0]]["estimated_tokens"] > 300 and rows[homes[0]]["cached_tokens"] == 0
    assert not any(
        row["estimated_tokens"] for row in router.explain(bodies[0] | {"cache_salt": "a"})["endpoints"]
    )

    for confirmed in ("index_blocks", "cached_tokens_total", "best_cached_tokens_total", "endpoint_drifting"):
        assert router.metric(confirmed) == 0
    assert router.metric("estimated_tokens_total", basis="sent") > 2 * CHATS * 250
    estimated, cached = (
        router.metric("audit_estimate_tokens_total", count=each) for each in ("estimated", "cached")
    )
    assert estimated == pytest.approx(cached, rel=0.15) and cached > CHATS * 250
    assert all(row["estimated"] and row["estimated_hit_rate"] > 0.5 for row in router.status().values())
    if expect_events:
        eventually(lambda: router.metric("endpoint_blind") == 3)
    else:
        assert router.metric("endpoint_blind") == 0 and "blind" not in router.log()


def test_a_model_with_no_tokenizer(stack):
    fakes = stack.start_fakes(3, num_blocks=16_384)
    router, envoy = start(stack, fakes, models=[{"name": "tiny", "tokenize": "none"}])
    talk(envoy, "no_tokenizer")
    assert router.metric("estimated_tokens_total", basis="conversation") > 0
    assert router.metric("prompt_tokens_total") == 0
