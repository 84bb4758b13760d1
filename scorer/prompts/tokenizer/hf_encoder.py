"""The encoder for a `tokenizer.json` definition."""

import copy
from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np
import tokenizers

from scorer.prompts.settings import Json
from scorer.prompts.tokenizer import split_points
from scorer.prompts.tokenizer.encoder import Encoder
from scorer.prompts.tokenizer.id_cache import IdCache
from scorer.prompts.tokenizer.windows import Windows
from scorer.request import TokenIds


class HfEncoder(Encoder):
    def __init__(self, definition: Json, chat_sample: str = "", splits_special_tokens: bool = False) -> None:
        """`chat_sample` is a rendered chat, which shows the special token that opens each turn."""
        super().__init__()
        # Its worker threads spin, which costs more CPU than they save.
        tokenizers.set_max_threads(1)
        source = msgspec.json.encode(split_points.with_words_split(definition)).decode()
        self._tokenizer = tokenizers.Tokenizer.from_str(source).compile()
        self.is_plain = splits_special_tokens
        self.cuts_at_word_ends = split_points.cuts_at_word_ends(definition)
        if not splits_special_tokens:
            self.turn_token = split_points.turn_token(definition, chat_sample)
            self.separator = split_points.separator(definition)
        splitters = str(definition.get("pre_tokenizer"))
        self._windows = None
        if self.cuts_at_word_ends and definition["model"].get("type") == "BPE":
            self._windows = Windows(self.decode, splits_letters="{Lu}" in splitters or "A-Z" in splitters)
        self.ids_before, self.ids_after = self._find_special_ids()

    @cached_property
    def plain(self) -> Encoder:
        other = copy.copy(self)
        other.is_plain, other.turn_token, other.separator = True, None, ""
        other.cache = IdCache(self.cache.entries)
        return other

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([int(number) for number in ids], skip_special_tokens=False)

    def encode_piece(self, piece: str) -> bytes:
        if self._windows and len(piece) > self._windows.window_chars:
            return self._windows.ids_of(piece, self._ids_of).tobytes()
        return self._ids_of(piece).tobytes()

    def _ids_of(self, text: str) -> TokenIds:
        encoding = self._tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=self.is_plain)
        return np.array(np.from_dlpack(encoding.ids_dlpack) if len(encoding) else (), np.uint32)

    def _find_special_ids(self) -> tuple[bytes, bytes]:
        plain = self._tokenizer.encode("a b", add_special_tokens=False).ids
        full = self._tokenizer.encode("a b", add_special_tokens=True).ids
        start = next(at for at in range(len(full) + 1) if full[at : at + len(plain)] == plain)
        ids = np.array(full, np.uint32)
        return ids[:start].tobytes(), ids[start + len(plain) :].tobytes()
