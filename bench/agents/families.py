"""A model folder for each family, and one with the same tokenizer and a trivial template."""

import json
from dataclasses import dataclass
from pathlib import Path

from bench.agents.downloads import fetched

_TRIVIAL = (
    "{% for message in messages %}{{ 'TURN' + message.role + '\\n' + message.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'TURNassistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Family:
    label: str
    tokenizer: str
    turn_token: str
    template: str | None = None
    """Its name among the fetched templates. The formats that have none are chosen by `config`."""
    config: tuple[str, str] | None = None
    """The model type and the architecture."""
    special_tokens: tuple[str, ...] = ()
    """Those that the template writes, where the vocabulary is another model's."""

    def write(self, folder: Path, is_trivial: bool = False) -> Path:
        folder.mkdir(parents=True)
        source = fetched(self.tokenizer)
        (folder / "tokenizer.json").write_bytes(self._definition((source / "tokenizer.json").read_bytes()))
        (folder / "tokenizer_config.json").write_bytes((source / "tokenizer_config.json").read_bytes())
        if is_trivial:
            (folder / "chat_template.jinja").write_text(_TRIVIAL.replace("TURN", self.turn_token), "utf-8")
            # Without a config, gpt-oss's vocabulary alone would select its format.
            (folder / "config.json").write_text(json.dumps({"model_type": "trivial"}))
        elif self.config:
            config = {"model_type": self.config[0], "architectures": [self.config[1]]}
            (folder / "config.json").write_text(json.dumps(config))
        else:
            template = fetched("templates") / f"{self.template}.jinja"
            (folder / "chat_template.jinja").write_bytes(template.read_bytes())
        return folder

    def _definition(self, source: bytes) -> bytes:
        if not self.special_tokens:
            return source
        definition = json.loads(source)
        added = definition["added_tokens"]
        first = max(len(definition["model"]["vocab"]), *(token["id"] + 1 for token in added))
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        added += [{"id": at, "content": text, **flags} for at, text in enumerate(self.special_tokens, first)]
        return json.dumps(definition).encode()


_GLM_TOKENS = (
    "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <arg_key> </arg_key> <arg_value>"
)
_GEMMA_PAIRS = ("turn", "tool", "tool_call", "tool_response", "channel")
_GEMMA_TOKENS = ('<|"|>', *(form.format(name) for name in _GEMMA_PAIRS for form in ("<|{}>", "<{}|>")))

FAMILIES = {
    "qwen3": Family("Qwen3", "qwen3", "<|im_start|>", "qwen3"),
    "llama3": Family("Llama 3.1", "llama3", "<|start_header_id|>", "llama3_1"),
    "glm": Family("GLM-5.3", "qwen3", "<|user|>", "glm5_3", None, (*_GLM_TOKENS.split(), "</arg_value>")),
    "gemma": Family("Gemma 4", "gemma3", "<|turn>", "gemma4", None, _GEMMA_TOKENS),
    "gpt-oss": Family("gpt-oss", "gpt-oss", "<|start|>", config=("gpt_oss", "GptOssForCausalLM")),
    "deepseek": Family(
        "DeepSeek V4", "deepseek", "<｜User｜>", config=("deepseek_v4", "DeepseekV4ForCausalLM")
    ),
}
BORROWED = (
    "GLM-5.3's template runs on Qwen3's vocabulary and Gemma 4's on Gemma 3's, each with its own special "
    "tokens added."
)
