"""A request from its pick until its end. It does no I/O, and takes the time as an argument."""

from collections.abc import Mapping

from extproc.engines.adapter import UsageReader
from extproc.fleet.audits import Prediction
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from scorer import Decision


class Route:
    """Where a request goes. It is booked there as load until `end`, and keeps none of its token ids."""

    def __init__(
        self,
        fleet: Fleet,
        metrics: Metrics,
        decision: Decision,
        outcome: str,
        request_id: str | None,
        now: float,
        *,
        targets: list[str],
        headers: Mapping[str, str],
        scores: Mapping[str, float] | None,
        prediction: Prediction | None,
    ) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._matches = decision.matches
        self._request_id = request_id
        self._prediction = prediction
        self._usage: UsageReader | None = None
        self._booking = fleet.router.book(decision, now)
        self.endpoint: Endpoint = fleet.catalog.endpoint_of[decision.holder]
        self.cached_tokens = decision.cached_tokens(decision.holder)
        self.outcome = outcome
        """`scored`, or the reason why the request was routed by load alone."""
        self.targets = targets
        """The picked endpoint, and then its fallbacks."""
        self.headers = headers
        """The headers that the engine must get."""
        self.scores = scores

    @property
    def reads_response(self) -> bool:
        return self._usage is not None

    def served_by(self, target: str, now: float) -> bool:
        """Follows a request that the proxy has retried on another endpoint. Returns whether it moved."""
        if target == self.endpoint.target:
            return False
        self._prediction = None
        endpoint = next((each for each in self._fleet.endpoints.values() if each.target == target), None)
        if endpoint is None:
            return False
        # The retry carried the same rank header.
        before = self._booking.holder
        position = 0 if before.is_removed else self.endpoint.rank_position(before) or 0
        holders = sorted(endpoint.holders, key=lambda holder: holder.rank)
        holder = holders[position % len(holders)]
        self.endpoint, self._booking = endpoint, self._fleet.router.move(self._booking, holder, now)
        self.cached_tokens = sum(match.cached_tokens(holder) for match in self._matches)
        self._metrics.moved.inc()
        return True

    def responded(self, status: int) -> None:
        if self._prediction and status == 200:
            self._usage = self.endpoint.engine.usage_reader()

    def read_response(self, chunk: bytes, is_last: bool) -> None:
        if self._usage:
            self._usage.feed(chunk)
            if is_last:
                self._finish_audit(is_whole=True)

    def end(self, now: float) -> None:
        booking = self._booking
        if booking.is_unannounced and (rank := self.endpoint.ranks.get(booking.holder.rank)):
            self.endpoint.counters.unannounced += 1
            rank.stream.expect_events(now)
        self._fleet.router.release(booking)
        self._finish_audit(is_whole=False)

    def _finish_audit(self, is_whole: bool) -> None:
        reader, self._usage = self._usage, None
        if reader and self._prediction and ((usage := reader.usage()) or is_whole):
            self.endpoint.audits.add(self._prediction, usage, self._request_id)
