"""Session headers, and the sessions that the router opens and closes on SGLang."""

import asyncio
import json
import time

import pytest

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.pipeline.dispatch import sessions
from fleetsim.server import FakeSettings, fake_server
from tests.extproc.rig import Rig

BODY = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}]}
CHAT = "/v1/chat/completions"
FINAL = {"x-dynamo-session-final": "True"}


@pytest.fixture
async def fakes():
    settings = FakeSettings(kind="sglang", session_cache=True, health_s=0)
    async with fake_server(settings) as first, fake_server(settings) as second:
        yield {first.address: first, second.address: second}


@pytest.fixture
async def rig(tiny_model, fakes):
    rig = Rig(tiny_model, [EndpointSpec(address, None, engine="sglang") for address in fakes])
    for endpoint in rig.endpoints:
        await endpoint.engine.event_sources(endpoint.target)
    yield rig
    await rig.close()


async def read(rig, headers, **body):
    assert headers.keys() <= rig.parts.steering.headers
    return await rig.parts.reader.read_at_leisure(CHAT, json.dumps(BODY | body).encode(), 60, headers)


async def turn(rig, session, on, headers=None, retried_on=None, **body):
    """Sends the request to the engine as Envoy would, and returns the body that the engine got."""
    headers = {"session-id": session, **(headers or {})}
    answer = await rig.route(BODY | body, CHAT, headers, subset=frozenset([on.target]))
    sent, engine = json.loads(answer.body) if answer.body else BODY | body, retried_on or on
    await engine.engine.send(engine.target, CHAT, sent, 60)
    answer.follower.served_by(engine.target, time.monotonic())
    answer.follower.end(time.monotonic())
    return sent


async def open_sessions(rig, fakes):
    await asyncio.gather(*rig.parts.sessions._calls)
    return [len(fake._inference.sessions) for fake in fakes.values()]


@pytest.mark.parametrize(
    "header",
    [
        "x-claude-code-session-id",
        "x-session-affinity",
        "session-id",
        "session_id",
        "x-dynamo-session-id",
        "x-session-id",
    ],
)
async def test_a_header_names_a_session_and_its_conversation_within_one_tenant(rig, header):
    first = await read(rig, {header: "a"})
    compacted = await read(rig, {header: "a", **FINAL}, messages=[{"role": "user", "content": "a summary"}])
    assert first.tokens.session == compacted.tokens.session is not None
    assert first.conversation == compacted.conversation
    assert (first.tokens.ends_session, compacted.tokens.ends_session) == (False, True)
    for more in ({header: "b"}, {"x-llm-d-inference-fairness-id": "t"}, {"x-claude-code-agent-id": "sub"}):
        other = await read(rig, {header: "a", **more})
        assert other.tokens.session != first.tokens.session and other.conversation != first.conversation
    assert (await read(rig, {header: "a"}, model="small")).session != first.session
    assert len((await read(rig, {header: "\udc80" * 60_000})).tokens.session) == 16
    unnamed = await read(rig, {header: "", **FINAL})
    assert (unnamed.tokens.session, unnamed.tokens.ends_session) == (None, False)


async def test_a_session_is_open_only_where_its_last_turn_went_and_until_it_ends(rig, fakes):
    first, second = rig.endpoints
    await turn(rig, "a", first)
    assert await open_sessions(rig, fakes) == [1, 0]
    await turn(rig, "a", second)
    assert await open_sessions(rig, fakes) == [0, 1]
    await turn(rig, "a", second, retried_on=first)
    await turn(rig, "a", first, {"x-llm-d-inference-fairness-id": "another", **FINAL})
    assert await open_sessions(rig, fakes) == [1, 0]
    await turn(rig, "a", first, FINAL)
    assert await open_sessions(rig, fakes) == [0, 0]
    assert not rig.parts.sessions.in_flight


async def test_sessions_close_when_too_many_are_open_when_idle_and_when_we_stop(rig, fakes, monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_OPEN", 2)
    for name in "abc":
        await turn(rig, name, rig.endpoints[0])
    assert await open_sessions(rig, fakes) == [2, 0]
    monkeypatch.setattr(sessions, "IDLE_SECONDS", 0)
    await rig.route(BODY, CHAT, {"session-id": "c"}, subset=frozenset([rig.endpoints[0].target]))
    while len(rig.parts.sessions._open) > 1:
        await asyncio.sleep(0)
    assert await open_sessions(rig, fakes) == [1, 0]
    await rig.parts.sessions.close()
    assert await open_sessions(rig, fakes) == [0, 0]


async def test_a_clients_own_id_is_replaced_and_other_bodies_stay_as_they_are(rig):
    first, second = rig.endpoints
    theirs = (await turn(rig, "a", first))["session_id"]
    assert (await turn(rig, "", first, session_id=theirs))["session_id"] not in (theirs, None)
    assert "session_id" not in await turn(rig, "a", first, session_params={"id": "own"})
    second.engine.keeps_sessions = False
    assert await turn(rig, "a", second) == BODY


async def test_counting_tokens_moves_neither_a_session_nor_its_conversation(rig, fakes):
    first, second = rig.endpoints
    await turn(rig, "a", first)
    headers, elsewhere = {"session-id": "a"}, frozenset([second.target])
    await rig.route(BODY, "/v1/messages/count_tokens", headers, subset=elsewhere)
    assert await open_sessions(rig, fakes) == [1, 0]
    conversation = (await read(rig, headers)).conversation
    assert rig.fleet.router.conversations.last_turn(conversation).holder is first.holders[0]


async def test_a_clients_own_id_is_replaced_in_a_body_that_has_no_token_ids(rig):
    body = {"model": "tiny", "input": 5, "session_id": "mine"}
    answer = await rig.route(body, "/v1/responses")
    assert answer.follower.summary.reason != "scored"
    assert json.loads(answer.body or "{}").get("session_id") not in ("mine", None)
