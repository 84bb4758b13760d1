"""The rules that vLLM 0.36 changed. The expected prompts follow from its source."""

import json

import pytest

from tests.scorer.prompts.small_models import load, text


@pytest.mark.parametrize(
    ("version", "side", "keep", "expected"),
    [
        ("0.35.0", "left", 3, "def"),
        ("0.36.0", "left", 3, "<s>ef"),
        ("0.36.0", "left", 1, "<s>"),
        ("0.36.0", "right", 3, "<s>qb"),
    ],
)
def test_truncation_with_a_side_keeps_bos(folder, version, side, keep, expected):
    model = load(folder)
    model.adopt({}, version)
    assert (
        text(model, "completions", prompt="qbqdef", truncate_prompt_tokens=keep, truncation_side=side)
        == expected
    )


def test_custom_tools(folder):
    template = "{{ [tools, messages[-1].tool_calls] | tojson }}"
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a+"}
    tool = {"type": "custom", "name": "say", "description": "Says.", "format": grammar}
    tools = [tool, {"type": "namespace", "name": "crew", "description": "", "tools": [tool]}]
    call = {"type": "custom_tool_call", "call_id": "1", "name": "say", "namespace": "crew", "input": "a"}

    def shown(version):
        model = load(folder, chat_template=template)
        model.adopt({}, version)
        printed = text(model, "responses", input=[{"role": "user", "content": "U"}, call], tools=tools)
        functions, calls = (
            [each["function"] for each in part] for part in json.loads(printed.removeprefix("<s>"))
        )
        described = (
            functions[0]["description"],
            functions[0]["parameters"]["properties"]["input"]["description"],
        )
        return [each["name"] for each in functions + calls], *described

    assert shown("0.35.0") == (["say", "say"], "Says.", "The freeform text payload for this tool.")
    assert shown("0.36.0") == (
        ["say", "crew__say", "crew__say"],
        "Says.\n\nThe `input` argument must match this regex grammar:\na+",
        "The text payload for this tool.",
    )
