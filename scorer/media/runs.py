"""Cuts the media items' runs out of the ids that an engine announced for a prompt.

Events tell where an item starts, and the last block that it touches, but not where it ends. It ends where the
text that follows it in the request resumes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scorer.media.table import MediaRun, Placed, Swallowed
from scorer.request import TokenIds, common_tokens

# A marker can have this many ids outside the engine's range on either side, such as `<|vision_start|>`.
_MAX_FRAME = 4
# Text whose first id was swallowed is recognised only by at least this many of the others.
_MIN_REST = 3


class Sight(NamedTuple):
    """What the announced ids show of one item."""

    mark: int
    swallowed: Swallowed
    run: MediaRun


def read_runs(
    ids: TokenIds, items: dict[int, Placed], texts: Sequence[TokenIds], block_size: int
) -> list[Sight] | None:
    """The first items of a prompt whose texts lie around them, or None if the ids are of another prompt."""
    starts = list(items)
    shared = common_tokens(ids, texts[0])
    if len(starts) >= len(texts) or shared < min(len(ids), len(texts[0]) - bool(starts)):
        return None
    if not starts:
        return [] if len(ids) <= len(texts[0]) + _MAX_FRAME else None
    if starts[-1] >= len(ids):
        return None
    sights = []
    edge = len(texts[0])
    for number, start in enumerate(starts):
        before, after = texts[number], texts[number + 1]
        swallows_before = len(before) > 0 and (edge > len(ids) or ids[edge - 1] != before[-1])
        first = edge - swallows_before
        if not 0 <= start - first <= _MAX_FRAME:
            return None
        mark, listed_until = items[start]
        if number + 1 < len(starts):
            end, is_whole = _end_before_next(ids, after, starts[number + 1], start - first), True
        else:
            ends = range(max(start, listed_until - block_size - 1) + 1, listed_until + _MAX_FRAME + 1)
            end, is_whole = _end_in(ids, after, first, ends, has_next=number + 2 < len(texts))
        if end is None:
            return None
        swallows_after = is_whole and len(after) > 0 and ids[end] != after[0]
        swallowed = int(before[-1]) if swallows_before else None, int(after[0]) if swallows_after else None
        if end > start:
            run = MediaRun(ids[first : end + swallows_after].tobytes(), start - first, is_whole)
            sights.append(Sight(mark, swallowed, run))
        elif is_whole:
            return None
        edge = end + len(after)
    return sights


def _end_before_next(ids: TokenIds, text: TokenIds, next_start: int, frame: int) -> int | None:
    """Where the text between two items begins. The next item most likely has the same frame as this one."""
    for ids_between in (frame, *range(_MAX_FRAME + 1), -1):
        end = next_start - ids_between - len(text)
        if end >= 0 and _fits(ids, end, text, has_next=True):
            return end
    return None


def _end_in(
    ids: TokenIds, text: TokenIds, first: int, ends: range, has_next: bool
) -> tuple[int | None, bool]:
    """The end of the last announced item and True, or how far it is sure to reach and False."""
    for end in ends if len(text) else ():
        if end >= len(ids):
            break
        # The cheap test comes first. It allows for a swallowed first id.
        is_likely = ids[end] == text[0] or (len(text) > 1 and end + 1 < len(ids) and ids[end + 1] == text[1])
        if is_likely and _fits(ids, end, text, has_next):
            # Runs have newlines and such of their own. Only an id that is new proves that the text has begun.
            if not np.isin(ids[end : end + len(text)], ids[first:end]).all():
                return end, True
            return end, False
    if len(ids) <= ends.stop - 1 + _MAX_FRAME:
        return len(ids), False
    return None, False


def _fits(ids: TokenIds, at: int, text: TokenIds, has_next: bool) -> bool:
    """Whether the ids from `at` on are the text as far as they go. Runs may have swallowed its ends."""
    length = min(len(text), len(ids) - at)
    if common_tokens(ids[at:], text) == length:
        return True
    inner = length - (has_next and length == len(text)) - 1
    return inner >= _MIN_REST and common_tokens(ids[at + 1 :], text[1:]) >= inner
