import random

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from scorer import Reason, Unscorable
from scorer.prompts import Model, ModelSettings
from scorer.prompts.tokenizer.encoder import Encoder
from tests.scorer.prompts.small_models import awkward_text, body, ids, user


@pytest.fixture(scope="module", params=["mistral-v3", "mistral-v7"])
def family(request):
    return request.param


def test_pieces_give_the_librarys_ids(family_folder, family_model, monkeypatch):
    monkeypatch.setattr(Encoder, "long_piece", 1)
    (path,) = (*family_folder.glob("tekken.json"), *family_folder.glob("tokenizer.model.*"))
    library, rng = MistralTokenizer.from_file(path).instruct_tokenizer.tokenizer, random.Random(0)
    for _ in range(300):
        text = awkward_text(rng) + rng.choice(["", "a ", " "])
        assert ids(family_model, "completions", prompt=text or " ") == library.encode(
            text or " ", True, False
        )


def test_an_image_is_marked_and_never_opened(family, family_model):
    if family == "mistral-v7":
        with pytest.raises(Unscorable) as raised:
            ids(family_model, messages=[user([{"type": "image_url", "image_url": {"url": "no such file"}}])])
        assert raised.value.reason is Reason.TEMPLATE_ERROR
        return
    parts = [
        {"type": "text", "text": "What is it?"},
        {"type": "image_url", "image_url": {"url": "no such file"}},
    ]
    (prompt,) = family_model.read(body(messages=[user(parts)])).prompts
    (item,) = prompt.media
    # The library moves a message's only image before its text.
    assert [family_model.decode(run) for run in (prompt.tokens, item.following)] == [
        "<s>[INST]",
        "What is it?[/INST]",
    ]


def test_the_deadline_ends_a_long_chat(family_model):
    polls = iter(range(100, -1, -1))
    with pytest.raises(Unscorable) as raised:
        family_model.read(body(messages=[user("hi")] * 10_000), keep_going=lambda: next(polls) > 0)
    assert raised.value.reason is Reason.DEADLINE


def test_engine_mode_learns_to_shorten_call_ids_from_an_engines_answer(family_model):
    call = {
        "id": "call_0123456789abcdef",
        "type": "function",
        "function": {"name": "tide", "arguments": "{}"},
    }
    result = {"role": "tool", "tool_call_id": call["id"], "content": "14:05"}
    sent = body(messages=[user("U"), {"role": "assistant", "content": None, "tool_calls": [call]}, result])
    remote = Model.load(ModelSettings(name="no files", tokenize="engine"))
    assert remote.engine_query(sent)["messages"][2]["tool_call_id"] == call["id"]
    remote.adopt({"plain": family_model.probe_ids("plain")})
    _, asking, answering = remote.engine_query(sent)["messages"]
    assert (asking["tool_calls"][0]["id"], answering["tool_call_id"]) == ("789abcdef", "789abcdef")
