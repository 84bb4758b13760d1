"""What it would cost to send a request to each holder, in prompt tokens. docs/routing.md has the rule."""

from typing import TypeVar

import numpy as np

from scorer.load import Loads
from scorer.match import Column, Slots

# The request waits for the queued tokens, and so does each request that comes after it.
_QUEUE = 5.0
# Its new tokens stall the requests that are decoding there.
_INTERFERENCE = 2.0
# A token that is computed a second time also takes cache room, which is dearer in a fuller cache.
_AFFINITY = 8.0
_CACHE_USE = 20.0
# A prefix with many running requests is worth another copy, so they lower the affinity.
_POPULARITY = 3.0
# Up to this many candidates, plain floats are faster than arrays. Both give the same bits.
_FEW_CANDIDATES = 16

_Value = TypeVar("_Value", float, Column)


def costs(loads: Loads, slots: Slots, prompt_tokens: int, cached: Column, prefix_requests: int) -> Column:
    """One cost for each of `slots`, where `cached` tokens are expected.

    `prefix_requests` is how many running requests share this one's prefix.
    """
    table = loads.table.take(slots, 1)
    rows = table.tolist() if len(slots) <= _FEW_CANDIDATES else None
    all_requests, all_context = map(sum, rows[:2]) if rows else np.add.reduce(table[:2], 1).tolist()
    usual_prompt = loads.traffic(slots[0]).usual_prompt_tokens
    mean_requests = all_requests / len(slots)
    # A holder's load counts as a share of the mean. One request is added, so an idle fleet has no hot spot.
    per_request = 1 / (mean_requests + 1)
    per_context_token = 1 / (all_context / len(slots) + usual_prompt + 1)
    # A share costs a usual prompt. That fades on an idle fleet, where even a short prefix is worth more.
    share_cost = (usual_prompt + 1) * mean_requests / (mean_requests + 1)
    affinity = _AFFINITY / (1 + prefix_requests * _POPULARITY * per_request)
    stall, request_cost = _INTERFERENCE * per_request, share_cost * per_request
    context_cost = share_cost * per_context_token

    def cost(
        cached: _Value, requests: _Value, context: _Value, queued: _Value, slowness: _Value, cache_use: _Value
    ) -> _Value:
        new = prompt_tokens - cached
        return (
            slowness * (queued * _QUEUE + new + new * requests * stall)
            + new * (affinity + _CACHE_USE * cache_use)
            + requests * request_cost
            + context * context_cost
        )

    return np.array([*map(cost, cached.tolist(), *rows)]) if rows else cost(cached, *table)
