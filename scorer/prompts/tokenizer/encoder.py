"""Text to token ids, a piece at a time.

Cutting a prompt into pieces (see `cuts`) bounds each call into the tokenizer, lets the caller stop between
calls, and lets the pieces that requests share come from a cache.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
import tokenizers

from scorer.prompts.budget import Budget
from scorer.prompts.tokenizer import split_points
from scorer.prompts.tokenizer.hf_classes import Json
from scorer.prompts.tokenizer.id_cache import IdCache
from scorer.request import Prompt

CHARS_PER_TOKEN = 4
"""For estimates of text that is not tokenized."""


class Encoder:
    shortest_piece = 200
    long_piece = 4096
    """A piece ends at the first word end after this many characters."""
    longest_piece = 1_000_000
    """Text that runs on for longer with no cut is not encoded: the tokenizer cannot be interrupted."""
    shortest_span = 8192

    def __init__(self, definition: Json, chat_sample: str = "", splits_special_tokens: bool = False) -> None:
        # Its worker threads spin, which costs more CPU than they save.
        tokenizers.set_max_threads(1)
        source = msgspec.json.encode(split_points.with_words_split(definition)).decode()
        self._tokenizer = tokenizers.Tokenizer.from_str(source).compile()
        self._splits_special_tokens = splits_special_tokens
        self.turn_token = None if splits_special_tokens else split_points.turn_token(definition, chat_sample)
        self.cuts_at_word_ends = split_points.cuts_at_word_ends(definition)
        self._before, self._after = self._find_special_ids()
        self.cache = IdCache()

    @property
    def special_counts(self) -> tuple[int, int]:
        """How many ids `add_special_tokens` puts before the text, and how many after it."""
        return len(self._before) // 4, len(self._after) // 4

    def encode(
        self, text: str, add_special_tokens: bool, salt: str | None, budget: Budget, known: int | None = None
    ) -> Prompt:
        """With `known`, only that many characters are certain, and the ids stop where they still are."""
        size = len(text) if known is None else self._last_cut(text, known)
        parts = [self._before] if add_special_tokens else []
        cache, turn_token, shortest = self.cache, self.turn_token, self.shortest_piece
        start = turn_end = 0
        # Where the latest stretch of cached pieces begins, in the text and among the parts.
        seen_from, seen_part = 0, len(parts)
        while start < size:
            if size - start > self.shortest_span and (span := cache.span(salt, text, start, size)):
                span_ids, _, length = span
                parts.append(span_ids)
                start += length
                seen_from, seen_part = start, len(parts)
                continue
            if turn_end < start + shortest:
                turn_end = text.find(turn_token, start + shortest, size) if turn_token else -1
                if turn_end < 0:
                    turn_end = size
            end = turn_end
            if end - start > self.long_piece:
                end = self._end_of_long_piece(text, start, end)
                if end == start:
                    known = start + self.long_piece
                    end = size = self._last_cut(text, known)
                    if end <= start:
                        break
            piece = text[start:end]
            start = end
            if (ids := cache.piece(salt, piece)) is None:
                budget.step()
                parts.append(self._encode_and_keep(piece, salt))
                seen_from, seen_part = end, len(parts)
                continue
            parts.append(ids)
            if end - seen_from >= self.shortest_span and end < size:
                # The turn token or space after a span is what makes its end a cut.
                with_cut = text[seen_from : end + len(turn_token or " ")]
                cache.keep_span(salt, (b"".join(parts[seen_part:]), with_cut, end - seen_from))
                seen_from, seen_part = end, len(parts)
        unknown = 0
        if known is not None:
            unknown = (len(text) - start) // CHARS_PER_TOKEN + 1
        elif add_special_tokens:
            parts.append(self._after)
        return Prompt(np.frombuffer(b"".join(parts), np.uint32), unknown)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([int(number) for number in ids], skip_special_tokens=False)

    def _end_of_long_piece(self, text: str, start: int, end: int) -> int:
        """`start` if the text cannot be cut soon enough."""
        limit = min(end, start + self.longest_piece)
        if self.cuts_at_word_ends and (
            space := split_points.WORD_END.search(text, start + self.long_piece, limit)
        ):
            return space.start()
        return end if end == limit else start

    def _last_cut(self, text: str, known: int) -> int:
        cut = max(text.rfind(self.turn_token, 0, known), 0) if self.turn_token else 0
        if self.cuts_at_word_ends:
            word = split_points.LAST_WORD_END.match(text, max(cut, known - self.longest_piece), known)
            if word:
                return word.end()
        return cut

    def _encode_and_keep(self, piece: str, salt: str | None) -> bytes:
        encoding = self._tokenizer.encode(
            piece, add_special_tokens=False, encode_special_tokens=self._splits_special_tokens
        )
        ids = np.from_dlpack(encoding.ids_dlpack).astype(np.uint32).tobytes() if len(encoding) else b""
        self.cache.keep_piece(salt, piece, ids)
        return ids

    def _find_special_ids(self) -> tuple[bytes, bytes]:
        plain = self._tokenizer.encode("a b", add_special_tokens=False).ids
        full = self._tokenizer.encode("a b", add_special_tokens=True).ids
        start = next(at for at in range(len(full) + 1) if full[at : at + len(plain)] == plain)
        ids = np.array(full, np.uint32)
        return ids[:start].tobytes(), ids[start + len(plain) :].tobytes()
