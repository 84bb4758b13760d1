import json
import re

import pytest

from scorer.prompts import Model, ModelError, ModelSettings
from scorer.request import Reason, Unscorable
from tests.scorer.prompts.small_models import (
    CHATML,
    GEMMA,
    LLAMA3,
    body,
    ids,
    load,
    text,
    user,
    write_tokenizer,
)

HI = [user("hi")]
BOS = 1
TOOL = {"type": "function", "function": {"name": "tide"}}
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}


def words(content):
    return {"type": "text", "text": content}


def reason(model, api="chat/completions", **fields):
    with pytest.raises(Unscorable) as raised:
        model.read(body(api, **fields))
    return raised.value.reason


@pytest.mark.parametrize(("kind", "template"), [("llama", LLAMA3), ("gemma", GEMMA)], ids=["llama", "gemma"])
def test_one_bos_on_chat_and_on_completions(tmp_path, kind, template):
    model = load(write_tokenizer(tmp_path, kind, chat_template=template))
    for _ in range(2):
        assert ids(model, messages=HI).count(BOS) == 1
        assert ids(model, "completions", prompt="hi").count(BOS) == 1
        assert ids(model, "completions", prompt="hi", add_special_tokens=False).count(BOS) == 0
        # vLLM doubles it on these, so we must too.
        assert ids(model, messages=HI, add_special_tokens=True)[:2] == [BOS, BOS]
        assert ids(model, "responses", input="hi")[:2] == [BOS, BOS]


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        (
            "chat/completions",
            {},
            {"samples": 1, "max_output_tokens": None, "reads_cache": True, "salt": None},
        ),
        ("chat/completions", {}, {"reports_usage": True, "reannounces": False}),
        ("chat/completions", {"n": "3", "cache_salt": "s"}, {"samples": 3, "salt": "s"}),
        ("chat/completions", {"max_tokens": 1, "max_completion_tokens": 2}, {"max_output_tokens": 2}),
        ("chat/completions", {"stream": True}, {"reports_usage": False}),
        (
            "chat/completions",
            {"stream": True, "stream_options": {"include_usage": True}},
            {"reports_usage": True},
        ),
        ("chat/completions", {"echo": True}, {"reads_cache": False}),
        ("chat/completions", {"echo": True, "top_logprobs": None}, {"reads_cache": True}),
        ("chat/completions", {"prompt_logprobs": 0}, {"reads_cache": False}),
        ("chat/completions", {"vllm_xargs": {"kv_cache_report_mode": "full"}}, {"reannounces": True}),
        ("completions", {"echo": True}, {"reads_cache": True, "max_output_tokens": 16}),
        ("completions", {"echo": True, "logprobs": 0}, {"reads_cache": False}),
        (
            "responses",
            {"stream": True, "max_output_tokens": 5},
            {"reports_usage": True, "max_output_tokens": 5},
        ),
        ("responses", {"background": True, "cache_salt": "s"}, {"reports_usage": False, "salt": "s"}),
        ("messages", {"stream": True, "max_tokens": 5}, {"reports_usage": True, "max_output_tokens": 5}),
        ("embeddings", {"cache_salt": "s"}, {"reports_usage": False, "max_output_tokens": 0, "salt": "s"}),
    ],
)
def test_request_fields(model, api, fields, expected):
    request = model.read(body(api, messages=HI, prompt="hi", input="hi", **fields), adapter="north")
    assert (request.model, request.adapter) == ("small", "north")
    assert {key: getattr(request, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        ("chat/completions", {"messages": []}, Reason.BAD_REQUEST),
        ("chat/completions", {"messages": [user("\ud800")]}, Reason.BAD_REQUEST),
        ("chat/completions", {"messages": [user([{"type": "smell"}])]}, Reason.BAD_REQUEST),
        ("chat/completions", {"messages": HI, "cache_salt": "a/b"}, Reason.BAD_REQUEST),
        ("chat/completions", {"messages": HI, "cache_salt": "\ud800"}, Reason.BAD_REQUEST),
        ("chat/completions", {"messages": HI, "continue_final_message": True}, Reason.BAD_REQUEST),
        ("chat/completions", {"messages": HI, "chat_template": "x"}, Reason.UNTRUSTED_TEMPLATE),
        (
            "responses",
            {"input": "a", "chat_template_kwargs": {"chat_template": "x"}},
            Reason.UNTRUSTED_TEMPLATE,
        ),
        ("chat/completions", {"messages": HI * 100_001}, Reason.TOO_LARGE),
        ("chat/completions", {"messages": [user(["a"] * 210_000)]}, Reason.TOO_LARGE),
        ("completions", {"prompt": ["a"] * 5000}, Reason.TOO_LARGE),
        ("completions", {"prompt": ""}, Reason.BAD_REQUEST),
        ("completions", {"prompt": [1, 2.5]}, Reason.BAD_REQUEST),
        ("completions", {"prompt": [-1]}, Reason.BAD_REQUEST),
        ("completions", {"prompt": [[1], []]}, Reason.BAD_REQUEST),
        ("responses", {"input": "a", "previous_response_id": "r"}, Reason.SERVER_STATE),
    ],
)
def test_unscorable_requests_have_a_reason(model, api, fields, expected):
    assert reason(model, api, **fields) is expected


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        ("completions", {"truncate_prompt_tokens": 3}, "<s>ef"),
        ("completions", {"truncate_prompt_tokens": 3, "truncation_side": "left"}, "def"),
        ("completions", {"truncate_prompt_tokens": 3, "truncation_side": "right"}, "<s>qb"),
        ("completions", {"truncate_prompt_tokens": -1}, "<s>def"),
        ("completions", {"truncate_prompt_tokens": -1, "max_tokens": None}, "<s>qdef"),
        ("embeddings", {"truncate_prompt_tokens": -1}, "<s>qbqd"),
    ],
)
def test_truncation(model, api, fields, expected):
    model.max_model_len = 5
    assert text(model, api, prompt="qbqdef", input="qbqdef", **fields) == expected


def test_only_the_head_is_tokenized(folder, model):
    prompt = "the tide " * 500
    short = load(folder, max_prompt_chars=1000)
    first, second = short.read(body("completions", prompt=[prompt, prompt])).prompts
    assert first.tokens.tolist() == ids(model, "completions", prompt=prompt)[: len(first.tokens)]
    assert 990 < len(model.decode(first.tokens[1:])) <= 1000
    assert first.unknown_tokens == pytest.approx(3500 / 4, abs=5)
    assert second.tokens.tolist() == [BOS]
    # What is kept of a truncated prompt is its end, which was never read.
    (cut,) = short.read(body("completions", prompt=prompt, truncate_prompt_tokens=50)).prompts
    assert (cut.tokens.tolist(), cut.length) == ([BOS], 50)


def test_reading_stops_when_told_and_can_start_again(model):
    chat = body(messages=[user(f"the tide {number} " * 50) for number in range(50)])
    answers = iter([True] * 60)
    with pytest.raises(Unscorable) as raised:
        model.read(chat, keep_going=lambda: next(answers, False))
    assert raised.value.reason is Reason.DEADLINE
    assert model.decode(model.read(chat).prompts[0].tokens).count("<|im_start|>user") == 50


@pytest.mark.parametrize(
    ("template", "known"),
    [
        (GEMMA, "<s><start_of_turn>user\nthe tide<end_of_turn>\n<start_of_turn>user\nlook at this"),
        # Where content is a string, vLLM puts a message's media before its text.
        (CHATML, "<|im_start|>user\nthe tide<|im_end|>\n<|im_start|>user\n"),
    ],
    ids=["parts", "string"],
)
@pytest.mark.parametrize(
    "media", [IMAGE, {"input_audio": {"data": "AAAA"}}, {"image_url": None, "uuid": "u"}]
)
def test_credit_ends_at_the_first_media_item(folder, template, known, media):
    model = load(folder, chat_template=template.replace("part.type == 'image'", "part.type != 'text'"))
    messages = [user("the tide"), user([words("look at this"), media, words("and the rest"), IMAGE]), *HI]
    forwarded = {"prompt_token_ids": [1, 2, 3]}
    (prompt,) = model.read(body(messages=messages, kv_transfer_params=forwarded)).prompts
    assert model.decode(prompt.tokens) == known
    assert prompt.unknown_tokens > 0


def test_credit_ends_where_the_template_moves_media_to(folder):
    hoisting = (
        "the start {% for m in messages %}{% for p in m.content if p.type == 'image' %} image {% endfor %}"
        "{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    assert (
        text(load(folder, chat_template=hoisting), messages=[user([words("a b c "), IMAGE, IMAGE])])
        == "the start  "
    )


def test_template_variables_weakest_first(folder):
    shown = ("a", "b", "c", "reasoning_effort", "enable_thinking", "tools | length", "padding")
    template = " ".join("{{ " + each + " }}" for each in shown)
    defaults = {"a": 1, "b": 1, "c": 1, "tools": [], "enable_thinking": False, "padding": 1}
    model = load(
        folder,
        chat_template=template,
        default_chat_template_kwargs=defaults,
        exclude_tools_when_tool_choice_none=True,
        reasoning_effort_map={"xhigh": "max"},
    )
    kwargs = {"b": 2, "c": "auto", "reasoning_effort": "low"}
    assert text(model, messages=HI, chat_template_kwargs=kwargs, tools=[TOOL]) == "1 2 1 low False 1 "
    fields = {
        "chat_template_kwargs": kwargs,
        "tools": [TOOL],
        "tool_choice": "none",
        "reasoning_effort": "xhigh",
    }
    assert text(model, messages=HI, **fields) == "1 2 1 max True 0 "


def test_the_content_format_can_be_set(folder):
    template = "{{ messages[0].content }}"
    assert text(load(folder, chat_template=template), messages=HI) == "hi"
    model = load(folder, chat_template=template, chat_template_content_format="openai")
    assert text(model, messages=HI) == "[{'type': 'text', 'text': 'hi'}]"


def test_a_trusted_request_template_runs(folder):
    model = load(folder, trust_request_chat_template=True)
    assert text(model, messages=HI, chat_template="say {{ messages[0].content }}") == "say hi"
    assert text(model, messages=HI, chat_template_kwargs={"chat_template": "kwarg"}) == "kwarg"
    assert reason(model, messages=HI, chat_template="{% if") is Reason.TEMPLATE_ERROR
    assert reason(model, messages=HI, chat_template="{{ 1 / 0 }}") is Reason.TEMPLATE_ERROR


def test_where_templates_come_from(tmp_path):
    def rendered(**settings):
        model = load(tmp_path, **settings)
        return text(model, messages=HI), text(model, messages=HI, tools=[TOOL])

    named = [{"name": name, "template": f"config {name}"} for name in ("default", "tool_use", "rag")]
    write_tokenizer(tmp_path, chat_template=named)
    assert rendered() == ("config default", "config tool_use")
    assert rendered(chat_template="rag") == ("config rag", "config rag")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered() == ("file", "file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tool file")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert rendered() == ("processor", "tool file")
    assert rendered(chat_template=str(tmp_path / "chat_template.jinja")) == ("file", "file")


def test_a_model_with_no_template_serves_completions(tmp_path):
    model = load(write_tokenizer(tmp_path))
    assert text(model, "completions", prompt="the tide") == "<s>the tide"
    assert reason(model, messages=HI) is Reason.TEMPLATE_ERROR
    assert list(model.probes()) == ["awkward"]


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({}, {"chat_template": "{% if %}"}, "does not compile: line 1"),
        ({}, {"chat_template": "{{ a | nonesuch }}"}, "does not compile"),
        ({}, {"chat_template": "absent.jinja"}, "cannot read the chat template absent.jinja"),
        ({}, {"tokenizer": "/absent/folder"}, "/absent/folder is not a folder"),
        ({"tokenizer.json": None}, {}, "has no tokenizer.json"),
        ({"tokenizer.json": "{"}, {}, "tokenizer.json is not valid JSON"),
        ({"tokenizer.json": '{"model": {"vocab": {}, "type": "Odd"}}'}, {}, "do not make a tokenizer"),
    ],
)
def test_load_errors_name_the_cause(tmp_path, files, settings, message):
    write_tokenizer(tmp_path)
    for name, content in files.items():
        (tmp_path / name).unlink()
        if content is not None:
            (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=f"model small: .*{re.escape(message)}"):
        Model.load(ModelSettings(name="small", **{"tokenizer": str(tmp_path)} | settings))
