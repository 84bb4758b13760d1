"""Estimates cached tokens from what we sent before, for holders with no events and for unscored requests."""

import numpy as np
from cachetools import FIFOCache

from scorer.estimates.sent import Marks, SentPrompts, marks_of
from scorer.index.holder import Holder
from scorer.load import Charge, EngineReport
from scorer.match import Column
from scorer.request import Request

_MAX_CONVERSATIONS = 65_536


class Estimator:
    """A holder that has sent no event yet may never send one, so its prompts are remembered from the start.

    They earn credit only while the holder is in `mask`.
    """

    def __init__(self) -> None:
        self.mask = 0
        """A bit for the slot of each holder whose cache is estimated."""
        self._sent = SentPrompts()
        self._open: dict[Holder, dict[Charge, tuple[Marks, int]]] = {}
        """For each holder that we remember, the marks of its open requests, and how many it had before."""
        self._conversations: FIFOCache[int, tuple[Holder, int, int]] = FIFOCache(_MAX_CONVERSATIONS)
        """The holder, tokens and `Holder.resets` of the last turn of each conversation."""

    def set_estimated(self, holder: Holder, is_estimated: bool) -> None:
        self.mask = self.mask | 1 << holder.slot if is_estimated else self.mask & ~(1 << holder.slot)

    def of_prompt(self, request: Request, mask: int, slots: int) -> Column:
        """By slot, the tokens of the request that the estimated holders of `mask` were sent before."""
        estimated = np.zeros(slots)
        for holders, reading in request.by_mask(mask & self.mask):
            if reading.reads_cache:
                self._sent.raise_expected(marks_of(reading), holders, estimated)
        return estimated

    def of_conversation(self, conversation: int, tokens: int, slots: int) -> Column | None:
        """By slot, how many of an unscored request's `tokens` its conversation has left there."""
        holder, earlier, resets = self._conversations.get(conversation, (None, 0, 0))
        if holder is None or holder.resets != resets:
            return None
        estimated = np.zeros(slots)
        estimated[holder.slot] = min(earlier, tokens)
        return estimated

    def open(self, charge: Charge, holder: Holder, request: Request | None, conversation: int | None) -> None:
        if conversation is not None:
            self._conversations[conversation] = holder, charge.prompt_tokens, holder.resets
        if request and self._remembers(holder):
            self._use(charge, holder, marks_of(request))

    def move(self, charge: Charge, before: Holder, successor: Charge, holder: Holder) -> None:
        """Follows a request that its first holder did not serve."""
        if before in self._open and (used := self._open[before].pop(charge, None)):
            self._sent.release(before, *used)
            if not holder.is_removed and self._remembers(holder):
                self._use(successor, holder, used[0])

    def end(self, charge: Charge, holder: Holder) -> None:
        if holder in self._open and (used := self._open[holder].pop(charge, None)):
            self._sent.release(holder, used[0], len(used[0]))

    def report(self, holder: Holder, report: EngineReport) -> None:
        if holder in self._open and self._remembers(holder) and report.kv_capacity_tokens:
            self._sent.set_size(holder, report.kv_capacity_tokens)

    def correct(self, holder: Holder, estimated_share: float, cached_share: float) -> None:
        if holder in self._open:
            self._sent.correct(holder, estimated_share, cached_share)

    def forget(self, holder: Holder) -> None:
        if self._open.pop(holder, None) is not None:
            self._sent.forget(holder)

    def _use(self, charge: Charge, holder: Holder, marks: Marks) -> None:
        if (known := self._sent.use(holder, marks)) is not None:
            self._open[holder][charge] = marks, known

    def _remembers(self, holder: Holder) -> bool:
        """Also drops the memory of a holder whose events have begun."""
        if holder.block_size and not self.mask >> holder.slot & 1:
            self.forget(holder)
            return False
        self._open.setdefault(holder, {})
        return True
