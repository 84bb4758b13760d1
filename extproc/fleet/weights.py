"""Keeps the endpoints of each `weight` to their share of the requests.

Endpoints of equal weight form a class, inside which the cost rule is free. A class over its share gets
no new work, but keeps its conversations, unless another class falls well short of its own share.
"""

from collections import Counter
from collections.abc import Mapping

from extproc.fleet.endpoint import Endpoint
from scorer import Decision, Holder

# The shares are kept over about the last 500 requests.
_KEPT = 0.998
_WARMER_TOKENS = 64
_LEAST_SHARE = 0.8


class Shares:
    def __init__(self) -> None:
        self._requests: dict[str | None, dict[float, float]] = {}
        """For each model, the recent requests of each class."""

    def over_their_share(
        self, decision: Decision, endpoint_of: Mapping[Holder, Endpoint]
    ) -> frozenset[Endpoint]:
        expected: dict[Endpoint, float] = {}
        for holder, tokens in zip(decision.candidates.holders, decision.expected.tolist(), strict=True):
            expected[endpoint_of[holder]] = max(tokens, expected.get(endpoint_of[holder], 0))
        members = Counter(each.spec.weight for each in expected)
        requests = self._requests.get(decision.holder.model, {})
        per_weight = sum(requests.get(weight, 0) for weight in members) / sum(members.elements())
        due = {weight: weight * count * per_weight for weight, count in members.items()}
        over = {each for each in expected if requests.get(each.spec.weight, 0) > due[each.spec.weight] + 1}
        if all(requests.get(weight, 0) + 1 >= due[weight] * _LEAST_SHARE for weight in members):
            warm = max(tokens for each, tokens in expected.items() if each not in over) + _WARMER_TOKENS
            over = {each for each in over if expected[each] <= warm}
        return frozenset(over)

    def count(self, holder: Holder, weight: float) -> None:
        before = self._requests.get(holder.model, {})
        requests = {each: count * _KEPT for each, count in before.items() if count > 0.01}
        requests[weight] = requests.get(weight, 0) + 1
        self._requests[holder.model] = requests
