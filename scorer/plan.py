"""A request's one or two legs: a decoder, and a prefiller if splitting pays. See docs/disaggregation.md.

The cost rule picks once among the decoders and once among that decoder's prefillers, and `split_costs`
compares the two ways. The queue holds a request for one engine at a time. That is the plan's `lead`:
the decoder while it has no room, and otherwise the engine that computes the prompt.
"""

from collections.abc import Callable
from typing import NamedTuple

from scorer.decision import Candidates, Decision
from scorer.load import Loads
from scorer.split_costs import SplitCosts, compare

Decide = Callable[[Candidates], Decision]
"""Picks among other candidates, for the same request."""
SplitRule = Callable[[Decision, SplitCosts], bool]
"""Whether to split, given the decoder's pick."""


class Plan(NamedTuple):
    decode: Decision
    prefill: Decision | None = None
    """None if the decoder computes the prompt."""
    costs: SplitCosts | None = None
    """None if there was no prefiller to compare the decoder with."""
    best_prefill: Decision | None = None
    """The prefiller that `costs` are for, whether it is used or not."""
    is_led_by_prefill: bool = False

    @property
    def lead(self) -> Decision:
        return self.prefill if self.prefill and self.is_led_by_prefill else self.decode


def costs_less(decode: Decision, costs: SplitCosts) -> bool:
    return costs.split.total < costs.local.total


def plan_for(decode: Decision, decide: Decide, loads: Loads, pays: SplitRule) -> Plan:
    decoders = decode.candidates
    prefillers, must_split = decoders.prefillers.get(decode.holder), decode.holder in decoders.must_split
    if not (prefillers and prefillers.holders and (decode.prompt_tokens or must_split)):
        return Plan(decode)
    prefill = decide(prefillers)
    if prefill.holder is decode.holder:
        prefill = prefill.among(prefillers.slots != decode.holder.slot)
    slot = prefill.holder.slot
    costs = compare(loads, decode, prefill, loads.held.requests(slot), bool(decoders.mask >> slot & 1))
    if not (must_split or pays(decode, costs)):
        return Plan(decode, None, costs, prefill)
    slot = decode.holder.slot
    has_room = not loads.saturated >> slot & 1 and loads.has_room(slot, decode.kv_tokens)
    return Plan(decode, prefill, costs, prefill, is_led_by_prefill=has_room)


def settled(plan: Plan, lead: Decision, decide: Decide, loads: Loads, pays: SplitRule) -> Plan:
    """The plan to book, once the queue has placed its lead."""
    prefillers = plan.decode.candidates.prefillers
    if plan.is_led_by_prefill:
        plan = plan._replace(prefill=lead)
    elif prefillers.get(lead.holder) is prefillers.get(plan.decode.holder):
        plan = plan._replace(decode=lead)
    else:
        plan = plan_for(lead, decide, loads, pays)
    is_one_engine = plan.prefill and plan.prefill.holder.endpoint == plan.decode.holder.endpoint
    return plan._replace(prefill=None) if is_one_engine else plan
