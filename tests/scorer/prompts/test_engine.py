import json

import pytest

from scorer.prompts import Model, ModelSettings
from scorer.request import Reason, Unscorable
from tests.recordings import model_for, records
from tests.scorer.prompts.small_models import body, ids, user

TOKENIZE_FIELDS = {
    *("prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_special_tokens", "add_generation_prompt", "continue_final_message"),
}


@pytest.fixture
def remote():
    return Model.load(ModelSettings(name="no such tokenizer", tokenize="engine", max_model_len=1024))


@pytest.mark.parametrize("scenario", ["tools", "tools-message-shapes", "other-apis-tools", "completions"])
def test_the_query_asks_for_the_recorded_prompt(remote, scenario):
    meta, *rest = records(scenario)
    engine = model_for(meta)
    for record in (record for record in rest if record["kind"] == "request"):
        sent = body(record["path"].removeprefix("/v1/"), **record["body"])
        if remote.needs_engine(sent):
            query = remote.engine_query(sent)
            assert query.keys() <= TOKENIZE_FIELDS
            assert '"input_text"' not in json.dumps(query)
            answer = ids(engine, "completions" if "prompt" in query else "chat/completions", **query)
            request = remote.read_ids(sent, answer)
        else:
            request = remote.read(sent)
        assert request.prompts[0].tokens.tolist() == record["prompt_token_ids"], record.get("note")


def test_who_needs_the_engine(remote, model):
    assert remote.needs_engine(body("completions", prompt="hi"))
    assert not remote.needs_engine(body("completions", prompt=[1, 2]))
    assert not remote.needs_engine(body("completions", prompt=None))
    assert not model.needs_engine(body("completions", prompt="hi"))
    assert (remote.probes(), remote.adopt({}), remote.decode([1, 2])) == ({}, [], "[1][2]")


def test_media_is_never_sent_to_the_engine(remote):
    picture = user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}])
    sent = body(messages=[user("hi"), picture, user("more")])
    query = remote.engine_query(sent)
    assert (query["messages"], query["add_generation_prompt"]) == ([user("hi")], False)
    (prompt,) = remote.read_ids(sent, [5, 6]).prompts
    assert prompt.tokens.tolist() == [5, 6]
    assert prompt.unknown_tokens > 0
    with pytest.raises(Unscorable, match="first message"):
        remote.engine_query(body(messages=[picture]))


def test_only_the_first_of_a_list_is_asked_about(remote):
    sent = body("completions", prompt=["one", "the second"])
    assert remote.engine_query(sent)["prompt"] == "one"
    prompts = remote.read_ids(sent, [5]).prompts
    assert [(prompt.tokens.tolist(), prompt.unknown_tokens) for prompt in prompts] == [([5], 0), ([], 3)]


@pytest.mark.parametrize("answer", [None, ["a"], [-1], [1.5]])
def test_a_bad_answer_is_the_engines_fault(remote, answer):
    with pytest.raises(Unscorable) as raised:
        remote.read_ids(body("completions", prompt="hi"), answer)
    assert raised.value.reason is Reason.ENGINE_TOKENIZE


def test_a_late_system_message_needs_the_template_or_the_render_route(remote):
    messages = [user("U"), {"role": "system", "content": "S"}, user("V")]
    sent = body("messages", messages=messages, max_tokens=3)
    assert remote.needs_engine(sent) and remote.suits_render_route(sent)
    with pytest.raises(Unscorable, match="where system messages go"):
        remote.engine_query(sent)
    told = Model.load(ModelSettings(name="no files", tokenize="engine", chat_template="{{ messages }}"))
    assert told.engine_query(sent)["messages"] == messages
