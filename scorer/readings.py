"""Matches a request in a pool of several kinds of engine, each of which turns it into other token ids."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scorer.match import Column, Match, slots_of
from scorer.request import Request


class Expectation(NamedTuple):
    """The columns are in tokens, by slot."""

    matches: dict[int, list[Match]]
    """For the mask of each reading, its matches on those holders."""
    expected: Column
    more_tokens: Column
    """By how much the holder's own reading is longer than the request's."""


def expect_each(
    request: Request, slots: int, expect: Callable[[Request], tuple[list[Match], Column]]
) -> Expectation:
    """Gives each holder what `expect` finds for that holder's own reading."""
    found = Expectation({}, np.zeros(slots), np.zeros(slots))
    for mask, reading in request.by_mask((1 << slots) - 1):
        matches, expected = expect(reading)
        found.matches[mask] = [_only(match, mask) for match in matches]
        own = slots_of(mask)
        found.expected[own] = expected[own]
        found.more_tokens[own] = reading.prompt_tokens - request.prompt_tokens
    return found


def _only(match: Match, mask: int) -> Match:
    levels = [replace(level, mask=level.mask & mask) for level in match.levels if level.mask & mask]
    return Match(match.prompt_tokens, levels)
