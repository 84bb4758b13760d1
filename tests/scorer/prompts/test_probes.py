import pytest

from tests.scorer.prompts.small_models import (
    CHATML,
    GEMMA,
    LLAMA3,
    TEMPLATES,
    ids,
    load,
    text,
    write_tokenizer,
)


def answers_of(engine, model):
    """What /tokenize would say on a server that runs `engine`."""
    return {
        name: ids(engine, "completions" if "prompt" in probe else "chat/completions", **probe)
        for name, probe in model.probes().items()
    }


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_kind_of_template_gets_every_probe(folder, template):
    model = load(folder, chat_template=TEMPLATES[template])
    answers = answers_of(model, model)
    assert list(answers) == ["awkward", "plain", "multi_turn", "tools"]
    assert answers == {name: model.probe_ids(name) for name in answers}
    assert (model.adopt(answers), model.variant) == ([], "gpt2")


def test_probes_leave_out_the_date(folder):
    assert "date_string" in load(folder, chat_template=LLAMA3).probes()["plain"]["chat_template_kwargs"]
    assert list(load(folder, chat_template="{{ strftime_now('%d') }}").probes()) == ["awkward"]


@pytest.mark.parametrize(
    ("kind", "engine_class", "variant"),
    [
        ("gpt2", "PreTrainedTokenizerFast", "file"),
        ("gpt2", "Qwen2Tokenizer", "qwen2"),
        ("llama", "PreTrainedTokenizerFast", "file"),
        ("generic-prepend", "LlamaTokenizer", "llama"),
    ],
)
def test_adopts_the_variant_that_the_engine_runs(tmp_path, kind, engine_class, variant):
    model = load(write_tokenizer(tmp_path / "ours", kind, chat_template=CHATML))
    engine = load(
        write_tokenizer(tmp_path / "engine", kind, chat_template=CHATML, tokenizer_class=engine_class)
    )
    first_variant, first_answers, answers = model.variant, answers_of(model, model), answers_of(engine, model)
    assert first_answers != answers
    assert (model.adopt(answers), model.variant) == ([], variant)
    assert answers_of(model, model) == answers
    assert (model.adopt(first_answers), model.variant) == ([], first_variant)


def test_adopts_an_engine_that_takes_bos_from_the_config(tmp_path):
    model = load(write_tokenizer(tmp_path, "generic", add_bos_token=False, add_eos_token=True))
    assert model.adopt({"awkward": [*model.probe_ids("awkward")[1:], 2]}) == []
    assert text(model, "completions", prompt="hi") == "hi</s>"


def test_names_the_probes_that_no_variant_gets_right(folder, model):
    answers = answers_of(load(folder, chat_template=GEMMA), model)
    del answers["tools"]
    assert (model.adopt(answers), model.variant) == (["plain", "multi_turn"], "gpt2")
