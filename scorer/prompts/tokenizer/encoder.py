"""Encodes text a piece at a time.

Cutting a prompt into pieces (see `split_points`) bounds each call into the tokenizer, lets the caller stop
between calls, and lets the pieces that requests share come from a cache.
"""

from collections.abc import Sequence

import numpy as np

from scorer.prompts.budget import Budget
from scorer.prompts.tokenizer import split_points
from scorer.prompts.tokenizer.id_cache import IdCache
from scorer.request import Prompt

CHARS_PER_TOKEN = 4
"""This estimates the length of text that is not tokenized."""
_ID_BYTES = 4
_MIN_UNCUT_CHARS = 1000
_UNCERTAIN_IDS = 32


class Encoder:
    """A subclass supplies the tokenizer, and says where its texts can be cut. Ids are packed as uint32."""

    shortest_piece = 200
    long_piece = 4096
    """A piece ends at the first word end after this many characters."""
    longest_piece = 1_000_000
    """The known ids end in text that runs on for longer with no cut, as a tokenizer cannot be interrupted."""
    shortest_span = 8192

    def __init__(self) -> None:
        self.turn_token: str | None = None
        self.cuts_at_word_ends = False
        self.separator = ""
        """A special token that leaves the text after it alone, if the tokenizer has one."""
        self.is_plain = True
        """Whether text that spells a special token is encoded as ordinary text."""
        self.ids_before = self.ids_after = b""
        """The ids that `add_special_tokens` puts around the text."""
        self.cache = IdCache()

    @property
    def plain(self) -> "Encoder":
        """An encoder of the same vocabulary for which `is_plain` holds."""
        return self

    def encode_piece(self, piece: str) -> bytes:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    @property
    def special_counts(self) -> tuple[int, int]:
        """How many ids `add_special_tokens` puts before the text, and how many after it."""
        return len(self.ids_before) // _ID_BYTES, len(self.ids_after) // _ID_BYTES

    def encode(
        self, text: str, add_special_tokens: bool, salt: str | None, budget: Budget, known: int | None = None
    ) -> Prompt:
        """With `known`, only that many characters are certain, and the ids stop where they still are."""
        size = len(text) if known is None else self._last_cut(text, known)
        uncut_until = known or 0
        parts = [self.ids_before] if add_special_tokens else []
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
                    uncut_until = 0 if self.cuts_at_word_ends else len(text)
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
            uncut = text[start : min(uncut_until, start + self.longest_piece)]
            if len(uncut) >= _MIN_UNCUT_CHARS:
                # No cut is proven here. The text that follows can change only the last few ids in practice.
                budget.step()
                ids = cache.piece(salt, uncut) or self._encode_and_keep(uncut, salt)
                parts.append(ids[: -_UNCERTAIN_IDS * _ID_BYTES])
                start += len(uncut)
                unknown = _UNCERTAIN_IDS
            unknown += (len(text) - start) // CHARS_PER_TOKEN + 1
        elif add_special_tokens:
            parts.append(self.ids_after)
        return Prompt(np.frombuffer(b"".join(parts), np.uint32), unknown)

    def encode_part(
        self, text: str, salt: str | None, budget: Budget, known: int | None, continues: bool
    ) -> tuple[bytes, int]:
        """Encode one text of a prompt that has several. Returns its ids, and an estimate of those unknown.

        Some tokenizers put a space before a prompt's first text, so a text that `continues` a prompt is
        encoded behind the separator.
        """
        lead = self.separator if continues else ""
        text, skipped = lead + text, _ID_BYTES if lead else 0
        if known is None and len(text) <= self.long_piece:
            if (ids := self.cache.piece(salt, text)) is None:
                budget.step()
                ids = self._encode_and_keep(text, salt)
            return ids[skipped:], 0
        prompt = Encoder.encode(self, text, False, salt, budget, known and known + len(lead))
        return prompt.tokens.tobytes()[skipped:], prompt.unknown_tokens

    def _end_of_long_piece(self, text: str, start: int, end: int) -> int:
        """Returns `start` if the text cannot be cut soon enough."""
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
        ids = self.encode_piece(piece)
        self.cache.keep_piece(salt, piece, ids)
        return ids
