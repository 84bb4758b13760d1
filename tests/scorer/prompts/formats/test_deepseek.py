import random

import pytest
from tokenizers import Tokenizer

from scorer.prompts import Model, ModelSettings
from scorer.prompts.tokenizer.encoder import Encoder
from tests.scorer.prompts.small_models import awkward_text, body, ids, text, user

IMAGE = {"type": "image_url", "image_url": {"url": "https://example.org/a.png"}}


@pytest.fixture(scope="module")
def family():
    return "deepseek-v4"


@pytest.fixture(scope="module")
def fresh(family_folder):
    return Tokenizer.from_file(str(family_folder / "tokenizer.json")).compile()


def test_pieces_give_the_ids_of_a_fresh_encode(family_model, fresh, monkeypatch):
    monkeypatch.setattr(Encoder, "shortest_piece", 1)
    monkeypatch.setattr(Encoder, "long_piece", 1)
    rng, tokens = random.Random(0), ["<｜User｜>", "<｜Assistant｜>", "<think>", "｜DSML｜", "潮 ", "-a "]
    for _ in range(500):
        prompt = "".join(awkward_text(rng, 5) + rng.choice(tokens) for _ in range(4))
        assert ids(family_model, "completions", prompt=prompt) == fresh.encode(prompt).ids, prompt


@pytest.mark.parametrize("sentence", ["The tide turns at noon. ", "潮汐表显示下午两点五分涨潮。"])
def test_all_the_text_before_an_image_is_known(family_model, sentence):
    system = {"role": "system", "content": sentence * (20_000 // len(sentence))}
    (prompt,) = family_model.read(body(messages=[system, user([IMAGE])])).prompts
    assert family_model.decode(prompt.tokens).endswith(f"{system['content']}<｜User｜>")
    assert [family_model.decode(item.following) for item in prompt.media] == ["<｜Assistant｜><think>"]


def test_a_chat_of_over_a_million_characters_is_known_whole(family_model):
    long = "The tide turns at noon. " * 50_000
    (prompt,) = family_model.read(body(messages=[user(long)])).prompts
    assert prompt.unknown_tokens == 0
    assert family_model.decode(prompt.tokens).endswith(f"<｜User｜>{long}<｜Assistant｜><think>")


def test_engine_mode_gives_reasoning_the_name_that_tokenize_reads(family_model):
    call = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    messages = [user("U"), {"role": "assistant", "reasoning_content": "R", "tool_calls": [call]}]
    query = Model.load(ModelSettings(name="no files", tokenize="engine")).engine_query(
        body(messages=messages)
    )
    assert query["messages"][1] == {"role": "assistant", "reasoning": "R", "tool_calls": [call]}
    assert "<think>R</think>" in text(family_model, **query)
