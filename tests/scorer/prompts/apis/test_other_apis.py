"""Each body must give the ids of the chat that vLLM turns it into."""

import pytest

from tests.scorer.prompts.small_models import body, ids, load, text, user

ECHO = (
    "{{ (tools or none) | tojson(sort_keys=true) }}{{ messages | tojson(sort_keys=true) }}"
    "{{ add_generation_prompt }} {{ reasoning_effort }}{# content #}"
)
SCHEMA = {"properties": {}, "type": "object"}


@pytest.fixture
def model(folder):
    return load(folder, chat_template=ECHO)


def call(name, arguments):
    return {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **more):
    return {"type": "function", "function": {"name": name, **more}}


def test_responses(model):
    said = [{"type": "output_text", "text": "first"}, {"type": "output_text", "text": "unused"}]
    sent = {
        "instructions": "be brief",
        "reasoning": {"effort": "low"},
        "input": [
            user([{"type": "input_text", "text": "hi"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "message", "role": "assistant", "content": said},
            {"type": "function_call", "call_id": "c", "namespace": "sea", "name": "tide", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "high"},
            {"role": "assistant", "content": "one"},
            {"role": "assistant", "content": "two"},
            {"type": "custom_tool_call", "call_id": "c", "name": "shell", "input": "ls"},
        ],
        "tools": [
            {"type": "web_search"},
            {"type": "function", "name": "wind", "strict": True},
            {"type": "namespace", "name": "sea", "tools": [{"type": "function", "name": "tide"}]},
        ],
    }
    messages = [
        {"role": "system", "content": "be brief"},
        user("hi"),
        {"role": "assistant", "content": "first", "reasoning": "hm", "tool_calls": [call("sea__tide", "{}")]},
        {"role": "tool", "tool_call_id": "c", "content": "high"},
        {"role": "assistant", "content": "one"},
        {"role": "assistant", "content": "two", "tool_calls": [call("shell", '{"input": "ls"}')]},
    ]
    tools = [tool("wind", strict=True), tool("sea__tide")]
    chat = text(model, messages=messages, tools=tools, reasoning_effort="low")
    assert text(model, "responses", **sent) == f"<s>{chat}"


def test_an_unfinished_response_is_continued(model):
    item = {"type": "message", "role": "assistant", "status": "incomplete", "content": "so far"}
    assert text(model, "responses", input=[user("hi"), item]).endswith("so far")


def test_anthropic_messages(model):
    def blocks(*texts):
        return [{"type": "text", "text": each} for each in texts]

    thinking = {"type": "thinking", "thinking": "hm"}
    use = {"type": "tool_use", "id": "c", "name": "tide", "input": {"a": 1}}
    sent = {
        "system": blocks("x-anthropic-billing-header: 1", "be ", "brief"),
        "output_config": {"effort": "high"},
        "messages": [
            user("hi"),
            {"role": "assistant", "content": [thinking, {"type": "redacted_thinking"}, use]},
            user(
                [*blocks("thanks"), {"type": "tool_result", "tool_use_id": "c", "content": blocks("a", "b")}]
            ),
            {
                "role": "system",
                "content": [{"type": "tool_removal", "tool": {"name": "old"}}, *blocks("late")],
            },
        ],
        "tools": [{"name": "tide", "input_schema": {"properties": {}}}, {"name": "old", "input_schema": {}}],
    }
    messages = [
        {"role": "system", "content": "be brief"},
        user("hi"),
        {"role": "assistant", "reasoning": "hm", "tool_calls": [call("tide", '{"a": 1}')]},
        {"role": "tool", "tool_call_id": "c", "content": "a\nb"},
        user("thanks"),
        {"role": "system", "content": "late"},
    ]
    chat = text(model, messages=messages, tools=[tool("tide", parameters=SCHEMA)], reasoning_effort="high")
    assert text(model, "messages", **sent) == chat


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("", "a|b|c|"),
        ("{{ raise_exception('no') if m.role == 'system' and not loop.first }}", "ac|b|"),
        # vLLM's trial has no special tokens, so this fails it too.
        ("{{ (bos_token + '')[:0] }}", "ac|b|"),
    ],
)
def test_a_late_system_message_moves_only_if_the_template_refuses_it(folder, check, expected):
    model = load(folder, chat_template="{% for m in messages %}" + check + "{{ m.content }}|{% endfor %}")
    assert (
        text(model, "messages", system="a", messages=[user("b"), {"role": "system", "content": "c"}])
        == expected
    )


@pytest.mark.parametrize(
    ("template", "setting", "expected"),
    [
        ("{{ reasoning_effort }}", "auto", "none"),
        ("{{ 'low' if reasoning_effort == 'low' else 'high' }}", "auto", "low"),
        ("{{ reasoning_effort }}", "low", "low"),
    ],
)
def test_disabled_thinking_gets_an_effort_that_the_template_knows(folder, template, setting, expected):
    model = load(folder, chat_template=template, anthropic_disabled_thinking_effort=setting)
    assert text(model, "messages", messages=[user("hi")], thinking={"type": "disabled"}) == expected


def test_embeddings(model):
    def prompts(**fields):
        return [prompt.tokens.tolist() for prompt in model.read(body("embeddings", **fields)).prompts]

    plain = ids(model, "completions", prompt="hi")
    chat = ids(model, messages=[user("hi")], add_generation_prompt=False)
    assert prompts(input="hi") == prompts(input=plain) == [plain]
    assert prompts(input=["hi", "hi"]) == prompts(input=[plain, plain]) == [plain, plain]
    assert prompts(messages=[user("hi")]) == prompts(input=[user("hi")]) == [chat]
    assert prompts(messages=[[user("hi")], [user("hi")]]) == [chat, chat]
