import re
from datetime import date

import openai_harmony
import pytest

from scorer import Reason, Unscorable
from scorer.prompts import Model, ModelSettings
from scorer.prompts.formats.choice import choose_format
from scorer.prompts.tokenizer.files import ModelFiles
from tests.scorer.prompts.small_models import body, ids, text, user

FRENCH = [{"role": "system", "content": "Answer in French."}, user("U")]


@pytest.fixture(scope="module")
def family():
    return "gpt-oss"


@pytest.fixture
def oss(family_model):
    """The model, with what a test made it adopt undone afterwards."""
    own = {"plain": family_model.probe_ids("plain"), "multi_turn": family_model.probe_ids("multi_turn")}
    yield family_model
    assert family_model.adopt(own) == []


def probes_of_an_engine(model, change):
    chats = (name for name in model.probes() if name != "awkward")
    return {
        name: ids(model, "completions", prompt=change(model.decode(model.probe_ids(name)))) for name in chats
    }


def test_instructions_end_with_no_line_break(oss):
    assert text(oss, messages=FRENCH).endswith(
        "# Instructions\n\nAnswer in French.<|end|><|start|>user<|message|>U<|end|><|start|>assistant"
    )


def test_a_folder_with_only_the_tokenizer_is_recognised(family_folder):
    files = ModelFiles("folder", {"tokenizer.json": (family_folder / "tokenizer.json").read_bytes()})
    assert choose_format(ModelSettings(name="m"), files) == "harmony"


def test_the_date_is_todays_unless_it_is_pinned(oss, monkeypatch):
    monkeypatch.delenv("VLLM_SYSTEM_START_DATE", raising=False)
    before, prompt = date.today(), text(oss, messages=FRENCH)
    assert f"Current date: {before}\n" in prompt or f"Current date: {date.today()}\n" in prompt
    monkeypatch.setenv("VLLM_SYSTEM_START_DATE", "2020-02-02")
    assert "Current date: 2020-02-02\n" in text(oss, messages=FRENCH)


def test_follows_engines_whose_date_is_pinned(oss):
    assert (
        oss.adopt(probes_of_an_engine(oss, lambda prompt: re.sub(r"\d{4}-\d\d-\d\d", "2021-01-01", prompt)))
        == []
    )
    assert "Current date: 2021-01-01\n" in text(oss, messages=FRENCH)


def test_follows_engines_that_put_instructions_in_the_system_message(oss):
    def moved(prompt):
        found = re.search(r"# Instructions\n\n([^\n<]*)(\n\n)?", prompt)
        if found:
            prompt = prompt.replace(found[0], "").replace("<|start|>developer<|message|><|end|>", "")
            prompt = prompt.replace("OpenAI.\n", f"OpenAI.\n{found[1]}\n")
        return prompt

    assert oss.adopt(probes_of_an_engine(oss, moved)) == []
    assert "OpenAI.\nAnswer in French.\nKnowledge" in text(oss, messages=FRENCH)


@pytest.mark.parametrize("effort", ["low", "medium", "high"])
def test_engine_mode_sets_the_effort_that_tokenize_leaves_at_medium(oss, effort):
    remote = Model.load(ModelSettings(name="no files", tokenize="engine"))
    messages = [user("Reasoning: medium")]
    request = remote.read_ids(body(messages=messages, reasoning_effort=effort), ids(oss, messages=messages))
    assert request.prompts[0].tokens.tolist() == ids(oss, messages=messages, reasoning_effort=effort)


def test_engine_mode_learns_the_format_from_an_engines_answer(oss):
    remote = Model.load(ModelSettings(name="no files", tokenize="engine"))
    remote.adopt({"plain": oss.probe_ids("plain")})
    answer = {"type": "message", "role": "assistant", "content": "One moment."}
    call = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": "{}"}
    fields = {"input": [user("U"), answer, call]}
    assert ids(oss, **remote.engine_query(body("responses", **fields))) == ids(oss, "responses", **fields)
    with pytest.raises(Unscorable, match="empty item"):
        remote.engine_query(body("responses", input=[user("U"), answer | {"content": ""}, user("V")]))


def test_long_text_gets_the_librarys_ids(oss):
    library = openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    long = "".join(f"Tide {number} <|end|> don't  潮汐\n" for number in range(3000))
    message = openai_harmony.Message.from_role_and_content(openai_harmony.Role.USER, long)
    expected = library.render(message)
    for _ in range(3):
        assert ids(oss, messages=[user(long)])[-len(expected) - 2 : -2] == expected


@pytest.mark.parametrize("description", ["a" * 3000, "\n " * 3000, "\x01," * 3000, "word " * 50_000])
def test_a_tool_that_would_stall_the_library_is_refused(oss, description):
    tool = {"type": "function", "function": {"name": "tide", "description": description}}
    with pytest.raises(Unscorable) as raised:
        ids(oss, messages=[user("U")], tools=[tool])
    assert raised.value.reason is Reason.TOO_LARGE
