"""What it would cost to send a request to each holder, in prompt tokens. docs/routing.md has the rule."""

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


def costs(loads: Loads, slots: Slots, prompt_tokens: int, cached: Column, prefix_requests: int) -> Column:
    """One cost for each of `slots`, where `cached` tokens are expected.

    `prefix_requests` is how many running requests share this one's prefix.
    """
    table = loads.table.take(slots, 1)
    requests, context, queued, slowness, cache_use = table[0], table[1], table[2], table[4], table[5]
    all_requests, all_context = np.add.reduce(table[:2], 1).tolist()
    usual_prompt = loads.traffic(slots[0]).usual_prompt_tokens
    mean_requests = all_requests / len(slots)
    # A holder's load counts as a share of the mean. One request is added, so an idle fleet has no hot spot.
    per_request = 1 / (mean_requests + 1)
    per_context_token = 1 / (all_context / len(slots) + usual_prompt + 1)
    # A share costs a usual prompt. That fades on an idle fleet, where even a short prefix is worth more.
    share_cost = (usual_prompt + 1) * mean_requests / (mean_requests + 1)
    affinity = _AFFINITY / (1 + prefix_requests * _POPULARITY * per_request)

    new = prompt_tokens - cached
    total: Column = slowness * (queued * _QUEUE + new + new * requests * (_INTERFERENCE * per_request))
    total += new * (affinity + _CACHE_USE * cache_use)
    total += requests * (share_cost * per_request)
    total += context * (share_cost * per_context_token)
    return total
