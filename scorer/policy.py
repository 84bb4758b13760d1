"""The seconds that a request would add on each holder, for itself and for others. See docs/routing.md."""

from typing import TypeVar

import numpy as np

from scorer.load import Loads
from scorer.match import Column, Slots

# The start of a wait counts this many times more, for as long as this many decode steps take. Without that,
# short prompts would wait behind others to save a little decoding.
_PROMPTNESS, _PROMPT_STEPS = 20.0, 20
# Among long sessions that start is this share of a usual prompt's prefill, or up to so many times as long.
# A turn with little of its own cached then moves, and does not wait for another session's prefill.
_SESSION_WAIT, _MOST_SESSION_WAIT = 0.2, 8
# In caches that are fuller than this, its copy would evict another session.
_ROOMY_FILL = 0.8
# A request that a prefill stalls runs for longer, and so slows those that come after it too.
_STALL = 1.5
_FOLLOWERS = 1.5
# A prefix that is computed a second time takes the room of another, which is then computed again too.
_COPY = 30.0
# A prefix with many running requests is worth another copy, so they lower that weight.
_POPULARITY = 3.0
# A new session or prefix brings later requests, so it weighs the share of each cache that others need by this
# many times its prefill. The weight falls steeply where few prompts are used again.
_CROWDING = 500.0
# It does not count where most holders lack this share of the prompt, which then belongs with its prefix.
_OWN_SHARE = 0.2
# Up to this many candidates, plain floats are faster than arrays. Both give the same bits.
_FEW_CANDIDATES = 16

_Value = TypeVar("_Value", float, Column)


def costs(
    loads: Loads,
    slots: Slots,
    prompt_tokens: int,
    output_tokens: float,
    cached: Column,
    held_seconds: Column,
    prefix_requests: int,
    is_cold: bool = False,
) -> Column:
    """One cost for each of `slots`, where `cached` tokens are expected and held requests go first.

    `prefix_requests` is how many running requests share this one's prefix. `is_cold` says that no holder has
    its session.
    """
    table = loads.table.take(slots, 1)
    traffic = loads.traffic(slots[0])
    per_token, per_attended, per_step, per_context, _ = speed = traffic.speed
    warmest = float(cached[cached.argmax()])
    least_work = speed.prefill_seconds(prompt_tokens - warmest, warmest)
    popularity = prefix_requests / (float(table[0].sum()) / len(slots) + 1) if prefix_requests else 0
    copy, brief = _COPY / (1 + _POPULARITY * popularity), _PROMPT_STEPS * per_step
    promptness = _PROMPTNESS
    if traffic.pauses.protected_seconds and loads.fill[slots].sum() < _ROOMY_FILL * len(slots):
        longer = _SESSION_WAIT * speed.prefill_seconds(traffic.usual_prompt_tokens) / brief
        longer = min(max(longer, 1), _MOST_SESSION_WAIT)
        brief, promptness = brief * longer, promptness * longer**0.5
    reuse = traffic.reuse if is_cold else 0.0
    if reuse and warmest > _OWN_SHARE * prompt_tokens:
        reuse *= 2 * int((cached > warmest - _OWN_SHARE * prompt_tokens).sum()) > len(slots)
    claim = speed.prefill_seconds(max(prompt_tokens, traffic.usual_prompt_tokens)) if reuse else 0.0
    crowding = _CROWDING * reuse**4 * claim

    def cost(
        cached: _Value,
        held_seconds: _Value,
        requests: _Value,
        context: _Value,
        queued: _Value,
        queued_attended: _Value,
        prefill_factor: _Value,
        step_factor: _Value,
        stretch: _Value,
        followers: _Value,
        fill: _Value,
    ) -> _Value:
        new = prompt_tokens - cached
        work = new * (per_token + per_attended * (cached + new / 2))
        prefill = prefill_factor * work
        wait = prefill_factor * (per_token * queued + per_attended * queued_attended) + held_seconds
        start_of_wait = (wait + brief - abs(wait - brief)) / 2  # The lesser of the two.
        decode = output_tokens * step_factor * stretch * (per_step + per_context * (context + prompt_tokens))
        own = wait + promptness * start_of_wait + prefill + decode
        running = requests * (_STALL * prefill + output_tokens * step_factor * per_context * prompt_tokens)
        coming = _FOLLOWERS * followers * prefill * prefill
        return own + running + coming + copy * (work - least_work) + crowding * fill

    if len(slots) <= _FEW_CANDIDATES:
        return np.array([*map(cost, cached.tolist(), held_seconds.tolist(), *table.tolist())])
    return cost(cached, held_seconds, *table)
