"""Which renderer a model's files select."""

import json
import subprocess
import sys

import pytest

from scorer.prompts import ModelError, ModelSettings
from scorer.prompts.formats.choice import choose_format
from scorer.prompts.tokenizer.files import read_model
from tests.scorer.prompts.small_models import CHATML, body, load, text, user, write_tokenizer

MISTRAL = {"model_type": "mistral"}


def model_folder(folder, config, *files, **tokenizer_config):
    write_tokenizer(folder, **tokenizer_config)
    (folder / "config.json").write_text(json.dumps(config))
    for name in files:
        (folder / name).touch()
    return folder


def format_of(folder, **settings):
    given = ModelSettings(name="m", **settings)
    return choose_format(given, read_model(str(folder), None, given.tokenizer_mode == "mistral"))


@pytest.mark.parametrize(
    ("config", "files", "settings", "expected"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, [], {}, "hf"),
        ({"architectures": None, "text_config": None}, [], {}, "hf"),
        ({"architectures": ["DeepseekV3ForCausalLM"]}, [], {}, "hf"),
        ({"architectures": ["DeepseekV32ForCausalLM"]}, [], {"chat_template": CHATML}, "deepseek_v32"),
        ({"architectures": ["DeepseekV32ForCausalLM"]}, [], {"tokenizer_mode": "hf"}, "hf"),
        ({"architectures": ["DeepseekV4ForConditionalGeneration"]}, [], {}, "deepseek_v4"),
        ({"model_type": "gpt_oss"}, [], {"tokenizer_mode": "hf"}, "harmony"),
        (MISTRAL, ["tekken.json", "consolidated-00001-of-00002.safetensors"], {}, "mistral"),
        (MISTRAL, ["tokenizer.model.v3", "consolidated.safetensors"], {}, "mistral"),
        (MISTRAL, ["tokenizer.model", "consolidated.safetensors"], {}, "hf"),
        (MISTRAL, ["tekken.json", "model.safetensors"], {}, "hf"),
        (MISTRAL, ["tekken.json"], {"tokenizer_mode": "mistral"}, "mistral"),
        (MISTRAL, ["tekken.json", "consolidated.safetensors"], {"tokenizer_mode": "hf"}, "hf"),
        ({"model_type": "paligemma"}, [], {}, "built-in template"),
        ({"model_type": "paligemma"}, [], {"chat_template": CHATML}, "hf"),
    ],
)
def test_the_files_choose_as_they_do_in_vllm(tmp_path, config, files, settings, expected):
    assert format_of(model_folder(tmp_path, config, *files), **settings) == expected


def test_a_folder_with_only_mistrals_tokenizer_uses_it(tmp_path):
    (tmp_path / "tekken.json").touch()
    assert format_of(tmp_path) == "mistral"


@pytest.mark.parametrize(
    "architecture",
    [
        "KimiK3ForConditionalGeneration",
        "DeepseekV41ForCausalLM",
        "Qwen4MoeForConditionalGeneration",
        "ErgoForCausalLM",
    ],
)
def test_a_format_that_only_vllm_has_turns_on_engine_mode_and_says_so(tmp_path, caplog, architecture):
    model = load(model_folder(tmp_path, {"architectures": [architecture]}, chat_template=CHATML))
    assert model.needs_engine(body(messages=[user("hi")]))
    assert "`tokenize: engine`" in caplog.text


def test_kimi_k3_is_asked_with_the_fields_that_its_chat_route_prints(tmp_path):
    model = load(model_folder(tmp_path, {"architectures": ["KimiK3ForConditionalGeneration"]}))
    tools = [{"type": "function", "function": {"name": "tide"}}]
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}, "name": "tide"}}
    sent = body(messages=[user("hi")], tools=tools, tool_choice="required", response_format=wanted)
    assert model.engine_query(sent)["chat_template_kwargs"] == {
        "tool_choice": "required",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "tide", "json_schema": {"type": "object"}},
        },
    }


def test_a_tokenizer_in_repository_code_is_left_to_the_engine(tmp_path):
    model_folder(tmp_path, {"model_type": "kimi_k2"}, auto_map={"AutoTokenizer": ["tokenization.Mine", None]})
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenization.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert load(tmp_path).needs_engine(body("completions", prompt="hi"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "module", "extra"),
    [({"model_type": "gpt_oss"}, "openai_harmony", "gpt-oss"), (MISTRAL, "mistral_common", "mistral")],
)
def test_a_missing_extra_stops_start_up_and_is_named(tmp_path, monkeypatch, config, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    model_folder(tmp_path, config, "tekken.json", "consolidated.safetensors")
    with pytest.raises(ModelError, match=rf"Install prefixroute\[{extra}\]"):
        load(tmp_path)
    assert load(tmp_path, tokenize="engine").settings.tokenize == "engine"


def test_files_that_do_not_fit_the_format_stop_start_up(tmp_path):
    with pytest.raises(ModelError, match="neither tekken"):
        load(write_tokenizer(tmp_path), tokenizer_mode="mistral")
    with pytest.raises(ModelError, match="gpt-oss's vocabulary"):
        load(tmp_path, tokenizer_mode="harmony")


def test_the_format_wins_over_a_template_in_the_files(tmp_path):
    model = load(model_folder(tmp_path, {"architectures": ["DeepseekV32ForCausalLM"]}, chat_template=CHATML))
    assert "<｜User｜>hi<｜Assistant｜></think>" in text(model, messages=[user("hi")])


def test_a_jinja_model_imports_no_makers_library(folder):
    code = (
        "import sys; from scorer.prompts import *; Model.load(ModelSettings(name=sys.argv[1]));"
        "print({'openai_harmony', 'mistral_common'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "set()\n"
