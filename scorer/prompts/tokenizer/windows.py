"""Encodes a long piece in overlapping windows, and gives the ids of the whole.

`tokenizers` takes 40 bytes for each byte of a word, and each thread keeps that memory for good. Text with no
spaces, such as Chinese, can be one word of megabytes.

In BPE, ids are right if each pair of neighbours is. So two windows can be joined at any token that both have
in the same place. The overlap is also encoded alone, which shows that place. Both windows must also split the
text into the same words there, which `_settles_words` ensures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from unicodedata import category

import numpy as np

from scorer.request import TokenIds, common_tokens


@dataclass
class Windows:
    decode: Callable[[list[int]], str]
    splits_letters: bool
    """Whether a word can end between two letters, as it does where their case changes."""
    window_chars: int = 32_768
    overlap_chars: int = 1024

    def ids_of(self, piece: str, encode: Callable[[str], TokenIds]) -> TokenIds:
        done: list[TokenIds] = []
        start, end, skipped = 0, self.window_chars, 0
        ids = encode(piece[:end])
        has_capitals = self.splits_letters and piece != piece.lower()
        while end < len(piece):
            for overlap_start in range(end - self.overlap_chars, end - 3 * self.overlap_chars // 4):
                # In text that repeats itself, only an overlap that starts with a token ends like the window.
                overlap = encode(piece[overlap_start:end])
                first = len(overlap) - common_tokens(overlap[::-1], ids[skipped:][::-1])
                if first < len(overlap) // 2:
                    break
            following = encode(piece[overlap_start : end + self.window_chars])
            shared = overlap[first : common_tokens(overlap, following)]
            if self._settles_words(self.decode(shared.tolist()), has_capitals):
                done.append(ids[skipped : len(ids) - len(overlap) + first])
                ids, start, end, skipped = following, overlap_start, end + self.window_chars, first
            else:
                # Doubling the window keeps the time linear.
                end += end - start
                ids = encode(piece[start:end])
        return np.concatenate([*done, ids[skipped:]])

    def _settles_words(self, text: str, has_capitals: bool) -> bool:
        """Whether the words after this text are the same whatever came before it.

        That is not so in a run of digits or of white space. An apostrophe or a slash may continue a word, and
        U+FFFD stands for a part of a character.
        """
        kinds = {category(char)[0] for char in set(text) - set("'/\ufffd")}
        letters_suffice = not (self.splits_letters and (has_capitals or text.isascii()))
        return not kinds.isdisjoint("LPS" if letters_suffice else "PS")
