"""What it costs to send a holder a request for a LoRA adapter."""

from scorer.load import MAX_ADAPTERS, Loads

# Costs are in prompt tokens. Loading an adapter takes about as long as a medium prompt.
_LOAD_COST = 4_000
# Uneven load is priced in usual prompts, so this cap lets a busy adapter spread when prompts are short.
_LOAD_COST_PROMPTS = 3
# With every slot taken, a request waits until all the requests of another adapter have ended.
_SLOT_COST = 40_000


def adapter_cost(loads: Loads, slot: int, adapter: str, now: float) -> float:
    """Combines our own bookings, which are immediate, with the engine's report."""
    state, report = loads.holders[slot], loads.last_report(slot, now)
    in_use = state.open.adapters.keys() | ((report and report.adapters) or ())
    slots = (report and report.max_adapters) or MAX_ADAPTERS
    # Each adapter beyond the slots takes turns with the others.
    too_many = max(0, len(in_use | {adapter}) - slots)
    if adapter in in_use:
        return _SLOT_COST * too_many // 2
    if too_many:
        return _LOAD_COST + _SLOT_COST * too_many
    if adapter in list(state.recent_adapters)[-slots:]:
        return 0
    # A slot that was never used is better than one whose adapter may be wanted again.
    load_cost = min(_LOAD_COST, _LOAD_COST_PROMPTS * state.traffic.usual_prompt_tokens)
    return load_cost * (1 if len(state.recent_adapters) < slots else 2)
