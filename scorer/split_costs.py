"""What it costs to compute a prompt on its decoder, and on a prefiller. The unit is a second."""

from dataclasses import dataclass

from scorer.decision import Decision
from scorer.load import Loads

# A prefill stalls every request that decodes beside it. A second in the middle of an answer counts as this
# much of a second before the first token, or as the share of the KV cache in use if that is more: a stalled
# request keeps its blocks, and in a full cache the next request waits for them.
_LEAST_STALL = 0.25
# Pulling a token's KV over RDMA takes about this share of the time of computing a prompt's first tokens.
_TRANSFER = 0.15
# A split request passes through a second engine's HTTP server and scheduler, which takes a few steps.
_HANDOVER_STEPS = 3


@dataclass(frozen=True, slots=True)
class WayCost:
    """The cost of one way to serve a request."""

    wait: float
    """For the prompts that are ahead of it."""
    compute: float
    stall: float
    """What its prefill costs the requests that decode there, or that wait for that engine."""
    transfer: float = 0.0

    @property
    def total(self) -> float:
        return self.wait + self.compute + self.stall + self.transfer


@dataclass(frozen=True, slots=True)
class SplitCosts:
    local: WayCost
    """The decoder computes what it lacks."""
    split: WayCost
    """The prefiller computes what it lacks, and the decoder pulls what it lacks."""


def compare(loads: Loads, decode: Decision, prefill: Decision, held: int, also_decodes: bool) -> SplitCosts:
    """`held` requests wait in the router for the prefiller, which may be one that `also_decodes`."""
    decoder, prefiller = decode.holder.slot, prefill.holder.slot
    wait, compute = _own_time(loads, decode)
    local = WayCost(wait, compute, compute * _stalled(loads, decoder))

    prefiller_wait, compute = _own_time(loads, prefill)
    stalled = held + (_stalled(loads, prefiller) if also_decodes else 0)
    speed = loads.traffic(decoder).speed
    transfer = _TRANSFER * decode.new_tokens * speed.per_token + _HANDOVER_STEPS * speed.per_step
    # The decoder gives the first token, so its backlog counts too. It shrinks while the prefiller works.
    wait = max(prefiller_wait, wait - compute)
    return SplitCosts(local, WayCost(wait, compute, compute * stalled, transfer))


def _stalled(loads: Loads, slot: int) -> float:
    report = loads.holders[slot].report
    return float(loads.requests[slot] * max(report.kv_use if report else 0, _LEAST_STALL))


def _own_time(loads: Loads, decision: Decision) -> tuple[float, float]:
    slot, cached = decision.holder.slot, decision.expected[decision.position]
    return loads.queued_seconds(slot), float(loads.prefill_seconds(slot, decision.prompt_tokens, cached))
