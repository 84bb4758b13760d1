"""The seconds that it adds to send a holder a request for a LoRA adapter."""

from scorer.load import MAX_ADAPTERS, Loads

# Loading an adapter takes about as long as this many prompt tokens, and stalls the engine as they do.
_LOAD_TOKENS = 4_000


def adapter_cost(loads: Loads, slot: int, adapter: str, now: float) -> float:
    """Combines our own bookings, which are immediate, with the engine's report."""
    state, report = loads.holders[slot], loads.last_report(slot, now)
    in_use = state.open.adapters.keys() | ((report and report.adapters) or ())
    slots = (report and report.max_adapters) or MAX_ADAPTERS
    # Each adapter beyond the slots takes turns with the others.
    too_many = max(0, len(in_use | {adapter}) - slots)
    speed = state.traffic.speed
    # With every slot taken, a request waits until all the requests of another adapter have ended.
    turn = state.traffic.usual_output_tokens * speed.step_seconds(float(loads.context_tokens[slot]))
    if adapter in in_use:
        return turn * too_many / 2
    load = speed.prefill_seconds(_LOAD_TOKENS)
    if too_many:
        return load + turn * too_many
    if adapter in list(state.recent_adapters)[-slots:]:
        return 0
    # A slot that was never used is better than one whose adapter may be wanted again.
    return load * (1 if len(state.recent_adapters) < slots else 2)
