"""What it would cost to send a request to each holder, in prompt tokens. docs/routing.md has the rule."""

import numpy as np

from scorer.load import Loads
from scorer.match import Column, Slots

# Queued tokens are waited for, and those that come after this request wait too.
_QUEUE = 2.0
# New tokens stall the requests that are decoding there.
_INTERFERENCE = 3.0
# A token that is computed a second time also takes cache room from others.
_AFFINITY = 8.0
# Each running request on a prefix lowers the affinity, since a popular prefix is worth another copy.
_PER_PREFIX_REQUEST = 3.0
# Until the prefix is announced they lower it less, so a burst goes to one engine, which computes it once.
_PER_BOOKED_PREFIX_REQUEST = 0.3
# The weights of a holder's share of the fleet's requests, and of its context tokens.
_REQUESTS = 3.0
_CONTEXT = 4.0
# Shares are weighed in a unit that grows with the usual prompt, so that they matter on any traffic.
_UNIT_TOKENS = 400.0
_UNIT_PER_PROMPT_TOKEN = 0.25
# Added to the mean load, so that one request on an idle fleet is no hot spot.
_QUIET_REQUESTS = 2.0
# Tokens that will not fit in the KV cache wait for a running request to end.
_OVERFLOW = 1.0
# A new token evicts more of value from a cache that is fuller.
_CACHE_USE = 10.0


def costs(
    loads: Loads, slots: Slots, prompt_tokens: int, cached: Column, prefix_requests: int, is_booked_only: bool
) -> Column:
    """One cost for each of `slots`, where `cached` tokens are expected.

    `prefix_requests` is how many running requests share this one's prefix. `is_booked_only` says that
    no holder has announced that prefix yet.
    """
    table = loads.table.take(slots, 1)
    requests, context, queued, room, slowness = table[0], table[1], table[2], table[3], table[4]
    all_requests, all_context = np.add.reduce(table[:2], 1).tolist()
    traffic = loads.traffic(slots[0])
    usual_prompt = traffic.usual_prompt_tokens
    mean_requests = all_requests / len(slots)
    # It fades on a fleet that is nearly idle, where even a short prefix is worth more than balance.
    unit = (_UNIT_TOKENS + _UNIT_PER_PROMPT_TOKEN * usual_prompt) * mean_requests / (mean_requests + 1)
    per_request = 1 / (mean_requests + _QUIET_REQUESTS)
    per_context_token = 1 / (all_context / len(slots) + _QUIET_REQUESTS * usual_prompt + 1)
    popularity = prefix_requests * (_PER_BOOKED_PREFIX_REQUEST if is_booked_only else _PER_PREFIX_REQUEST)
    affinity = _AFFINITY / (1 + popularity * per_request)

    new = prompt_tokens - cached
    total: Column = slowness * (queued * _QUEUE + new + new * requests * (_INTERFERENCE * per_request))
    total += new * (affinity + _CACHE_USE * table[5])
    total += requests * (unit * _REQUESTS * per_request)
    total += context * (unit * _CONTEXT * per_context_token)
    total += np.maximum(queued + new - room, 0.0) * _OVERFLOW
    return total
