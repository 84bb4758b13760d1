"""The tokenizer that SGLang makes of a model's files. It undoes some of what `transformers` 5 changes."""

import copy
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import Part
from scorer.prompts.parts import encode_parts
from scorer.prompts.tokenizer import hf_classes
from scorer.prompts.tokenizer.encoder import CHARS_PER_TOKEN, Encoder
from scorer.prompts.tokenizer.files import json_file
from scorer.prompts.tokenizer.hf_classes import FILE
from scorer.prompts.tokenizer.hf_encoder import HfEncoder
from scorer.prompts.tokenizer.variants import HfVariants
from scorer.request import Prompt

_WITH_BOS = "+bos"
# The file's steps around a class's model, which merges even a word that the vocabulary has whole.
_FILE_WITH_MERGES = "file+merges"
# The type of the pre-tokenizer that each class builds.
_STEP_OF_CLASS = {
    "gpt2": "ByteLevel",
    "qwen2": "Sequence",
    "qwen3_5": "Sequence",
    "llama": "Metaspace",
    "gemma": "Split",
}
_CLASSES_WITH_BOS = (
    *(f"{name}Tokenizer{kind}" for name in ("Llama", "CodeLlama", "Gemma") for kind in ("", "Fast")),
    "CohereTokenizerFast",
)


class _Step(msgspec.Struct):
    type: str | None = None
    ignore_merges: bool | None = False


class _Outline(msgspec.Struct):
    """What we need of tokenizer.json. Skipping the vocabulary makes it quick to read."""

    model: _Step
    pre_tokenizer: _Step | None = None


class SglangVariants:
    """SGLang's own variant comes first. The others are there for releases that differ, as probes show."""

    def __init__(
        self, variants: HfVariants, files: Mapping[str, bytes], built: Mapping[str, Encoder]
    ) -> None:
        """`built` has the encoders that exist, by variant. They are shared, with their caches."""
        self._variants = variants
        self._built = built
        self.special_tokens = variants.special_tokens
        config = json_file(files, "tokenizer_config.json")
        self._splits_special_tokens = bool(config.get("split_special_tokens"))
        outline = msgspec.json.decode(files["tokenizer.json"], type=_Outline)
        name = variants.names[0]
        if name == FILE and outline.model.type in ("BPE", None):
            # Where `transformers` overrules the class that the config names, SGLang takes it all the same.
            name = hf_classes.class_of("", config, {})
        if name != FILE and outline.pre_tokenizer and outline.pre_tokenizer.type != _STEP_OF_CLASS[name]:
            name = _FILE_WITH_MERGES if outline.model.ignore_merges else FILE
        wants_bos = config.get("add_bos_token") in (None, True) and "bos_token" in self.special_tokens
        if wants_bos and config.get("tokenizer_class") in _CLASSES_WITH_BOS:
            name += _WITH_BOS
        self.names = tuple(dict.fromkeys((name, *variants.names)))

    def encoder(self, name: str, chat_sample: str) -> Encoder:
        if name.endswith(_WITH_BOS):
            return self._with_bos(self.encoder(name.removesuffix(_WITH_BOS), chat_sample))
        if name == _FILE_WITH_MERGES:
            definition = self._variants.definition(FILE)
            definition["model"]["ignore_merges"] = False
            return HfEncoder(definition, chat_sample, self._splits_special_tokens)
        return self._built.get(name) or self._variants.encoder(name, chat_sample)

    def _with_bos(self, encoder: Encoder) -> Encoder:
        marks = (special_id(encoder, self.special_tokens["bos_token"]), b"")
        if marks != (encoder.ids_before, encoder.ids_after):
            encoder = copy.copy(encoder)
            encoder.ids_before, encoder.ids_after = marks
        return encoder


def special_id(encoder: Encoder, token: str) -> bytes:
    """The packed id of a special token, even where the tokenizer reads such tokens as plain text."""
    if encoder.is_plain:
        encoder = copy.copy(encoder)
        encoder.is_plain = False
    return encoder.encode_piece(token)


def encode_continued(
    parts: Sequence[Part],
    encoder: Encoder,
    add_special_tokens: bool,
    salt: str | None,
    budget: Budget,
    max_chars: int,
    bos_token: str | None,
) -> Prompt:
    """`parts` is a rendered chat, and then an answer to continue. SGLang encodes that apart from the rest."""
    head = encode_parts(parts[:1], encoder, add_special_tokens, salt, budget, max_chars)
    chat, answer = map(str, parts)
    if head.unknown_tokens:
        return Prompt(head.tokens, head.unknown_tokens + len(answer) // CHARS_PER_TOKEN)
    tail = encode_parts([answer], encoder, True, salt, budget, max_chars - len(chat))
    has_bos = bos_token is not None and tail.tokens[:1].tobytes() == special_id(encoder, bos_token)
    return Prompt(np.concatenate((head.tokens, tail.tokens[int(has_bos) :])), tail.unknown_tokens)
