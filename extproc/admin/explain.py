"""The admin port's answers: why a request would go where, and where two prompts part."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from scorer import Decision, Holder, Request, Scale, cached_tokens, score
from scorer.plan import Plan
from scorer.request import TokenIds, common_tokens

_SHOWN_TOKENS = 24
_WHY_WHOLE = {
    "unsplittable": "one transfer cannot serve this request",
    "no_time": "the proxy gives no time for a prefill",
}


def explain(
    fleet: Fleet,
    request: Request,
    decision: Decision | None,
    skipped: Mapping[Endpoint, str],
    scale: Scale,
    with_tokens: bool,
) -> dict[str, Any]:
    """Gives a row for each endpoint. Of several ranks it shows the picked one, or else the longest match."""
    router = fleet.router
    holders = list(fleet.catalog.endpoint_of)
    cached, scores = dict.fromkeys(holders, 0), dict.fromkeys(holders, 0.0)
    for mask, reading in request.by_mask(sum([1 << holder.slot for holder in holders])):
        alike = [holder for holder in holders if mask >> holder.slot & 1]
        if not reading.has_hidden_key:
            cached |= cached_tokens(router.index, reading, alike)
            scores |= score(router.index, reading, alike, scale)
    positions = {holder: at for at, holder in enumerate(decision.candidates.holders)} if decision else {}
    picked = decision.holder if decision else None

    def describe(holder: Holder) -> dict[str, Any]:
        at = positions.get(holder)
        reading = request.as_read_by(holder.slot)
        is_estimate = router.is_estimated(holder) or (reading and reading.has_hidden_key)
        estimated = decision.view.estimated if decision and is_estimate else None
        return {
            "rank": holder.rank,
            "cached_tokens": cached[holder] if holder.model == request.model else 0,
            "score": scores[holder],
            "expected_tokens": int(decision.view.known[at]) if decision and at is not None else None,
            "estimated_tokens": int(estimated[at]) if estimated is not None and at is not None else None,
            "prompt_tokens": reading.prompt_tokens if reading else None,
            "in_flight": router.running(holder),
            "queued_tokens": int(router.loads.queued_tokens[holder.slot]),
            "predicted_ttft_seconds": router.ttft_seconds(decision, at)
            if decision and at is not None
            else None,
            "is_speed_measured": router.loads.holders[holder.slot].speed.is_measured,
            "cost": float(decision.costs[at]) if decision and at is not None else None,
        }

    rows = []
    for endpoint in fleet.endpoints.values():
        shown = max(
            endpoint.holders, key=lambda holder: (holder is picked, holder in positions, cached[holder])
        )
        reason = skipped.get(endpoint) or (None if shown in positions else "above max_waiting")
        rows.append({"address": endpoint.address, **describe(shown), "skipped": reason})
        if len(endpoint.ranks) > 1:
            ranks = (rank.holder for _, rank in sorted(endpoint.ranks.items()))
            rows[-1]["cached_tokens_by_rank"] = [describe(holder)["cached_tokens"] for holder in ranks]
    as_picked = (request.as_read_by(picked.slot) if picked else None) or request
    answer: dict[str, Any] = {"prompt_tokens": as_picked.prompt_tokens}
    if with_tokens:
        token_ids = [prompt.tokens.tolist() for prompt in as_picked.prompts]
        answer["token_ids"] = token_ids if len(token_ids) > 1 else token_ids[0]
    answer["picked_rank"] = fleet.catalog.endpoint_of[picked].rank_shown(picked) if picked else None
    why = _why(decision)
    if (
        decision
        and decision.is_cold
        and not router.loads.has_spare(decision.holder.slot, decision.new_tokens)
    ):
        why += "; it would wait, since the rest of that cache is kept for paused sessions"
    return answer | {"picked": picked.endpoint if picked else None, "why": why, "endpoints": rows}


def _why(decision: Decision | None) -> str:
    if decision is None:
        return "no endpoint can take this request now"
    if len(decision.costs) == 1:
        return "it is the only endpoint that can take this request"
    expected, most = int(decision.expected[decision.position]), int(decision.expected.max())
    if decision.estimated_tokens > decision.view.known[decision.position] and expected == most:
        return f"it probably holds {most} of {decision.prompt_tokens} tokens, since we sent them there"
    if expected < most:
        return f"another endpoint holds {most - expected} more tokens, but its load costs more than they save"
    if most > decision.expected.min() and (decision.expected == most).sum() == 1:
        return f"it holds the longest prefix, {most} of {decision.prompt_tokens} tokens"
    holding = f"among those that hold {most} tokens" if most else "and none holds the prefix"
    if (decision.costs == decision.costs[decision.position]).sum() > 1:
        return f"it is next in turn of the least loaded, {holding}"
    return f"it is the least loaded, {holding}"


def add_split(answer: dict[str, Any], plan: Plan, stays_whole: str | None) -> None:
    """Adds the prefillers to the explanation of a decoder's pick, and why it would or would not split."""
    if prefill := plan.prefill or plan.best_prefill:
        rows = {(row["address"], row["rank"]): row for row in answer["endpoints"] if row["cost"] is None}
        for at, holder in enumerate(prefill.candidates.holders):
            if row := rows.get((holder.endpoint, holder.rank)):
                expected, cost = int(prefill.view.known[at]), float(prefill.costs[at])
                row |= {"expected_tokens": expected, "cost": cost, "skipped": None}
    ways = {"local": plan.costs.local, "split": plan.costs.split} if plan.costs else {}
    answer["split"] = {
        "prefiller": plan.prefill and plan.prefill.holder.endpoint,
        "prefiller_rank": plan.prefill and plan.prefill.holder.rank,
        "why": _why_split(plan, stays_whole),
        "costs": {way: asdict(cost) | {"total": cost.total} for way, cost in ways.items()} or None,
    }


def _why_split(plan: Plan, stays_whole: str | None) -> str:
    is_cheaper = plan.costs and plan.costs.split.total < plan.costs.local.total
    if plan.prefill:
        return "that costs less than on the decoder" if is_cheaper else "the decoder cannot serve alone"
    if stays_whole:
        return _WHY_WHOLE[stays_whole]
    if plan.costs and not is_cheaper:
        return "computing the prompt on the decoder costs no more"
    return "no prefiller can work with this decoder now"


def compare(fleet: Fleet, first: Request, second: Request) -> dict[str, Any]:
    """Where the second request stops being able to reuse the first one's blocks."""
    one, other = first.prompts[-1], second.prompts[-1]
    apart = [name for name in ("model", "adapter", "salt") if getattr(first, name) != getattr(second, name)]
    shared = 0 if apart else common_tokens(one.tokens, other.tokens)
    model = fleet.models[second.model]

    def text(tokens: TokenIds) -> str | None:
        return None if apart or model.settings.tokenize == "engine" else model.decode(tokens.tolist())

    return {
        "differs_in": apart,
        "shared_tokens": shared,
        "first_tokens": one.length,
        "second_tokens": other.length,
        "before": text(one.tokens[max(shared - _SHOWN_TOKENS, 0) : shared]),
        "first": text(one.tokens[shared : shared + _SHOWN_TOKENS]),
        "second": text(other.tokens[shared : shared + _SHOWN_TOKENS]),
    }
