"""The tokenizers that an engine may have made of a model's files, as `tokenizer.json` definitions."""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from scorer.prompts.settings import Json, ModelError
from scorer.prompts.tokenizer import hf_classes
from scorer.prompts.tokenizer.encoder import Encoder
from scorer.prompts.tokenizer.files import json_file
from scorer.prompts.tokenizer.hf_classes import FILE
from scorer.prompts.tokenizer.hf_encoder import HfEncoder

# transformers 4 follows the file, but lets tokenizer_config.json decide on BOS and EOS.
_FILE_WITH_CONFIG_BOS = "file+config-bos"
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
EXPORT_FIX = (
    "Where vLLM runs, call AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER) and set "
    "`tokenizer` to that folder, or set `tokenize: engine`"
)


class Variants(Protocol):
    """The tokenizers that an engine may have made of a model's files."""

    names: tuple[str, ...]
    """The likeliest comes first."""
    special_tokens: dict[str, str]
    """Variables of the chat template, such as `bos_token`."""

    def encoder(self, name: str, chat_sample: str) -> Encoder: ...


class HfVariants:
    """The variants of a `tokenizer.json`. With `as_is`, vLLM ignores the class that the config names."""

    def __init__(self, source: str, files: Mapping[str, bytes], as_is: bool = False) -> None:
        if "tokenizer.json" not in files:
            raise ModelError(f"{source} has no tokenizer.json. {EXPORT_FIX}")
        file = json_file(files, "tokenizer.json")
        # As Python objects, a large vocabulary would keep 100 MB.
        self._file = msgspec.json.encode(file)
        self._config = config = json_file(files, "tokenizer_config.json")
        listed = config.get("added_tokens_decoder")
        if listed is None:
            config.update(json_file(files, "special_tokens_map.json"))
            listed = {
                number: {"content": content}
                for content, number in json_file(files, "added_tokens.json").items()
            } | {token["id"]: token for token in file.get("added_tokens", ())}
        self._added: list[Json] = [listed[number] for number in sorted(listed, key=int)]

        named = FILE if as_is else hf_classes.class_of(source, config, json_file(files, "config.json"))
        related: tuple[str, ...] = ()
        if "merges" in file["model"] and file.get("version", "1.0") == "1.0":
            related = hf_classes.BYTE_LEVEL if "Ġ" in file["model"]["vocab"] else hf_classes.SENTENCEPIECE
        else:
            named = FILE
        with_bos = [_FILE_WITH_CONFIG_BOS] if "add_bos_token" in config else []
        self.names = tuple(dict.fromkeys([named, FILE, *with_bos, *related]))

        roles: Json = dict.fromkeys(_ROLES) | hf_classes.DEFAULT_TOKENS.get(named, {})
        roles |= {key: value for key, value in config.items() if key.endswith("_token")}
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            roles, extra = roles | extra, []
        tokens = {role: _special(value) for role, value in roles.items() if _is_token(value)}
        self._special = [*tokens.values(), *map(_special, extra)]
        self.special_tokens: dict[str, str] = {role: token["content"] for role, token in tokens.items()}

    def encoder(self, name: str, chat_sample: str) -> Encoder:
        return HfEncoder(self.definition(name), chat_sample, bool(self._config.get("split_special_tokens")))

    def definition(self, name: str) -> Json:
        definition: Json = msgspec.json.decode(self._file)
        if name in hf_classes.DEFAULT_TOKENS:
            unk_token = self.special_tokens.get("unk_token")
            definition = hf_classes.apply_class(name, definition, self._config, unk_token)
        definition |= {"truncation": None, "padding": None, "added_tokens": self._added_tokens(definition)}
        if name == _FILE_WITH_CONFIG_BOS:
            definition["post_processor"] = self._post_processor(definition["added_tokens"])
        return definition

    def _added_tokens(self, definition: Json) -> list[Json]:
        """Numbers the file's added tokens, then the config's, and then any special token still missing."""
        tokens = {token["content"]: token for token in definition.get("added_tokens", ())}
        tokens |= {token["content"]: token for token in self._added}
        for token in self._special:
            tokens.setdefault(token["content"], token)
        vocab = definition["model"]["vocab"]
        if isinstance(vocab, list):
            vocab = {entry[0]: number for number, entry in enumerate(vocab)}
        next_id = len(vocab)
        numbered = []
        for content, token in tokens.items():
            if content:
                number = vocab.get(content, next_id)
                next_id = max(next_id, number + 1)
                token = {"normalized": not token.get("special")} | token
                flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
                numbered.append({"id": number, "content": content, **flags})
        return numbered

    def _post_processor(self, added_tokens: list[Json]) -> Json:
        ids = {token["content"]: token["id"] for token in added_tokens}

        def mark(role: str) -> list[Json]:
            wanted = self._config.get(f"add_{role}") and role in self.special_tokens
            return [{"SpecialToken": {"id": self.special_tokens[role], "type_id": 0}}] if wanted else []

        single = [*mark("bos_token"), {"Sequence": {"id": "A", "type_id": 0}}, *mark("eos_token")]
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {
                text: {"id": text, "ids": [ids[text]], "tokens": [text]}
                for text in self.special_tokens.values()
                if text
            },
        }


def _is_token(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _special(value: Any) -> Json:
    return ({"content": value} if isinstance(value, str) else value) | {"special": True}
