import json

import pytest

from extproc.engines.body import members
from scorer.estimates.leading import conversation_of, first_answer_of, leading_fields

SYSTEM = {"role": "system", "content": "Be brief. " * 500}
QUESTION = {"role": "user", "content": "Why is the sky blue?"}
LATER = [{"role": "assistant", "content": "Scattering."}, {"role": "user", "content": "And at dusk?"}]
PART = {"type": "text", "text": "Fix the build."}
MARKED = {"cache_control": {"type": "ephemeral"}}

TURNS = {
    "chat": ({"messages": [SYSTEM, QUESTION]}, {"messages": [SYSTEM, QUESTION, *LATER * 9], "seed": 3}),
    "Anthropic, whose cache mark moves": (
        {"system": [PART], "messages": [{"role": "user", "content": [PART | MARKED]}]},
        {"system": [PART | MARKED], "messages": [{"role": "user", "content": [PART]}, *LATER]},
    ),
    "Responses": ({"input": [QUESTION]}, {"input": [QUESTION, {"type": "function_call"}, QUESTION]}),
    "a text that is later a part": (
        {"messages": [{"role": "user", "content": [PART | MARKED]}]},
        {"messages": [{"role": "user", "content": PART["text"]}, *LATER]},
    ),
    "a text that is later a message": ({"input": QUESTION["content"]}, {"input": [QUESTION, *LATER]}),
    "a greeting first": ({"messages": [LATER[0], QUESTION]}, {"messages": [LATER[0], QUESTION, *LATER]}),
    "completion": ({"prompt": "once " * 300}, {"prompt": "once " * 300 + "more"}),
}


def name_of(fields):
    name = conversation_of(fields)
    assert name == conversation_of(leading_fields(members(json.dumps(fields, indent=1).encode())))
    return name


@pytest.mark.parametrize(("first", "later"), TURNS.values(), ids=TURNS)
def test_all_turns_have_one_name_parsed_or_not(first, later):
    assert name_of(first) == name_of(later) is not None


def test_a_name_is_the_same_in_every_process():
    assert name_of({"model": "chat", "messages": [QUESTION]}) == 6336502940249708484


def test_the_first_answer_tells_apart_conversations_that_open_alike():
    other = {"role": "assistant", "content": "It is not."}
    turns = ([], LATER, LATER * 3, [other, QUESTION])
    first, second, fourth, its_own = (first_answer_of({"messages": [QUESTION, *each]}) for each in turns)
    assert first is None is not second
    assert second == fourth != its_own


def test_other_conversations_salts_and_models_have_other_names():
    chat = {"messages": [SYSTEM, QUESTION]}

    def image(url):
        return {"messages": [{"role": "user", "content": [{"image_url": {"url": url}}, PART]}]}

    others = [
        {"messages": [SYSTEM, LATER[1]]},
        *({"messages": [SYSTEM, LATER[0], each]} for each in (QUESTION, LATER[1])),
        {"messages": [SYSTEM, QUESTION, LATER[1]]},
        *(chat | {key: value} for key in ("cache_salt", "model", "extra_key", "system") for value in "ab"),
        *map(image, ("data:one", "data:two")),
    ]
    assert len({name_of(each) for each in (chat, *others)}) == len(others) + 1


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[1]",
        b"{}",
        b'{"messages": [1, null]}',
        b'{"messages": {}}',
        b'{"prompt": [1]}',
        b'{"prompt": "\xff"}',
        b'{"messages": ' + b"[" * 100000,
        b'{"prompt": "%b"}' % (b"a" * (5 << 20)),
    ],
    ids=range(9),
)
def test_a_body_with_no_readable_prompt_has_no_name(body):
    assert conversation_of(leading_fields(members(body) or {})) is None
