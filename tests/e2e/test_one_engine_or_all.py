"""Requests that only one engine can answer, or that concern them all, through real Envoy."""

from types import SimpleNamespace

import pytest

from tests.e2e.clients import ext_proc_of, send, text
from tests.e2e.modes import MODES, full_duplex
from tests.stack import Stack

KEY = {"authorization": "Bearer hush"}


def without_retries(document):
    """A retry after a 404 would hide a wrong pick."""
    for route in ext_proc_of(document)[0]["route_config"]["virtual_hosts"][0]["routes"]:
        route.get("route", {}).pop("retry_policy", None)


@pytest.fixture(scope="module")
def pool():
    with Stack() as stack:
        common = {"api_key": "hush", "responses_store": True}
        fakes = stack.start_fakes(1, **common) + stack.start_fakes(1, adapters=["north"], **common)
        fakes += stack.start_fakes(1, model="other", **common)
        models = [{"name": name, "tokenizer": str(stack.tokenizer)} for name in ("tiny", "other")]
        # Each mode has a router of its own, so that a request may come through another replica.
        routers = [stack.start_router(fakes, models=models, api_key="hush") for _ in MODES]
        envoys = {
            "buffered": stack.start_envoy(routers[0], edit=without_retries),
            "duplex": stack.start_envoy(routers[1], edit=lambda it: (without_retries(it), full_duplex(it))),
        }
        yield SimpleNamespace(fakes=fakes, envoys=envoys)


@pytest.mark.parametrize(("first", "second"), [MODES, MODES[::-1]])
def test_a_stored_response_is_found_through_another_replica(pool, first, second):
    for _ in range(5):
        stored = send(pool.envoys[first], {"model": "tiny", "input": text(20)}, "/v1/responses", KEY)
        path = f"/v1/responses/{stored.json['id']}"
        next_turn = {"model": "tiny", "input": text(20), "previous_response_id": stored.json["id"]}
        for body, where in ((None, path), (None, path + "?stream=false"), (next_turn, "/v1/responses")):
            answer = send(pool.envoys[second], body, where, KEY)
            assert (answer.status, answer.endpoint) == (200, stored.endpoint)
        assert send(pool.envoys[second], {}, path + "/cancel", KEY).endpoint == stored.endpoint
    assert send(pool.envoys[second], None, path).status == 401
    assert send(pool.envoys[second], None, "/v1/responses/resp_none", KEY).status == 404


@pytest.mark.parametrize("mode", MODES)
def test_the_model_list_is_the_union_and_needs_the_engines_key(pool, mode):
    answer = send(pool.envoys[mode], None, "/v1/models", KEY)
    assert sorted(card["id"] for card in answer.json["data"]) == ["north", "other", "tiny"]
    for headers in ({}, {"authorization": "Bearer wrong"}):
        refused = send(pool.envoys[mode], None, "/v1/models", headers)
        assert (refused.status, b"tiny" in refused.body) == (401, False)


FILE = (
    b'Content-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n"model"\r\n\r\ntiny\r\n'
    + bytes(3 << 20)
)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "part_head",
    [
        b'Content-Disposition: form-data; name="model"',
        b"content-disposition: form-data; name=model",
        b'Content-Disposition: form-data; name="model"\r\nContent-Type: text/plain; charset=utf-8',
    ],
)
def test_an_upload_reaches_its_model_however_the_form_spells_it(pool, mode, part_head):
    body = b"--a b\r\n" + FILE + b"\r\n--a b\r\n" + part_head + b"\r\n\r\nother\r\n--a b--\r\n"
    headers = KEY | {"content-type": 'multipart/form-data; boundary="a b"'}
    for _ in range(3):
        answer = send(pool.envoys[mode], body, "/v1/audio/transcriptions", headers)
        assert (answer.status, answer.endpoint) == (200, pool.fakes[2].address)
