"""What a simulation measures. Times count from a request's arrival at the router."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fleetsim.engine.job import EngineSettings

# A good request, as NVIDIA's study of routing rules on H100s defines it.
_GOOD_TPOT_S = 0.252
_GOOD_SLOWDOWN = 3.46625


@dataclass(slots=True)
class Timing:
    """When one request came, got its first token and ended."""

    tenant: str
    arrived_at: float
    first_token_at: float | None = None
    """Stays None if the request is refused."""
    ended_at: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The hit on the engine that computed the prompt."""
    output_tokens: int = 0
    is_split: bool = False
    conversation: int = 0


@dataclass(frozen=True, slots=True)
class TenantOutcome:
    """The times are None if all the tenant's requests were refused."""

    requests: int
    refused: int
    ttft_p50_s: float | None
    ttft_p99_s: float | None


@dataclass(frozen=True, slots=True)
class Outcome:
    hit_rate: float
    """Cached prompt tokens as a share of all prompt tokens, as the engines count them."""
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    ttft_max_s: float
    """The longest wait for a first token."""
    e2e_mean_s: float
    goodput: float
    """Good requests a second, over the time in which requests came. A good one takes at most 252 ms for each
    output token, and at most 3.47 times as long in all as it would uncached on an idle engine."""
    goodput_tokens: float
    """The prompt tokens of the good requests, a second."""
    output_tokens_per_s: float
    """From the start of the trace to the end of its last answer."""
    refused: int
    """Requests that the policy turned away. They count in none of the times."""
    tenants: dict[str, TenantOutcome]
    """Empty if no request names a tenant."""
    tpot_mean_s: float = 0.0
    """The time per output token after the first, as a mean over the requests."""
    split_share: float = 0.0
    """The share of the requests that went to a prefiller."""
    session_mean_s: float = 0.0
    """From a conversation's first request to the end of its last answer, pauses included."""


def summarize(timings: Sequence[Timing], engine: EngineSettings, warm_up_s: float = 0.0) -> Outcome:
    served = [each for each in timings if each.first_token_at is not None]
    good = [each for each in served if each.arrived_at >= warm_up_s and _is_good(each, engine)]
    serving_s = max(each.ended_at for each in served)
    arriving_s = timings[-1].arrived_at - warm_up_s or serving_s
    ttfts = _ttfts(served)
    p50, p90, p99 = np.percentile(ttfts, (50, 90, 99)).tolist()
    by_tenant = defaultdict(list)
    if any(each.tenant for each in timings):
        for each in timings:
            by_tenant[each.tenant].append(each)
    started_at = {each.conversation: each.arrived_at for each in reversed(timings)}
    lasted = {each.conversation: each.ended_at - started_at[each.conversation] for each in timings}
    return Outcome(
        hit_rate=sum(each.cached_tokens for each in served) / sum(each.prompt_tokens for each in served),
        ttft_mean_s=float(np.mean(ttfts)),
        ttft_p50_s=p50,
        ttft_p90_s=p90,
        ttft_p99_s=p99,
        ttft_max_s=max(ttfts),
        e2e_mean_s=float(np.mean([each.ended_at - each.arrived_at for each in served])),
        goodput=len(good) / arriving_s,
        goodput_tokens=sum(each.prompt_tokens for each in good) / arriving_s,
        output_tokens_per_s=sum(each.output_tokens for each in served) / serving_s,
        refused=len(timings) - len(served),
        tenants={name: _of_tenant(own) for name, own in sorted(by_tenant.items())},
        tpot_mean_s=float(np.mean(_tpots(served) or [0.0])),
        split_share=sum(each.is_split for each in served) / len(served),
        session_mean_s=float(np.mean(list(lasted.values()))),
    )


def _is_good(timing: Timing, engine: EngineSettings) -> bool:
    longest_s = _GOOD_SLOWDOWN * engine.seconds_alone(timing.prompt_tokens, timing.output_tokens)
    is_steady = all(tpot <= _GOOD_TPOT_S for tpot in _tpots([timing]))
    return is_steady and timing.ended_at - timing.arrived_at <= longest_s


def _ttfts(timings: Sequence[Timing]) -> list[float]:
    return [each.first_token_at - each.arrived_at for each in timings if each.first_token_at is not None]


def _tpots(timings: Sequence[Timing]) -> list[float]:
    return [
        (each.ended_at - each.first_token_at) / (each.output_tokens - 1)
        for each in timings
        if each.first_token_at is not None and each.output_tokens > 1
    ]


def _of_tenant(timings: Sequence[Timing]) -> TenantOutcome:
    ttfts = _ttfts(timings)
    p50, p99 = np.percentile(ttfts, (50, 99)).tolist() if ttfts else (None, None)
    return TenantOutcome(len(timings), len(timings) - len(ttfts), p50, p99)
