from datetime import date, timedelta

import pytest

from tests.scorer.prompts.small_models import (
    CHATML,
    GEMMA,
    TEMPLATES,
    ids,
    load,
    text,
    user,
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


DATED = "Today is {{ strftime_now('%d %B') }}. " + CHATML


def test_a_template_that_prints_the_date_gets_every_probe(folder):
    model = load(folder, chat_template=DATED)
    assert list(model.probes()) == ["awkward", "plain", "multi_turn", "tools"]
    assert [message["role"] for message in model.probes()["tools"]["messages"]][:2] == ["system", "user"]
    assert model.prints_date
    assert not load(folder).prints_date


@pytest.mark.parametrize("days", [-1, 1])
def test_follows_the_date_of_an_engine_in_another_time_zone(folder, days):
    model = load(folder, chat_template=DATED)
    here, there = answers_of(model, model), (date.today() + timedelta(days)).strftime("%d %B")
    engine = load(folder, chat_template=f"Today is {there}. {CHATML}")
    assert model.adopt(answers_of(engine, model)) == []
    assert there in text(model, messages=[user("hi")])
    assert model.adopt(here) == []
    assert there not in text(model, messages=[user("hi")])


def test_a_date_does_not_hide_another_difference(folder):
    model, engine = load(folder, chat_template=DATED), load(folder, chat_template=DATED + "!")
    assert model.adopt(answers_of(engine, model)) == ["plain", "multi_turn", "tools"]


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
