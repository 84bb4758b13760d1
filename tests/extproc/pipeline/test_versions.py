"""Rewrites and versions in `route()`, with no proxy and no engine."""

import json
import time
from collections import Counter

import pytest

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.engines.adapter import ServedName
from extproc.fleet.health.signals import State
from extproc.pipeline.model_name import model_in_form
from extproc.pipeline.request import Head, Refused, Upload
from scorer.prompts import Model, ModelSettings
from tests.extproc.rig import SHIPPED_ENVOY, Rig

CHAT = "/v1/chat/completions"
OLD, NEW = ("v1", "old-lora", "both"), ("v2", "both")


@pytest.fixture(scope="module")
def models(tiny_folder):
    templates = {"v1": None, "v2": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"}
    return {
        name: Model.load(ModelSettings(name=name, tokenizer=str(tiny_folder), chat_template=template))
        for name, template in templates.items()
    }


@pytest.fixture
async def make_rig(models):
    """Two engines of v1 and one of v2, unless the test names others. Those of both also serve `both`."""
    rigs = []

    def make(weights=None, engines=(OLD, OLD, NEW), kind=None, **settings):
        specs = [EndpointSpec(f"engine:{at + 1}", None, engine=kind) for at in range(len(engines))]
        rigs.append(rig := Rig(models["v1"], specs, **settings))
        rig.fleet.set_models({names[0]: models[names[0]] for names in engines})
        for endpoint, names in zip(rig.endpoints, engines, strict=True):
            listed = [ServedName(each, parent=names[0] if "lora" in each else None) for each in names]
            endpoint.set_names(listed, models[names[0]])
        if weights:
            reload(rig, weights)
        return rig

    yield make
    for rig in rigs:
        await rig.close()


def reload(rig, weights, name="chat", **settings):
    to = [{"model": model, "weight": weight} for model, weight in weights.items()]
    settings |= {"models": "v1", "endpoints": [], "rewrites": [{"model": name, "to": to}]}
    rig.fleet.set_switches(rig.config.model_validate(settings))


def turn(conversation, number=0, model="chat", answer="It is."):
    later = [{"role": "assistant", "content": answer}, {"role": "user", "content": "Why?"}] * number
    return {"model": model, "messages": [{"role": "user", "content": f"Is {conversation} prime?"}, *later]}


async def served(rig, body, path=CHAT, **more):
    """The model that the engine is asked for, and that engine's base model."""
    answer = await rig.route(body, path, **more)
    answer.follower.responded(200, time.monotonic())
    answer.follower.end(time.monotonic())
    return json.loads(answer.body)["model"] if answer.body else body[
        "model"
    ], answer.follower.leg.holder.model


async def each_served(rig, count, number=0, **more):
    return [await served(rig, turn(each, number, **more)) for each in range(count)]


async def test_new_conversations_follow_the_weights_and_are_counted_by_version(make_rig):
    rig = make_rig({"v1": 3, "v2": 1})
    counts = Counter(await each_served(rig, 400))
    assert counts.keys() == {("v1", "v1"), ("v2", "v2")}
    assert 75 < counts["v2", "v2"] < 125
    labels = {"requested": "chat", "target": "v2", "version": "v2"}
    assert rig.metric("version_requests_total", **labels, reason="weight") == counts["v2", "v2"]
    assert rig.metric("version_response_seconds_count", **labels) == counts["v2", "v2"]
    assert rig.metric("version_responses_total", **labels, status="2xx") == counts["v2", "v2"]
    assert rig.metric("version_tokens_total", **labels, count="prompt") > counts["v2", "v2"]
    assert not rig.metric("removed_transfer_params_total")


async def test_each_version_has_its_own_token_ids_and_the_other_has_none(make_rig, models):
    rig = make_rig()
    for number in range(12):
        request = await rig.parts.reader.read_at_leisure(
            CHAT, json.dumps(turn(number, model="both")).encode(), 60
        )
        model = request.choice.version.model
        for endpoint in rig.endpoints:
            reading = request.tokens.as_read_by(endpoint.holders[0].slot)
            assert (reading is not None) == (endpoint.model is model)
        assert (
            request.tokens.prompts[0].tokens.tolist() == model.read(request.body).prompts[0].tokens.tolist()
        )
    assert Counter(version for _, version in await each_served(rig, 300, model="both"))["v2"] in range(
        75, 125
    )


@pytest.mark.parametrize("later", [{"v1": 1, "v2": 9}, {"v1": 0, "v2": 1}])
async def test_a_reload_moves_only_new_conversations(make_rig, later):
    rig = make_rig({"v1": 9, "v2": 1})
    before = await each_served(rig, 60)
    reload(rig, later)
    assert await each_served(rig, 60, 1) == before
    # The same opening is a new conversation, and does not take the older one along.
    again = await each_served(rig, 60)
    assert again.count(("v1", "v1")) <= 12 * later["v1"]
    assert await each_served(rig, 60, 1, answer="It is not.") == again
    assert await each_served(rig, 60, 2) == before


async def test_a_named_session_stays_whatever_its_messages(make_rig):
    rig, headers = make_rig({"v1": 1}), {"x-session-id": "mine"}
    await served(rig, turn(1), headers=headers)
    reload(rig, {"v1": 0, "v2": 1})
    assert await served(rig, turn(2), headers=headers) == ("v1", "v1")


async def test_a_target_that_is_taken_out_loses_its_conversations_at_once(make_rig):
    rig = make_rig({"v2": 1})
    await each_served(rig, 5)
    reload(rig, {"v1": 1})
    assert await each_served(rig, 5, 1) == [("v1", "v1")] * 5
    assert (
        rig.metric("version_requests_total", requested="chat", target="v1", version="v1", reason="moved") == 5
    )


async def test_another_replica_chooses_alike_and_new_weights_change_few_choices(make_rig):
    first = await each_served(make_rig({"v1": 9, "v2": 1}), 100)
    assert await each_served(make_rig({"v2": 1, "v1": 9}), 100, 3) == first
    wider = await each_served(make_rig({"v1": 7, "v2": 3}), 100, 3)
    assert {(old, new) for (old, _), (new, _) in zip(first, wider, strict=True) if old != new} == {
        ("v1", "v2")
    }


@pytest.mark.parametrize("weights", [None, {"v1": 1, "v2": 9}])
async def test_conversations_from_before_the_rollout_stay(make_rig, models, weights):
    rig = make_rig(engines=(OLD, OLD))
    await each_served(rig, 30, model="both")
    rig.sync([*(each.spec for each in rig.endpoints), EndpointSpec("engine:3", None)])
    rig.endpoints[2].set_names([ServedName(each) for each in NEW], models["v2"])
    if weights:
        reload(rig, weights, "both")
    assert {version for _, version in await each_served(rig, 30, 1, model="both")} == {"v1"}
    assert {version for _, version in await each_served(rig, 30, model="both")} == {"v1", "v2"}


@pytest.mark.parametrize("model", ["chat", "both"])
@pytest.mark.parametrize("state", [State.DOWN, State.UNREADY, State.SILENT])
async def test_a_version_with_no_healthy_engine_gives_its_conversations_up_once(make_rig, model, state):
    rig = make_rig({"v1": 1, "v2": 1})
    assert {version for _, version in await each_served(rig, 20, model=model)} == {"v1", "v2"}
    rig.endpoints[2].checked(state)
    assert {version for _, version in await each_served(rig, 20, 1, model=model)} == {"v1"}
    rig.endpoints[2].checked(State.HEALTHY)
    assert {version for _, version in await each_served(rig, 20, 2, model=model)} == {"v1"}


async def test_a_target_with_no_weight_is_no_fallback(make_rig):
    rig = make_rig({"v1": 0, "v2": 1})
    rig.endpoints[2].checked(State.DOWN)
    with pytest.raises(Refused, match="No endpoint"):
        await served(rig, turn(1))


async def test_a_target_that_no_engine_lists_gets_nothing_and_is_named(make_rig):
    rig = make_rig({"v1": 1, "typo": 99})
    assert set(await each_served(rig, 10)) == {("v1", "v1")}
    assert rig.fleet.catalog.unserved_targets() == ["chat is rewritten to typo, which no endpoint lists"]


async def test_a_saturated_version_of_one_name_takes_no_new_conversations(make_rig, monkeypatch):
    rig = make_rig()
    monkeypatch.setattr(rig.fleet.queue, "saturation", lambda holders, now: holders[0].model == "v2")
    assert set(await each_served(rig, 20, model="both")) == {("both", "v1")}


async def test_a_target_may_be_an_adapter_and_a_rule_may_be_for_any_name(make_rig):
    rig = make_rig()
    reload(rig, {"old-lora": 1}, "*")
    answer = await rig.route(turn(1, model="made up"), CHAT)
    assert (json.loads(answer.body)["model"], answer.follower.leg.adapter) == ("old-lora", "old-lora")
    assert (
        rig.metric("version_requests_total", requested="*", target="old-lora", version="v1", reason="weight")
        == 1
    )


@pytest.mark.parametrize("path", [CHAT, "/v1/rerank"])
@pytest.mark.parametrize("padding", [0, 60_000])
@pytest.mark.parametrize("backlog_seconds", [0, 16])
async def test_only_the_name_changes_also_in_a_body_that_is_not_scored(
    make_rig, path, padding, backlog_seconds
):
    sent = b'{ "n":1.0 , "model" : "chat",\n"messages":[{"role":"user","content":"\\u00e9 model"}]%b}' % (
        b" " * padding
    )
    answer = await make_rig({"v2": 1}).route(sent, path, backlog_seconds=backlog_seconds)
    assert (answer.body, answer.targets) == (sent.replace(b"chat", b"v2"), ("engine:3",))
    assert answer.follower.leg.is_scored == (path == CHAT and not backlog_seconds)


@pytest.mark.parametrize(
    "headers",
    [
        b'Content-Disposition: form-data; name="model"',
        b"content-disposition:form-data;name=model\r\nContent-Type: text/plain",
        b'Content-Type: text/plain; charset=utf-8\r\nContent-Disposition: form-data; name="model"',
    ],
)
async def test_only_the_name_changes_in_a_form(make_rig, headers):
    def form(name):
        audio = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nchat\r\n\xff'
        parts = (
            b'Content-Disposition: form-data; name="file"; filename="model"\r\n\r\n' + audio,
            headers + b"\r\n\r\n" + name,
            b'Content-Disposition: form-data; name="prompt"\r\n\r\nchat',
        )
        return b"".join(b"--a+b\r\n%b\r\n" % part for part in parts) + b"--a+b--\r\n"

    kind = 'multipart/form-data; boundary="a+b"'
    answer = await make_rig({"v2": 1}).route(
        form(b"chat"), "/v1/audio/transcriptions", {"content-type": kind}
    )
    assert (answer.body, answer.targets) == (form(b"v2"), ("engine:3",))
    assert model_in_form(kind, answer.body) == "v2"


async def test_a_body_that_cannot_be_rewritten_is_refused(make_rig):
    rig = make_rig({"v2": 1})
    assert rig.parts.steering.needs_every_body()
    for start in (b"", b'{"model": "chat", "mess'):
        with pytest.raises(Refused, match="Try again"):
            await rig.route(start, CHAT, is_unread=True)
    assert (await rig.route(b'{"model": "v2", "mess', CHAT, is_unread=True)).targets == ("engine:3",)
    with pytest.raises(Refused, match="too many keys"):
        await rig.route(b'{"model": "chat"%b}' % (b',"a":1' * 500_001), CHAT)


@pytest.mark.parametrize(("holder", "model"), [(0, "v1"), (1, "old-lora"), (2, "v2")])
async def test_a_stored_response_is_continued_by_the_model_that_gave_it(make_rig, holder, model):
    rig = make_rig({"v1": 1, "old-lora": 0, "v2": 1})

    async def find(*_):
        return rig.endpoints[holder], model

    rig.parts.steering.route.__self__.stored._find = find
    for text in "abcd":
        answer = await rig.route(
            {"model": "chat", "input": text, "previous_response_id": "r1"}, "/v1/responses"
        )
        assert (json.loads(answer.body)["model"], answer.targets) == (model, (f"engine:{holder + 1}",))


async def test_shadow_mode_rewrites_nothing(make_rig):
    rig = make_rig()
    reload(rig, {"v2": 1}, "v1", shadow=True)
    head = Head(CHAT, {}, "POST", 1, True, SHIPPED_ENVOY)
    upload = Upload(head, json.dumps(turn(1, model="v1")).encode(), time.monotonic())
    answer = await rig.parts.watching.route(upload, None)
    assert (answer.body, answer.targets) == (None, ())
    assert answer.follower.summary.endpoint != "engine:3"


async def test_shadow_mode_predicts_no_hit_for_a_version_whose_ids_it_has_not_made(make_rig):
    rig = make_rig(engines=(OLD, NEW))
    for endpoint in rig.endpoints:
        rig.fleet.router.set_estimated(endpoint.holders[0], False)
    head = Head(CHAT, {}, "POST", 1, True, SHIPPED_ENVOY)
    upload = Upload(head, json.dumps(turn(1, model="both")).encode(), time.monotonic())
    watched = (await rig.parts.watching.route(upload, None)).follower
    (other,) = (each for each in rig.endpoints if each.address != watched.summary.endpoint)
    watched.served_by(other.target, time.monotonic())
    watched.end(time.monotonic())
    rig.fleet.router.expire(time.monotonic() + 3600)
    assert not rig.fleet.router.running(other.holders[0]) and not other.audits._unseen


@pytest.mark.parametrize(("target", "is_safe"), [("v1", True), ("v1:old-lora", False)])
async def test_with_no_pick_sglang_gets_no_name_that_it_would_answer_with_another_model(
    make_rig, target, is_safe
):
    rig = make_rig({target: 1}, engines=(OLD,), kind="sglang")
    assert rig.fleet.catalog.may_answer_for_another(rig.endpoints[0]) != is_safe
