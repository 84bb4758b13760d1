"""What it would cost to send a request to each holder."""

from typing import Protocol

from scorer.load import Loads
from scorer.match import Column, Slots

_LEFT_OUT = 1e12


class Policy(Protocol):
    def costs(
        self,
        loads: Loads,
        slots: Slots,
        prompt_tokens: int,
        cached: Column,
        max_output_tokens: int | None,
        now: float,
    ) -> Column:
        """One finite cost for each of `slots`, where `cached` tokens are expected. Changes no state."""


class DefaultPolicy:
    def costs(
        self,
        loads: Loads,
        slots: Slots,
        prompt_tokens: int,
        cached: Column,
        max_output_tokens: int | None,
        now: float,
    ) -> Column:
        running = loads.running[slots]
        costs = loads.queued_tokens[slots] + 8 * (prompt_tokens - cached)
        costs[running > 1.25 * running.sum() / len(slots) + 8] += _LEFT_OUT
        return costs
