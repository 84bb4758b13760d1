"""The tokens of one request that each candidate is expected to hold: by events, bookings or sent prompts."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scorer.match import Column, Match, Slots, slots_of
from scorer.request import Request

Expect = Callable[[Request | None], tuple[list[Match], Column]]
"""Gives the matches of a request's prompts, and by slot the tokens that are confirmed or booked."""


class CacheView(NamedTuple):
    """Each column has an entry for each candidate, in tokens."""

    matches: list[Match]
    known: Column
    """Confirmed by events, or about to be computed for a booked request."""
    estimated: Column | None
    """Probably held, because we sent them there. None if nothing is estimated."""
    expected: Column
    """The greater of those two."""
    saved: Column
    """The same, less the tokens by which the candidate's own reading of the body is longer."""
    to_load: Column | None = None
    """What the weights of slower tiers take off `known`. None if all of it is on GPUs."""
    masks: tuple[int, ...] = ()
    """For a request with several readings, the holders that each match is about."""

    def matches_as_read_by(self, slot: int) -> list[Match]:
        """The same matches, with those of that holder's reading last."""
        pairs = sorted(zip(self.masks, self.matches, strict=True), key=lambda pair: pair[0] >> slot & 1)
        return [match for _, match in pairs]


def view_of(
    request: Request | None, slots: Slots, holders: int, expect: Expect, estimated: Column | None
) -> CacheView:
    """`estimated` is by slot. In a pool of several kinds of engine, each is matched on its own reading."""
    masks, more_tokens = [], None
    if request and (request.readings or request.has_hidden_key):
        matches, known, more_tokens = [], np.zeros(holders), np.zeros(holders)
        for mask, reading in request.by_mask((1 << holders) - 1):
            (its_matches, its_known), own = expect(reading), slots_of(mask)
            more_tokens[own] = reading.prompt_tokens - request.prompt_tokens
            if reading.has_hidden_key:
                # The events do not show the key, so the blocks that match may be under another.
                estimated = np.zeros(holders) if estimated is None else estimated
                estimated[own] = np.maximum(estimated[own], its_known[own])
            else:
                matches += [_only(match, mask) for match in its_matches]
                masks += [mask] * len(its_matches)
                known[own] = its_known[own]
    else:
        matches, known = expect(request)
    expected = known = known[slots]
    if estimated is not None:
        estimated = estimated[slots]
        expected = np.maximum(known, estimated)
    saved = expected if more_tokens is None else expected - more_tokens[slots]
    to_load = None
    for match in matches:
        for level in match.levels:
            if lost := level.blocks - level.weighted_blocks:
                to_load = np.zeros(holders) if to_load is None else to_load
                to_load[slots_of(level.mask)] += lost * level.block_size
    to_load = None if to_load is None else to_load[slots]
    return CacheView(matches, known, estimated, expected, saved, to_load, tuple(masks))


def _only(match: Match, mask: int) -> Match:
    levels = [replace(level, mask=level.mask & mask) for level in match.levels if level.mask & mask]
    return Match(match.prompt_tokens, levels)
