"""Today's router behind the Envoy bootstraps that the release generated."""

import pytest

from tests.e2e.clients import chat, send
from tests.released import service
from tests.released.compare import losses, recorded
from tests.waiting import eventually


@pytest.fixture(scope="module")
def pool():
    with service.started() as pool:
        yield pool


def test_metrics_routes_and_headers(pool):
    found = losses(recorded("service"), service.read(pool))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("bootstrap", service.BOOTSTRAPS)
def test_requests_follow_their_prefix(pool, bootstrap):
    envoy = pool.envoys[bootstrap]
    service.wait_for_xds(pool, envoy)
    for engine in [*pool.engines, *reversed(pool.engines)] * 2:
        answer = send(envoy, service.chat_cached_on(pool, engine))
        assert (answer.status, answer.endpoint) == (200, engine.address)
        assert answer.cached_tokens > 0
    assert send(envoy, chat(stream=True)).body.endswith(b"data: [DONE]\n\n")
    assert send(envoy, None, "/v1/models").json["data"][0]["id"] == "tiny"
    eventually(lambda: pool.router.metric("in_flight_requests") == 0, what="the bookings to end")
