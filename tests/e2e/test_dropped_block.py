"""An engine that computes the last block of every hit again, as with EAGLE, behind real Envoy."""

from tests.e2e.clients import chat, predicted, send
from tests.stack import Stack
from tests.waiting import eventually


def test_audits_make_the_prediction_exact():
    with Stack() as stack:
        (fake,) = stack.start_fakes(1, drops_last_block=True)
        router = stack.start_router([fake], audit_share=1)
        envoy, body = stack.start_envoy(router), chat()
        send(envoy, body)
        first = eventually(lambda: predicted(router, fake, body))
        cached = [send(envoy, body).cached_tokens for _ in range(3)]
        assert cached == [first - 16] * 3
        eventually(lambda: predicted(router, fake, body) == cached[0])
