"""Which holders a scored request may take, when the one that it would pick has no room."""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from scorer.decision import Decision
from scorer.load import Loads
from scorer.match import Column
from scorer.saturation import backlog_limit

Flags = NDArray[np.bool_]
"""One for each of a decision's candidates."""

_COLD_SHARE = 0.8
# A holder is as warm as the pick if it lacks less of the prompt than this part of the backlog limit.
_AS_WARM = 0.3
# A request leaves its warm holder once it has waited this many times as long as computing its prefix again
# would take. A second copy takes KV cache from others, so it only goes where there is plenty.
_PATIENCE = 2.0
_PLENTY_KV_USE = 0.8
# While a request waits for its pick, it accepts a cost that is higher by this much for each token's time.
_WAIT_COST = 2.0
# Past its longest wait, a request of this many times the usual uncached tokens goes to a part of the fleet.
_LARGE = 2.0
_SHARE_FOR_LARGE = 1 / 3
# And a request that is not favoured keeps off this part, while favoured requests are about.
_SHARE_FOR_FAVOURED = 1 / 8


class Kind(IntEnum):
    """Sets which holders count as having room for a request."""

    FAVOURED = 0
    """It may use the room that is kept in reserve."""
    USUAL = 1
    COLD = 2
    """It is mostly uncached, so it must also keep out of caches that are crowded with conversations."""


OpenMasks = Sequence[int]
"""For each `Kind`, a bit for every holder's slot that has room."""


def kind_of(decision: Decision, is_favoured: bool) -> Kind:
    if is_favoured:
        return Kind.FAVOURED
    return Kind.COLD if decision.new_tokens > _COLD_SHARE * decision.prompt_tokens else Kind.USUAL


def mask_of(decision: Decision, flags: Flags) -> int:
    if flags.all():
        return decision.candidates.mask
    return sum([1 << slot for slot in decision.candidates.slots[flags].tolist()])


def flags_of(decision: Decision, mask: int) -> Flags:
    slots, bits = decision.candidates.slots, decision.candidates.mask
    packed = np.frombuffer((mask & bits).to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little")[slots].view(np.bool_)


def cheapest(decision: Decision, flags: Flags) -> Decision:
    """The same decision, for the cheapest of the flagged candidates."""
    if flags[decision.position]:
        return decision
    return decision._replace(position=int(np.where(flags, decision.costs, np.inf).argmin()))


def as_warm(decision: Decision, loads: Loads) -> Flags:
    """The candidates that hold about as much of the prompt as the pick does, and its adapter."""
    return _extra_tokens(decision) <= _AS_WARM * backlog_limit(loads.traffic(decision.holder.slot))


def worth_a_copy(decision: Decision, loads: Loads, open_masks: OpenMasks, waited_s: float) -> Flags:
    """The colder candidates that have room, and that the request has waited long enough to move to."""
    slots, extra = decision.candidates.slots, _extra_tokens(decision)
    waited_tokens = waited_s * loads.traffic(decision.holder.slot).prefill_rate
    is_idle = loads.requests[slots] == 0
    has_plenty = (loads.cache_use[slots] <= _PLENTY_KV_USE) & flags_of(decision, open_masks[Kind.COLD])
    worth: Flags = (is_idle & (extra <= waited_tokens)) | (has_plenty & (extra * _PATIENCE <= waited_tokens))
    return worth


def worth_the_wait(decision: Decision, loads: Loads, waited_s: float) -> Flags:
    """The candidates that are idle, or cost no more than the pick does with the wait so far added."""
    waited_tokens = waited_s * loads.traffic(decision.holder.slot).prefill_rate
    is_cheap = decision.costs <= decision.costs[decision.position] + _WAIT_COST * waited_tokens
    worth: Flags = is_cheap | (loads.requests[decision.candidates.slots] == 0)
    return worth


def overflow(decision: Decision, loads: Loads, must_give_way: bool) -> Decision:
    """Places a request that is sent on although no holder has room.

    An engine serves its own queue in order of arrival. If such requests went everywhere, every later request
    would wait behind them, however small or favoured. So they are kept to the holders with the highest slots.
    """
    slots, new = decision.candidates.slots, decision.new_tokens
    count = len(slots)
    if must_give_way:
        count -= math.ceil(len(slots) * _SHARE_FOR_FAVOURED)
    # A large request with most of its prompt cached would do more harm by moving.
    if new > _LARGE * loads.traffic(slots[0]).usual_new_tokens and 2 * new > decision.prompt_tokens:
        count = min(count, math.ceil(len(slots) * _SHARE_FOR_LARGE))
    return cheapest(decision, slots >= np.sort(slots)[-max(1, count)])


def _extra_tokens(decision: Decision) -> Column:
    """What each candidate would have to compute beyond what the pick would."""
    saved = (
        decision.expected if decision.adapter_costs is None else decision.expected - decision.adapter_costs
    )
    extra: Column = saved[decision.position] - saved
    return extra
