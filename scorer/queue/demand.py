"""Tells which requests are favoured: those of a higher priority, or of a tenant that asks for little."""

import math
from collections import OrderedDict
from dataclasses import dataclass

MAX_TENANTS = 1024
_HALF_LIFE_SECONDS = 20.0
# A tenant or a priority that has sent nothing for this long is forgotten.
_RECENT_SECONDS = 60.0
# A tenant is favoured if it asks for less than this part of its share. Within all of it, its targets are.
_MODEST_SHARE = 0.5


@dataclass(slots=True)
class _FadingSum:
    tokens: float = 0.0
    updated_at: float = -math.inf

    def add(self, tokens: float, now: float) -> float:
        self.tokens = self.tokens * math.exp2(min(0, self.updated_at - now) / _HALF_LIFE_SECONDS) + tokens
        self.updated_at = now
        return self.tokens


class Demand:
    """The uncached tokens that each tenant has recently asked for."""

    def __init__(self) -> None:
        self._tenants: OrderedDict[int, _FadingSum] = OrderedDict()
        """The one that has been silent for longest comes first."""
        self._total = _FadingSum()
        self._lowest_priority = 0
        self._lowest_priority_at = self._favoured_at = -math.inf

    def is_contested(self, now: float) -> bool:
        """Whether a favoured request has come recently, so that more are likely."""
        return now - self._favoured_at < _RECENT_SECONDS

    def add(self, tenant: int, priority: int, tokens: float, has_target: bool, now: float) -> bool:
        """Notes a request, and returns whether it is favoured."""
        tenants = self._tenants
        own = tenants[tenant] = tenants.get(tenant) or _FadingSum()
        tenants.move_to_end(tenant)
        share = own.add(tokens, now) / self._total.add(tokens, now)
        while len(tenants) > MAX_TENANTS or next(iter(tenants.values())).updated_at < now - _RECENT_SECONDS:
            tenants.popitem(last=False)
        if priority <= self._lowest_priority or now - self._lowest_priority_at > _RECENT_SECONDS:
            self._lowest_priority, self._lowest_priority_at = priority, now
        is_modest = share * len(tenants) < (1.01 if has_target else _MODEST_SHARE)
        is_favoured = priority > self._lowest_priority or is_modest
        if is_favoured:
            self._favoured_at = now
        return is_favoured
