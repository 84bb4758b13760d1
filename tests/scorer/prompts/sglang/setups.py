"""Small models on which our ids are compared with those of SGLang's own classes, and the bodies for that.

`python -m tests.scorer.prompts.sglang.setups` asks SGLang, and rewrites the digests of its ids.
"""

import hashlib
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.e2e.real_sglang import ENVIRONMENT, SGLANG
from tests.recordings import FOLDER
from tests.scorer.prompts.formats.conversations import conversations
from tests.scorer.prompts.sglang.odd_bodies import odd_bodies
from tests.scorer.prompts.small_models import CHATML, GEMMA, LLAMA3, MISTRAL, load, write_tokenizer

DIGESTS = Path(__file__).with_name("digests.json")
_SIZES = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
# It prints all that it is given, so that a key out of place shows.
_ALL = (
    "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ tools | tojson }}{{ reasoning_effort }} "
    "{{ thinking }} {{ enable_thinking if enable_thinking is defined else 'unset' }} "
    "{{ documents }} {{ tone }}"
)
_THINKING = "{% set enable_thinking = enable_thinking | default(true) %}{{ messages[-1].reasoning_content }}"
_BARE_TOOLS = "{% for tool in tools or [] %}{{ tool.name + '\\n' }}{% endfor %}" + MISTRAL.replace(
    "function.", ""
)


@dataclass
class Setup:
    kind: str
    template: object = None
    flags: dict = field(default_factory=dict)
    """Fields of SGLang's `ServerArgs`."""
    model_config: dict = field(default_factory=dict)
    tokenizer_config: dict = field(default_factory=dict)
    whole_words: bool = False
    """Whether the vocabulary has a word that no merge makes, and the file says to use it."""

    def write(self, folder):
        template = {"chat_template": self.template} if self.template else {}
        write_tokenizer(folder, self.kind, **template, **self.tokenizer_config)
        config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **_SIZES, **self.model_config}
        (folder / "config.json").write_text(json.dumps(config))
        if self.whole_words:
            file = json.loads((folder / "tokenizer.json").read_text())
            vocab = file["model"]["vocab"]
            vocab["Ġpier"] = vocab.pop("".join(file["model"]["merges"].pop()))
            file["model"]["ignore_merges"] = True
            (folder / "tokenizer.json").write_text(json.dumps(file))
        return folder

    def model(self, folder):
        settings = {key: self.flags[key] for key in _SETTINGS if key in self.flags}
        model = load(folder, **settings).for_engine("sglang")
        model.server_flags = {key: self.flags.get(key) for key in ("reasoning_parser", "enable_multimodal")}
        return model


_SETTINGS = ("chat_template", "default_chat_template_kwargs")
_GEMMA3 = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": _SIZES}
_DEEPSEEK = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v3"}
SETUPS = {
    "strings": Setup("gpt2", _ALL),
    "parts": Setup("qwen2", "{# vision #}" + _ALL),
    "reasoning": Setup("qwen3_5", _THINKING + _ALL, {"reasoning_parser": "qwen3"}),
    "defaults": Setup(
        "generic", _ALL, {"default_chat_template_kwargs": {"reasoning_effort": "low", "thinking": False}}
    ),
    "low-effort": Setup("gpt2-prefix", "{{ low_effort }}{{ truncate_history_thinking }}" + _ALL),
    "chatml": Setup("generic-o200k", CHATML),
    "llama3": Setup(
        "generic", LLAMA3, tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"}, whole_words=True
    ),
    "mistral": Setup("llama-legacy", MISTRAL, model_config={"model_type": "mistral"}),
    "bare-tools": Setup("llama", _BARE_TOOLS),
    "named": Setup(
        "generic-prepend", [{"name": "a", "template": LLAMA3}, {"name": "default", "template": _ALL}]
    ),
    "file": Setup("generic-digits", flags={"chat_template": str(FOLDER / "tools.jinja")}),
    "gemma": Setup("gemma", GEMMA, model_config=_GEMMA3),
    "gemma-images": Setup("gemma", GEMMA, {"enable_multimodal": True}, _GEMMA3),
    "deepseek": Setup("generic", None, {"reasoning_parser": "deepseek-v3"}, _DEEPSEEK),
}


def cases(seed, count=80):
    """Pairs of an API's path after /v1/ and a body: the odd ones, and then generated ones."""
    return odd_bodies() + conversations(seed, count)[3:]


def digest(ids):
    return "-" if ids is None else hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:6]


@contextmanager
def real_reader():
    """Yields a function that gives SGLang's ids for some cases, and None for each that it refuses."""
    argv = [SGLANG, "-P", Path(__file__).with_name("sglang_reader.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env=os.environ | ENVIRONMENT, **pipes) as process:

        def ask(folder, flags, cases):
            print(
                json.dumps({"folder": str(folder), "flags": flags, "cases": cases}),
                file=process.stdin,
                flush=True,
            )
            return json.loads(process.stdout.readline())

        yield ask


if __name__ == "__main__":
    with real_reader() as ask, tempfile.TemporaryDirectory() as scratch:
        found = {
            name: " ".join(map(digest, ask(setup.write(Path(scratch, name)), setup.flags, cases(0))))
            for name, setup in SETUPS.items()
        }
    DIGESTS.write_text(json.dumps(found, indent=0) + "\n")
