"""The tree of token ids that all holders with pages of one token share.

Theory of operation

It is the tree of `segments.py`, but a segment keeps up to 4,096 token ids in place of keys, and a walk
compares them with the prompt's. Nothing is hashed. A token's position serves as its key, and a segment is
filed under the key before it and its own first id.

Invariants

- Those of `segments.py` hold. A tail that nobody needs is cut off, and such a segment never grows again.
- No two places in the tree stand for the same prefix.
"""

import struct

import numpy as np

from scorer.index.keys import TOKEN_BYTES
from scorer.index.segments import Path, Segment, SegmentTree

_OFFSET_BITS = 12
_SEGMENT_TOKENS = 1 << _OFFSET_BITS
_LEAST_CUT_TOKENS = 64
# Most branches part within so many bytes, which are cheaper to compare as numbers than with numpy.
_HEAD_BYTES = 64
_unpack_id = struct.Struct("I").unpack_from


class TokenSegment(Segment):
    """Consecutive token ids."""

    filed_under: int = 0
    last_branch: int = 0
    """How many of its tokens lie before the last place where another segment has followed it."""
    is_cut: bool = False

    def key(self, offset: int) -> int:
        return (self.number << _OFFSET_BITS) + offset

    def first_key(self) -> int:
        return self.filed_under


Piece = tuple[TokenSegment, int, int]
"""Consecutive tokens of a segment: the segment, their first offset and their count."""


class TokenTree(SegmentTree[TokenSegment]):
    """A `parent` is the key of a token or a root key. Token ids come as bytes."""

    offset_bits = _OFFSET_BITS

    def walk(self, root: int, tokens: memoryview) -> Path:
        """Follows the tokens from `root` for as long as the tree has them."""
        path: Path = []
        parent = root
        while tokens and (segment := self._by_first_key.get(_branch(parent, tokens))):
            passed = _common_ids(segment.packed, tokens)
            path.append((segment, passed))
            parent, tokens = segment.key(passed - 1), tokens[passed * TOKEN_BYTES :]
        return path

    def has(self, key: int) -> bool:
        segment = self.by_number.get(key >> _OFFSET_BITS)
        return segment is not None and key % _SEGMENT_TOKENS * TOKEN_BYTES < len(segment.packed)

    def after(self, parent: int, tokens: memoryview) -> tuple[TokenSegment, int] | None:
        """The segment and offset of the first of `tokens`, if it follows `parent` in the tree."""
        if segment := self._by_first_key.get(_branch(parent, tokens)):
            return segment, 0
        segment, offset = self.by_number.get(parent >> _OFFSET_BITS), parent % _SEGMENT_TOKENS + 1
        if segment and segment.packed.startswith(tokens[:TOKEN_BYTES], offset * TOKEN_BYTES):
            return segment, offset
        return None

    def extend(self, parent: int, tokens: memoryview) -> list[Piece]:
        """Gives the tokens their places after `parent`. The caller must hold the last."""
        pieces = []
        while tokens:
            segment, offset = self.after(parent, tokens) or self._add(parent, tokens)
            count = _common_ids(segment.packed[offset * TOKEN_BYTES :], tokens)
            pieces.append((segment, offset, count))
            parent, tokens = segment.key(offset + count - 1), tokens[count * TOKEN_BYTES :]
        return pieces

    def cut_tail(self, segment: TokenSegment) -> None:
        """Two prompts often share just a word, and that must not keep the rest of the first."""
        needed = segment.last_branch
        most = len(segment.packed) // TOKEN_BYTES - _LEAST_CUT_TOKENS
        for held in self.held_by(segment):
            if (needed := max(needed, held.bitmaps[segment].bit_length())) > most:
                return
        if 0 < needed <= most:
            segment.packed, segment.is_cut = segment.packed[: needed * TOKEN_BYTES], True

    def _add(self, parent: int, tokens: memoryview) -> tuple[TokenSegment, int]:
        """Appends as many tokens as fit to the parent's segment, or else to a new one."""
        before, offset = self.by_number.get(parent >> _OFFSET_BITS), parent % _SEGMENT_TOKENS + 1
        is_at_end = before and offset * TOKEN_BYTES == len(before.packed) and offset < _SEGMENT_TOKENS
        if before and is_at_end and not before.is_cut:
            before.packed += tokens[: (_SEGMENT_TOKENS - offset) * TOKEN_BYTES]
            return before, offset
        self._last_number += 1
        segment = TokenSegment(self._last_number, bytes(tokens[: _SEGMENT_TOKENS * TOKEN_BYTES]), None)
        segment.filed_under = _branch(parent, tokens)
        if before:
            segment.parent = parent
            before.pins += 1
            before.last_branch = max(before.last_branch, offset)
        self._by_first_key[segment.filed_under] = self.by_number[segment.number] = segment
        return segment, 0


def _branch(parent: int, tokens: memoryview) -> int:
    first_id: int = _unpack_id(tokens)[0]
    return parent << 32 | first_id


def _common_ids(known: bytes, tokens: memoryview) -> int:
    """How many leading ids the two share."""
    size = min(len(known), len(tokens))
    if known.startswith(tokens[:size]):
        return size // TOKEN_BYTES
    head = min(size, _HEAD_BYTES)
    if differing_bits := int.from_bytes(known[:head]) ^ int.from_bytes(tokens[:head]):
        return (8 * head - differing_bits.bit_length()) // (8 * TOKEN_BYTES)
    count = size // TOKEN_BYTES
    return int((np.frombuffer(known, np.uint32, count) != np.frombuffer(tokens, np.uint32, count)).argmax())
