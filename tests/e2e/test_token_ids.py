"""`send_token_ids` through real Envoy, which has to carry the longer body and to limit its retries."""

import pytest

from fleetsim.stack import fetch
from tests.e2e.clients import chat, predicted, send, text
from tests.e2e.modes import MODES, start_envoys
from tests.scorer.prompts.small_models import CHATML
from tests.stack import Stack
from tests.waiting import eventually


@pytest.fixture(scope="module")
def pool():
    with Stack() as stack:
        good, (odd,) = stack.start_fakes(2), stack.start_fakes(1, chat_template="Be kind. " + CHATML)
        settings = {"send_token_ids": True, "ejection": False}
        router = stack.start_router([*good, odd], **settings)
        eventually(lambda: all(fake.stats()["subscribed"] for fake in good))
        yield good, odd, router, start_envoys(stack, router)


@pytest.mark.parametrize("mode", MODES)
def test_the_ids_reach_the_pick_and_its_fallback_and_no_other_engine(pool, mode):
    (first, second), odd, router, envoys = pool
    # The odd engine is a version of its own, which takes a third of new conversations.
    bodies = (chat(text(12_000)) for _ in range(40))
    body = next(each for each in bodies if router.explain(each)["picked"] != odd.address)
    straight = send(first, body)
    eventually(lambda: predicted(router, first, body))

    def with_ids():
        answer = send(envoys[mode], body)
        return answer.headers["x-fake-body-sha256"] != straight.headers["x-fake-body-sha256"] and answer

    assert eventually(with_ids).json["choices"] == straight.json["choices"]
    fetch(f"http://{first.address}/fake/fault?kind=status&status=503", {})
    retried = eventually(with_ids)
    assert (retried.endpoint, retried.json["choices"]) == (second.address, straight.json["choices"])
    fetch(f"http://{second.address}/fake/fault?kind=status&status=503", {})
    refused = eventually(with_ids)
    assert refused.status == 503 and refused.endpoint != odd.address
    for fake in (first, second):
        fetch(f"http://{fake.address}/fake/fault?kind=none", {})
