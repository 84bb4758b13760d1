"""Our ids against those of `transformers`, run in an environment of its own."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from scorer.request import Reason, Unscorable
from tests.scorer.prompts.small_models import KINDS, TEMPLATES, awkward_text, ids, load, write_tokenizer

ROOT = Path(__file__).resolve().parents[3]
SEED = int(os.environ.get("PREFIXROUTE_TEST_SEED", "0"))
# Whichever test comes first waits for pip, perhaps with an empty cache.
pytestmark = pytest.mark.timeout(900)
# What config.json says can overrule the class that tokenizer_config.json names.
MODEL_TYPES = [
    ("llama", "mistral"),
    ("llama", "llama"),
    ("gpt2", "qwen2"),
    ("gpt2", "granite"),
    ("qwen2", "qwen3_5"),
]


def reference_python():
    environment, lock = ROOT / ".venv-reference", ROOT / "locks" / "reference.txt"
    python, stamp = environment / "bin" / "python", environment / "installed.txt"
    environment.mkdir(exist_ok=True)
    with FileLock(environment / "building.lock"):
        if not (python.exists() and stamp.exists() and stamp.read_text() == lock.read_text()):
            uv = shutil.which("uv")
            subprocess.run(
                [sys.executable, "-m", "venv", environment, *(["--without-pip"] if uv else [])], check=True
            )
            install = [uv, "pip", "install", "-p", python] if uv else [python, "-m", "pip", "install"]
            subprocess.run([*install, "-q", "--no-deps", "--no-compile", "-r", lock], check=True)
            stamp.write_text(lock.read_text())
    return python


def random_text_case(rng):
    """The body that we read, and the same for `transformers`."""
    text, special, limit = "a" * rng.randint(0, 1) + awkward_text(rng) + ".", rng.random() < 0.5, None
    if rng.random() < 0.2:
        limit = rng.randint(2, 20)
    fields = {"prompt": text, "add_special_tokens": special, "truncate_prompt_tokens": limit}
    return {"api": "completions", **fields}, {
        "text": text,
        "add_special_tokens": special,
        "max_length": limit,
    }


def random_chat_case(rng, template):
    sent, seen = [], []
    for role in rng.choices(["system", "user", "assistant", "tool"], [1, 5, 4, 1], k=rng.randint(1, 6)):
        texts = [awkward_text(rng, 12) for _ in range(rng.choice([1, 1, 2, 3]))]
        parts = [{"type": "text", "text": text} for text in texts]
        message = {"role": role, "content": texts[0] if len(texts) == 1 else parts}
        if template == "gemma":
            rebuilt = message | {"content": "\n".join(texts) if role == "tool" else parts}
        else:
            rebuilt = message | {"content": "\n".join(filter(None, texts))}
        if role == "tool":
            message["tool_call_id"] = rebuilt["tool_call_id"] = rng.choice(["call12345", "call12345", "c1"])
        if role == "assistant" and rng.random() < 0.4:
            message["reasoning"] = rebuilt["reasoning_content"] = awkward_text(rng, 5)
        if role == "assistant" and rng.random() < 0.4:
            arguments = {"z": awkward_text(rng, 4), "a": [1.0, 10**30, None]}
            function = {"name": "tide", "arguments": json.dumps(arguments)}
            message["tool_calls"] = [{"type": "function", "id": "call12345", "function": function}]
            function = {"arguments": arguments, "name": "tide"}
            rebuilt["tool_calls"] = [{"id": "call12345", "function": function, "type": "function"}]
        sent.append(message)
        seen.append(rebuilt)
    generate, resume = rng.choice([(True, False), (True, False), (False, False), (False, True)])
    options = {"add_generation_prompt": generate, "continue_final_message": resume}
    if rng.random() < 0.3:
        parameters = {"z": {"maximum": 1e21, "title": "<é>"}, "a": 10**30}
        function = {"name": "tide", "description": awkward_text(rng, 5), "parameters": parameters}
        options["tools"] = [{"type": "function", "function": function}]
    kwargs = rng.choice([{}, {"enable_thinking": False}, {"date_string": "today"}, {"bos_token": "<unk>"}])
    return (
        {"messages": sent, "chat_template_kwargs": kwargs, **options},
        {"messages": seen, "kwargs": options | kwargs},
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By name: the folder, and pairs of a body and the ids that `transformers` gives it."""
    rng, root = random.Random(SEED), tmp_path_factory.mktemp("models")
    cases = {}
    for kind in KINDS:
        for template, source in TEMPLATES.items():
            write_tokenizer(root / f"{kind}+{template}", kind, chat_template=source)
            cases[f"{kind}+{template}"] = [random_chat_case(rng, template) for _ in range(30)]
    for kind, model_type in MODEL_TYPES:
        folder = write_tokenizer(root / f"{kind}+{model_type}-type", kind)
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        cases[folder.name] = []
    write_tokenizer(root / "no-rule", "gpt2", tokenizer_class="GPTNeoXTokenizer", add_prefix_space=True)
    cases["no-rule"] = []
    for pairs in cases.values():
        pairs += [random_text_case(rng) for _ in range(40)]
    jobs = {name: {"folder": str(root / name), "cases": [case for _, case in cases[name]]} for name in cases}
    jobs["no-rule"]["export"] = str(root / "exported")
    output = subprocess.check_output(
        [reference_python(), "-I", Path(__file__).with_name("reference.py")],
        input=json.dumps(jobs).encode(),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"},
    )
    answers = json.loads(output)
    return {
        name: (
            root / name,
            [(fields, answer) for (fields, _), answer in zip(pairs, answers[name], strict=True)],
        )
        for name, pairs in cases.items()
    }


def differences(folder, pairs):
    model = load(folder)
    found = []
    for fields, expected in pairs:
        try:
            ours = ids(model, **fields)
        except Unscorable as error:
            assert error.reason in (Reason.TEMPLATE_ERROR, Reason.BAD_REQUEST)
            ours = None
        if ours != (expected or None):
            found.append((fields, ours, expected))
    return found


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_generated_chats_and_texts_get_equal_ids(runs, tiny_pieces, kind, template):
    folder, pairs = runs[f"{kind}+{template}"]
    assert sum(1 for fields, expected in pairs if "messages" in fields and expected) >= 10
    assert differences(folder, pairs)[:1] == []


@pytest.mark.parametrize(("kind", "model_type"), MODEL_TYPES)
def test_the_model_type_overrules_the_named_class_where_transformers_lets_it(runs, kind, model_type):
    assert differences(*runs[f"{kind}+{model_type}-type"])[:1] == []


def test_a_class_with_no_rule_is_exact_once_exported(runs):
    folder, pairs = runs["no-rule"]
    assert differences(folder, pairs)
    assert differences(folder.with_name("exported"), pairs)[:1] == []
