"""A model's sibling for SGLang: how it gets ready, when it asks the engine, and what it makes of options."""

import json
import threading

import pytest

from scorer.prompts import Model, ModelSettings, parse_body
from scorer.prompts.sglang.tokenizer import SglangVariants
from scorer.request import Reason, Unscorable
from tests.scorer.prompts.small_models import CHATML, body, ids, load, text, user, write_tokenizer

CHAT = {"messages": [user("the tide")]}


@pytest.fixture(scope="module")
def sglang(folder):
    return load(folder).for_engine("sglang")


def generate(**fields):
    return parse_body("/generate", json.dumps(fields).encode())


def reason(model, given, **options):
    with pytest.raises(Unscorable) as caught:
        model.read(given, **options)
    return caught.value.reason


def test_the_siblings_find_each_other(model):
    sibling = model.for_engine("sglang")
    assert (model.engine_kind, sibling.engine_kind) == ("vllm", "sglang")
    assert sibling.for_engine("sglang") is sibling
    assert sibling.for_engine("vllm") is sibling.for_engine("llama.cpp") is model
    assert reason(model, generate(text="a")) is Reason.UNKNOWN_PATH


def test_a_read_does_not_outwait_its_deadline_for_the_tokenizer(model, monkeypatch):
    may_build, build = threading.Event(), SglangVariants.encoder
    monkeypatch.setattr(SglangVariants, "encoder", lambda *given: may_build.wait() and build(*given))
    sibling, polls = model.for_engine("sglang"), iter([True] * 20)
    assert reason(sibling, body(**CHAT), keep_going=lambda: next(polls, False)) is Reason.DEADLINE
    may_build.set()
    assert ids(sibling, **CHAT)


def test_the_engine_is_asked_if_its_tokenizer_cannot_be_built(model, monkeypatch, caplog):
    monkeypatch.setattr(SglangVariants, "encoder", lambda *_: 1 / 0)
    sibling = model.for_engine("sglang")
    sibling.wait_until_ready()
    assert sibling.needs_engine(body(**CHAT)) and not model.needs_engine(body(**CHAT))
    assert "cannot be built" in caplog.text


@pytest.mark.parametrize("config", [{"model_type": "internvl_chat"}, {"model_type": "qwen4"}])
def test_the_engine_is_asked_where_it_renders_in_code(tmp_path, config):
    (write_tokenizer(tmp_path, chat_template=CHATML) / "config.json").write_text(json.dumps(config))
    sibling = load(tmp_path).for_engine("sglang")
    given = body(**CHAT, add_generation_prompt=False, reasoning_effort="low", cache_salt="s")
    assert sibling.needs_engine(given) and not sibling.suits_render_route(given)
    assert sibling.engine_query(given) == CHAT | {"reasoning_effort": "low"}
    request = sibling.read_ids(given, [4, 5])
    assert (request.prompts[0].tokens.tolist(), request.salt) == ([4, 5], "s")


def test_the_probes_tell_a_release_that_prints_tools_in_a_fixed_order(model):
    sibling = model.for_engine("sglang")
    new = {name: sibling.probe_ids(name) for name in sibling.probes()}
    probe = sibling.probes()["tools"]
    function = probe["tools"][0]["function"]
    fixed = {key: function.get(key, False) for key in ("description", "name", "parameters", "strict")}
    old = new | {"tools": ids(sibling, **probe | {"tools": [{"function": fixed}]})}
    for answers, printed in (
        (old, '{"description": null, "name": "f", "parameters": null, "strict": false}'),
        (new, '{"name": "f", "description": null, "parameters": null}'),
    ):
        assert sibling.adopt(answers) == []
        assert printed in text(sibling, **CHAT, tools=[{"function": {"name": "f"}}])


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_tokenize_none_loads_nothing_and_asks_nobody(kind):
    model = Model.load(ModelSettings(name="no/such-model", tokenize="none")).for_engine(kind)
    for given in (body(**CHAT), body("completions", prompt="a"), body("responses", input="a")):
        assert not model.needs_engine(given)
        assert reason(model, given) is Reason.NO_TOKENIZER
    assert model.probes() == {}
    assert ids(model, "completions", prompt=[4, 5]) == [4, 5]


@pytest.mark.parametrize(
    "name, listed, fields, adapter",
    [
        ("small:north", "north", {}, "north"),
        ("small: north ", None, {"lora_path": "south"}, "north"),
        ("alias:north", "north", {}, "north"),
        ("north", "north", {}, None),
        ("small", None, {"lora_path": ["south"]}, "south"),
    ],
)
def test_an_adapter_is_named_after_a_colon_or_by_lora_path(sglang, name, listed, fields, adapter):
    assert sglang.read(body(model=name, **CHAT, **fields), listed).adapter == adapter


def test_only_what_events_can_predict_is_audited(sglang):
    assert sglang.read(generate(text="a", stream=True)).reports_usage
    assert sglang.read(body(**CHAT, stream=True, stream_options={"include_usage": True})).reports_usage
    for given in (body(**CHAT, stream=True), body(**CHAT, extra_key="k"), generate(text=["a", "b"])):
        assert not sglang.read(given).reports_usage
        assert sglang.read(given).has_hidden_key is ("extra_key" in given.fields)


@pytest.mark.parametrize(
    "given, expected",
    [
        (generate(text=["a", "b"], cache_salt=["x", "y"]), Reason.ENGINE_TOKENIZE),
        (generate(text="a", image_data="a.png"), Reason.ENGINE_TOKENIZE),
        (generate(text="a", session_params={"id": "s"}), Reason.SERVER_STATE),
        (generate(text="a", cache_salt="s" * 2000), Reason.TOO_LARGE),
        (generate(sampling_params={}), Reason.BAD_REQUEST),
        (body(**CHAT, chat_template_kwargs={"chat_template": "x"}), Reason.UNTRUSTED_TEMPLATE),
    ],
)
def test_a_request_that_cannot_be_scored_has_its_reason(sglang, given, expected):
    assert reason(sglang, given) is expected
