"""Which LoRA adapters each holder has loaded, and what it costs to send it another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from scorer.index.holder import Holder
from scorer.load import Charge, Loads
from scorer.match import Column

# Costs are in prompt tokens. Loading an adapter takes about as long as a medium prompt.
_LOAD_COST = 4_000
# Uneven load is priced in usual prompts, so this cap lets a busy adapter spread when prompts are short.
_LOAD_COST_PROMPTS = 3
# With every slot taken, a request waits until all the requests of another adapter have ended.
_SLOT_COST = 40_000
_MAX_REMEMBERED = 64


@dataclass(slots=True)
class _Loaded:
    open_requests: dict[str, int] = field(default_factory=dict)
    recent: dict[str, None] = field(default_factory=dict)
    """Oldest first. vLLM reports only the adapters in use, but keeps the last ones loaded."""


class Adapters:
    """Combines our own bookings, which are immediate, with the engines' reports."""

    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._by_slot: dict[int, _Loaded] = {}
        self._adapter_of: dict[Charge, tuple[_Loaded, str]] = {}

    def reset(self, holder: Holder) -> None:
        """After a restart, only the adapters of open requests can be loaded."""
        if loaded := self._by_slot.get(holder.slot):
            loaded.recent = dict.fromkeys(loaded.open_requests)

    def drop_holder(self, holder: Holder) -> None:
        self._by_slot.pop(holder.slot, None)

    def open(self, charge: Charge, adapter: str) -> None:
        loaded = self._by_slot.setdefault(charge.slot, _Loaded())
        loaded.open_requests[adapter] = loaded.open_requests.get(adapter, 0) + 1
        loaded.recent.pop(adapter, None)
        loaded.recent[adapter] = None
        if len(loaded.recent) > _MAX_REMEMBERED:
            del loaded.recent[next(iter(loaded.recent))]
        self._adapter_of[charge] = loaded, adapter

    def end(self, charge: Charge) -> str | None:
        """Returns the adapter that the request used."""
        if charge not in self._adapter_of:
            return None
        loaded, adapter = self._adapter_of.pop(charge)
        if others := loaded.open_requests.pop(adapter) - 1:
            loaded.open_requests[adapter] = others
        return adapter

    def costs(self, adapter: str, holders: Sequence[Holder], now: float) -> Column:
        return np.array([self._cost(adapter, holder.slot, now) for holder in holders], np.float64)

    def _cost(self, adapter: str, slot: int, now: float) -> float:
        loaded = self._by_slot.get(slot) or _Loaded()
        report = self._loads.last_report(slot, now)
        in_use = loaded.open_requests.keys() | ((report and report.adapters) or ())
        slots = (report and report.max_adapters) or _MAX_REMEMBERED
        # Each adapter beyond the slots takes turns with the others.
        too_many = max(0, len(in_use | {adapter}) - slots)
        if adapter in in_use:
            return _SLOT_COST * too_many // 2
        if too_many:
            return _LOAD_COST + _SLOT_COST * too_many
        if adapter in list(loaded.recent)[-slots:]:
            return 0
        # A slot that was never used is better than one whose adapter may be wanted again.
        load_cost = min(_LOAD_COST, _LOAD_COST_PROMPTS * self._loads.traffic(slot).usual_prompt_tokens)
        return load_cost * (1 if len(loaded.recent) < slots else 2)
