"""What `explain` adds in a pool with roles: the prefillers, and why the request would or would not split."""

from dataclasses import asdict
from typing import Any

from scorer.plan import Plan
from scorer.split_costs import WayCost

_WHY_WHOLE = {
    "unsplittable": "one transfer cannot serve this request",
    "no_time": "the proxy gives no time for a prefill",
}


def add_split(answer: dict[str, Any], plan: Plan, stays_whole: str | None) -> None:
    """`answer` is the explanation of the decoder's pick."""
    if prefill := plan.prefill or plan.best_prefill:
        rows = {(row["address"], row["rank"]): row for row in answer["endpoints"] if row["cost"] is None}
        for at, holder in enumerate(prefill.candidates.holders):
            if row := rows.get((holder.endpoint, holder.rank)):
                expected, cost = int(prefill.view.known[at]), float(prefill.costs[at])
                row |= {"expected_tokens": expected, "cost": cost, "skipped": None}
    costs = plan.costs
    answer["split"] = {
        "prefiller": plan.prefill and plan.prefill.holder.endpoint,
        "prefiller_rank": plan.prefill and plan.prefill.holder.rank,
        "why": _why(plan, stays_whole),
        "costs": costs and {"local": _described(costs.local), "split": _described(costs.split)},
    }


def _described(cost: WayCost) -> dict[str, float]:
    return asdict(cost) | {"total": cost.total}


def _why(plan: Plan, stays_whole: str | None) -> str:
    is_cheaper = plan.costs and plan.costs.split.total < plan.costs.local.total
    if plan.prefill:
        return "that costs less than on the decoder" if is_cheaper else "the decoder cannot serve alone"
    if stays_whole:
        return _WHY_WHOLE[stays_whole]
    if plan.costs and not is_cheaper:
        return "computing the prompt on the decoder costs no more"
    return "no prefiller can work with this decoder now"
