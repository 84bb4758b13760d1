"""`send_token_ids`, with fake engines that are probed and that answer by the ids which they are given."""

import json
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import aiohttp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.fleet import tokenizer_check
from extproc.fleet.tokenizer_check import Proof
from extproc.pipeline.dispatch import token_ids
from extproc.pipeline.request import MAX_RETRIES_HEADER, Caller, Head, Upload
from extproc.proxy.body_budget import Claim
from fleetsim.server import FakeSettings, fake_server
from scorer.prompts import Model, ModelSettings
from tests.extproc.rig import SHIPPED_ENVOY, Rig
from tests.scorer.prompts.small_models import CHATML, user
from tests.waiting import until

CHAT = "/v1/chat/completions"
ENVOY, GATEWAY = SHIPPED_ENVOY._replace(limits_retries=True), Caller()
OTHER_TEMPLATE = "Be kind. " + CHATML
NAMED = {"messages": [user("Who am I?") | {"name": "ann"}]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "", "parameters": {}}}]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(token_ids, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(tokenizer_check, "_COMPARING_SHARE", float("inf"))
    monkeypatch.setattr(tokenizer_check, "_LEAST_PAUSE_SECONDS", 0)


def ids_in(body):
    fields = json.loads(body or "{}")
    return fields.get("input_ids") or fields.get("kv_transfer_params", {}).get("prompt_token_ids")


async def reply(address, body):
    """Returns the status, the text and the number of prompt tokens."""
    async with aiohttp.ClientSession() as session, session.post(f"http://{address}{CHAT}", data=body) as got:
        answer = await got.json()
    if got.status != 200:
        return got.status, None, None
    return 200, answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


class Pool(Rig):
    def __init__(self, model, fakes, **settings):
        specs = [EndpointSpec(each.address, each.address, role=each.settings.role) for each in fakes]
        super().__init__(model, specs, **{"send_token_ids": True, **settings})
        self.fakes, self.check, self._wanted = fakes, self.fleet.tokenizer_check, None
        self._decide, self.fleet.router.decide = self.fleet.router.decide, self._decide_as_wanted

    def _decide_as_wanted(self, *arguments, **more):
        decision = self._decide(*arguments, **more)
        is_wanted = np.array([each is self._wanted for each in decision.candidates.holders])
        return decision.among(is_wanted) if is_wanted.any() else decision

    async def chat(self, more=None, to=0, caller=ENVOY, path=CHAT):
        """Routes a chat to that engine. Whichever engine then gets it must answer as it would without us."""
        sent = {"model": "tiny", "messages": [user("When is high tide?")], "max_tokens": 3}
        self.raw = more if isinstance(more, bytes) else json.dumps(sent | (more or {})).encode()
        self._wanted, shares = self.endpoints[to].holders[0], self.fleet.catalog.weights
        shares.clear()
        shares[self.endpoints[to].version.label] = 1
        answer = await self.route(self.raw, path, caller=caller)
        answer.follower.responded(200, time.monotonic())
        answer.follower.end(time.monotonic())
        assert answer.targets[0] == self.fakes[to].address
        if ids_in(answer.body) and not ids_in(self.raw):
            is_confined = caller.limits_retries and MAX_RETRIES_HEADER in answer.headers
            tries = int(answer.headers[MAX_RETRIES_HEADER]) + 1 if is_confined else None
            for address in answer.targets[:tries] if is_confined else [each.address for each in self.fakes]:
                assert await reply(address, answer.body) == await reply(address, self.raw)
        return answer

    async def outcome(self, more=None, to=0, **how):
        counts = self.endpoints[to].counters.token_ids
        before = dict(counts)
        answer = await self.chat(more, to, **how)
        (outcome,) = (name for name in counts if counts[name] != before[name])
        assert (outcome == "sent") == (ids_in(answer.body) not in (None, ids_in(self.raw)))
        return outcome

    async def compared(self):
        await until(lambda: not self.parts._ids._comparisons)

    def reconfigure(self, **settings):
        self.fleet.set_switches(self.config.model_copy(update=settings))


@pytest.fixture
async def make_pool(tiny_folder):
    async with AsyncExitStack() as stack:

        async def make(*engines, template=CHATML, **settings):
            common = {"tokenizer": str(tiny_folder), "chat_template": template, "health_s": 0}
            fakes = [
                await stack.enter_async_context(fake_server(FakeSettings(**common | each)))
                for each in engines or [{}]
            ]
            model = Model.load(ModelSettings(name="tiny", tokenizer=str(tiny_folder), chat_template=template))
            pool = Pool(model, fakes, **settings)
            stack.push_async_callback(pool.close)
            await pool.fleet.warm_up()
            return pool

        yield make


@given(st.lists(st.integers(0, 270_000), min_size=1))
def test_the_ids_are_spelled_as_json(ids):
    assert json.loads(token_ids.as_json(np.array(ids, np.uint32))) == ids


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_chat_gains_its_ids_and_keeps_every_other_byte(make_pool, kind):
    pool = await make_pool({"kind": kind})
    start = rb' { "messages" : [{"content":"caf\u00e9 12", "role":"user"}],"top_p":0.50 , "model":"tiny"'
    answer = await pool.chat(start + b" }\n")
    assert answer.body.startswith(start) and answer.body.endswith(b" }\n")
    assert json.loads(answer.body).keys() - json.loads(pool.raw).keys() == {
        "input_ids" if kind == "sglang" else "kv_transfer_params"
    }
    # The engine does go by the ids, so the equal answers above say something.
    wrong = answer.body.replace(b"]", b",70]", 2).replace(b"},70]", b"}]")
    assert await reply(answer.targets[0], wrong) != await reply(answer.targets[0], pool.raw)
    await pool.compared()
    labels = {"model": "tiny", "endpoint": answer.targets[0]}
    assert pool.metric("token_ids_total", outcome="sent", **labels) == 1
    assert pool.metric("token_id_checks_total", result="equal", **labels) == 1


async def test_it_is_off_by_default_and_in_shadow_mode_and_follows_a_reload(make_pool):
    pool = await make_pool(send_token_ids=False)
    assert type(pool.config).model_fields["send_token_ids"].default is False
    assert (await pool.chat()).body is None
    pool.reconfigure(send_token_ids=True)
    assert await pool.outcome() == "sent"
    pool.reconfigure(send_token_ids=True, shadow=True)
    assert (
        await pool.parts.watching.route(Upload(Head(CHAT), pool.raw, time.monotonic()), None)
    ).body is None


async def test_only_plain_chats_that_fit_get_ids(make_pool):
    pool = await make_pool({"max_model_len": 1000}, max_body_bytes=4096)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for more, outcome in [
        ({"echo": True}, "shape"),
        ({"echo": None, "stream_options": None, "seed": 1}, "sent"),
        ({"truncate_prompt_tokens": 4}, "shape"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "shape"),
        ({"reasoning_effort": "low"}, "shape"),
        ({"a_field_of_some_later_release": 1}, "shape"),
        ({"tools": TOOLS, "tool_choice": "none"}, "shape"),
        ({"tools": TOOLS, "tool_choice": "auto"}, "sent"),
        ({"tools": [{"type": "function", "function": {"name": "a", "description": None}}]}, "shape"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "shape"),
        ({"kv_transfer_params": {"prompt_token_ids": [70, 71]}}, "shape"),
        ({"kv_transfer_params": {"max_load_tokens": 0}}, "shape"),
        ({"kv_transfer_params": {"remote_host": "a"}}, "shape"),
        ({"input_ids": [70, 71]}, "shape"),
        ({"messages": [user([{"type": "text", "text": "What is this?"}, image])]}, "inexact"),
        ({"messages": "none"}, "inexact"),
        ({"messages": [user("1 " * 600)]}, "too_long"),
        ({"messages": [user("1 " * 300)]}, "no_room"),
    ]:
        assert await pool.outcome(more) == outcome, more
    assert await pool.outcome(b'{"prompt": "tide"}', path="/v1/completions") == "shape"
    assert await pool.outcome(path="/v1/messages") == "shape"
    pool.budget.grow(Claim(), 1 << 30)
    assert await pool.outcome() == "no_room"


@pytest.mark.parametrize(
    ("engine", "settings", "outcome"),
    [
        ({"version": "0.36.0"}, {}, "not_taken"),
        ({"version": "0.36.0", "enable_prompt_token_ids": True}, {}, "sent"),
        ({"owned_by": "someone"}, {}, "not_taken"),
        (
            {},
            {"template": "{% if tools is string %}{{ strftime_now('%M') }}{% endif %}" + CHATML},
            "template",
        ),
        ({"kind": "sglang"}, {"template": "{{ ['a'] | random }}" + CHATML}, "template"),
    ],
)
async def test_the_engine_and_the_template_must_allow_it(make_pool, engine, settings, outcome):
    assert await (await make_pool(engine, **settings)).outcome() == outcome


async def test_no_retry_can_take_the_ids_to_an_engine_that_reads_the_chat_otherwise(make_pool):
    pool = await make_pool({}, {}, {"chat_template": OTHER_TEMPLATE}, {"kind": "sglang"})
    answer = await pool.chat(caller=ENVOY._replace(fallbacks=3))
    assert ids_in(answer.body)
    assert answer.targets == tuple(each.address for each in pool.fakes[:2])
    assert await pool.outcome(to=2) != "sent"
    # It keeps its fallbacks, since none of them could have its ids.
    assert await pool.outcome(to=3) == "retry"
    for caller in (GATEWAY, SHIPPED_ENVOY):
        assert await pool.outcome(caller=caller) == "retry"
    pool.sync([each.spec for each in pool.endpoints[:2]])
    pool.fakes = pool.fakes[:2]
    assert await pool.outcome(caller=GATEWAY) == "sent"


@pytest.mark.parametrize(("kind", "outcome"), [("vllm", "sent"), ("sglang", "retry")])
async def test_a_gateways_retry_could_reach_an_engine_that_answers_for_any_model(make_pool, kind, outcome):
    pool = await make_pool({}, {"kind": kind, "model": "another"})
    await pool.route({"model": "tiny", "messages": [user("When?")]}, CHAT, caller=GATEWAY)
    assert pool.endpoints[0].counters.token_ids[outcome] == 1


async def test_an_engine_that_has_restarted_gets_none_until_it_passes_again(make_pool):
    pool = await make_pool()
    (fake,), (endpoint,) = pool.fakes, pool.endpoints

    def is_refuted():
        return endpoint.is_up and endpoint.tokenizer_differs

    def is_proved():
        return isinstance(pool.check.proof_for(endpoint), Proof)

    for template in (OTHER_TEMPLATE, CHATML):
        await fake.stop()
        await until(lambda: endpoint.is_down)
        assert pool.check.proof_for(endpoint) == "unchecked"
        before = time.monotonic()
        fake.settings = replace(fake.settings, chat_template=template)
        await fake.start()
        await until(is_refuted if template != CHATML else is_proved)
        assert (await pool.outcome() == "sent") == (template == CHATML)
    # A request that has waited in the queue since then may have been read for the old run.
    assert pool.check.proof_for(endpoint, before) == "unchecked"


async def test_a_restart_during_the_probes_has_them_sent_again(make_pool, monkeypatch):
    pool = await make_pool()
    (endpoint,), ask, asked = pool.endpoints, pool.check._ask, []

    async def ask_and_restart(endpoint):
        await ask(endpoint)
        asked.append(endpoint.starts)
        if len(asked) == 1:
            endpoint.rank_set.may_have_restarted = True
            await until(lambda: endpoint.starts > asked[0])

    monkeypatch.setattr(pool.check, "_ask", ask_and_restart)
    endpoint.rank_set.may_have_restarted = True
    await until(lambda: isinstance(pool.check.proof_for(endpoint), Proof))
    assert len(asked) > 1


async def test_a_new_shape_gets_ids_once_each_engine_has_agreed_on_it(make_pool):
    pool = await make_pool({}, {})
    assert await pool.outcome(NAMED) == "new_shape"
    await pool.compared()
    assert [await pool.outcome(NAMED, to) for to in (0, 1)] == ["sent", "sent"]


async def test_a_difference_that_no_probe_shows_stops_the_model_before_it_changes_an_answer(
    make_pool, caplog
):
    pool = await make_pool({}, {"chat_template": "{{ messages[0].name or '' }}" + CHATML})
    assert await pool.outcome() == "sent"
    await pool.compared()
    assert await pool.outcome(NAMED) == "new_shape"
    await pool.compared()
    assert [await pool.outcome(to=to) for to in (0, 1)] == ["stopped", "stopped"]
    assert pool.metric("token_ids_stopped", model="tiny") == 1
    assert "other token ids" in caplog.text and "Who am I" not in caplog.text
    pool.reconfigure(ejection=False)
    assert await pool.outcome() == "stopped"
    pool.reconfigure(send_token_ids=False)
    pool.reconfigure(send_token_ids=True)
    assert await pool.outcome() == "sent"


async def test_a_sample_finds_a_difference_that_depends_on_the_text(make_pool):
    pool = await make_pool({"chat_template": "{{ 'x' if 'storm' in messages[0].content else '' }}" + CHATML})
    body = {"model": "tiny", "messages": [user("Is a storm coming?")]}
    assert ids_in((await pool.route(body, CHAT, caller=ENVOY)).body)
    await pool.compared()
    assert await pool.outcome() == "stopped"


async def test_a_comparison_that_fails_proves_nothing_and_stops_nothing(make_pool):
    refusing = "{{ raise_exception('no') if messages[0].name else '' }}" + CHATML
    pool = await make_pool({"chat_template": refusing})
    for _ in range(2):
        assert await pool.outcome(NAMED) == "new_shape"
        await pool.compared()
    assert pool.endpoints[0].counters.token_id_checks["failed"] == 2
    assert await pool.outcome() == "sent"


@pytest.mark.parametrize("engine", [{"connector": "nixl"}, {"kind": "sglang", "connector": "bootstrap"}])
@pytest.mark.parametrize("prefillers_template", [CHATML, OTHER_TEMPLATE], ids=["same", "other"])
async def test_both_legs_of_a_split_get_the_ids_or_neither(
    make_pool, engine, prefillers_template, monkeypatch
):
    roles = {"role": "decode"}, {"role": "prefill", "chat_template": prefillers_template}
    pool = await make_pool(*(engine | role for role in roles), disaggregation="direct")
    for _ in range(50):
        pool.load(pool.endpoints[0])
    calls, asked = pool.parts.prefill_calls, []
    start = calls.start
    monkeypatch.setattr(calls, "start", lambda *call: asked.append(call[2]) or start(*call))
    body = {"model": "tiny", "messages": [user("tide 12 " * 2000)], "max_tokens": 2}
    answer = await pool.route(body, CHAT, caller=ENVOY)
    if engine["connector"] == "nixl" and prefillers_template != CHATML:
        # A decoder that can serve alone pulls nothing from another version.
        assert not asked
        return
    (to_prefiller,) = asked
    assert ids_in(to_prefiller) == ids_in(answer.body)
    assert bool(ids_in(answer.body)) == (prefillers_template == CHATML)
    if ids_in(answer.body):
        assert (await reply(answer.targets[0], answer.body))[::2] == (200, len(ids_in(answer.body)))
        assert pool.fakes[0].stats()["pulled_tokens"]
    answer.follower.end(time.monotonic())


async def test_an_engine_gets_no_ids_that_were_made_for_another_model(make_pool):
    """An adapter's name can move to another model's engines while a request for it is held."""
    pool = await make_pool()
    read = pool.parts.reader.read

    async def read_for_another_model(upload):
        request = await read(upload)
        return request._replace(tokens=replace(request.tokens, model="another"))

    pool.parts.reader.read = read_for_another_model
    assert await pool.outcome() == "inexact"
