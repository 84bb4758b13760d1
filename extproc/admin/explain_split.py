"""What `explain` adds in a pool with roles: the prefillers, and why the request would or would not split."""

from dataclasses import asdict
from typing import Any

from scorer.split import Legs, WayCost

_WHY_WHOLE = {
    "unsplittable": "one transfer cannot serve this request",
    "no_time": "the proxy gives no time for a prefill",
}


def add_split(answer: dict[str, Any], legs: Legs, stays_whole: str | None) -> None:
    """`answer` is the explanation of the decoder's pick."""
    if prefill := legs.prefill or legs.best_prefill:
        rows = {(row["address"], row["rank"]): row for row in answer["endpoints"] if row["cost"] is None}
        for at, holder in enumerate(prefill.candidates.holders):
            if row := rows.get((holder.endpoint, holder.rank)):
                expected, cost = int(prefill.confirmed_or_booked[at]), float(prefill.costs[at])
                row |= {"expected_tokens": expected, "cost": cost, "skipped": None}
    costs = legs.costs
    answer["split"] = {
        "prefiller": legs.prefill and legs.prefill.holder.endpoint,
        "prefiller_rank": legs.prefill and legs.prefill.holder.rank,
        "why": _why(legs, stays_whole),
        "costs": costs and {"local": _described(costs.local), "split": _described(costs.split)},
    }


def _described(cost: WayCost) -> dict[str, float]:
    return asdict(cost) | {"total": cost.total}


def _why(legs: Legs, stays_whole: str | None) -> str:
    is_cheaper = legs.costs and legs.costs.split.total < legs.costs.local.total
    if legs.prefill:
        return "that costs less than on the decoder" if is_cheaper else "the decoder cannot serve alone"
    if stays_whole:
        return _WHY_WHOLE[stays_whole]
    if legs.costs and not is_cheaper:
        return "computing the prompt on the decoder costs no more"
    return "no prefiller can work with this decoder now"
