"""The work on each holder, in columns by slot, so that a pick costs the same for any fleet."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class EngineReport:
    """What an engine's own metrics say."""

    running: int
    waiting: int
    kv_use: float
    kv_capacity_tokens: int | None = None


@dataclass(slots=True, eq=False)
class Charge:
    """What one booking adds to a holder's load."""

    slot: int
    queued_tokens: float


class Loads:
    def __init__(self) -> None:
        self.running = np.zeros(0)
        """Requests that we booked and that have not ended."""
        self.queued_tokens = np.zeros(0)
        """Their prompt tokens that are neither cached nor announced yet."""
        self.reports: dict[int, tuple[EngineReport, float]] = {}

    def open(self, slot: int) -> None:
        """Starts a holder with no load. Charges of the slot's last holder are never released."""
        if slot >= len(self.running):
            more = slot + 1 - len(self.running)
            self.running = np.pad(self.running, (0, more))
            self.queued_tokens = np.pad(self.queued_tokens, (0, more))
        self.running[slot] = self.queued_tokens[slot] = 0
        self.reports.pop(slot, None)

    def charge(
        self, slot: int, prompt_tokens: int, new_tokens: int, max_output_tokens: int | None, now: float
    ) -> Charge:
        self.running[slot] += 1
        self.queued_tokens[slot] += new_tokens
        return Charge(slot, new_tokens)

    def prefilled(self, charge: Charge, tokens_left: int, now: float) -> None:
        """The request's blocks were announced, but for `tokens_left`."""
        if tokens_left < charge.queued_tokens:
            self.queued_tokens[charge.slot] -= charge.queued_tokens - tokens_left
            charge.queued_tokens = tokens_left

    def release(self, charge: Charge, now: float) -> None:
        self.prefilled(charge, 0, now)
        self.running[charge.slot] -= 1

    def report(self, slot: int, report: EngineReport, now: float) -> None:
        self.reports[slot] = report, now
