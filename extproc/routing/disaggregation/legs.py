"""The two legs of a split request. Each is booked, judged and released on its own. It does no I/O."""

from collections.abc import Callable

from extproc.routing.request import Refused, Summary
from extproc.routing.routed import Route
from scorer.split import Splitter

# A short reply can overtake the answer of the prefiller that ran beside its decoder.
_LATE_ANSWER_SECONDS = 1.0


class PrefillLeg(Route):
    """The prefiller's part. It has the prediction, since the decoder's reply reports the prefiller's hit."""

    _is_settled = False

    @property
    def rank_position(self) -> int | None:
        return self.endpoint.rank_position(self._booking.holder)

    @property
    def expects_audit(self) -> bool:
        return self._prediction is not None

    def finish(self, status: int | None, now: float) -> None:
        """The prefiller has answered, or with no status has failed to. The audit waits for the reply."""
        self._settle("ok" if status == 200 else "failed")
        audit = self._prediction, self._usage
        self._prediction = self._usage = None
        self.responded(status or 502, now)
        super().end(now)
        super().cancel()
        self._prediction, self._usage = audit

    def follow_by_reports(self, now: float) -> None:
        """A sidecar makes the call. So the engine's events and reports must tell when it has ended."""
        self._context.fleet.router.detach(self._booking, now)

    def read_reply(self, chunk: bytes, is_last: bool) -> None:
        """Takes a piece of the decoder's reply."""
        self._usage = self._usage or self.endpoint.engine.usage_reader()
        self.read_response(chunk, is_last)
        if is_last:
            self._prediction = None

    def end_reply(self) -> int | None:
        """Returns the length of the output, if the reply was read and told it."""
        self._finish_audit(is_whole=False)
        return self._output_tokens

    def lose_sight(self, now: float) -> None:
        self._settle("unseen")
        self.detach(now)

    def cancel(self) -> None:
        self._settle("cancelled")
        super().cancel()

    def end(self, now: float) -> None:
        if self._settle("cancelled"):
            super().end(now)

    def _settle(self, result: str) -> bool:
        """Counts the leg's first result. Returns whether this was it."""
        if self._is_settled:
            return False
        prefills = self.endpoint.counters.prefills
        self._is_settled, prefills[result] = True, prefills.get(result, 0) + 1
        return True


class SplitRoute(Route):
    """The decoder's part, and the whole request as the proxy sees it."""

    prefill: PrefillLeg | None = None
    """None once the decoder must compute the prompt after all."""
    is_through_sidecar = False
    stop_prefill: Callable[[float], object] | None = None
    """Stops the call to the prefiller after so many seconds. It is None unless that call is under way."""
    interrupt: Callable[[], object] | None = None
    """Makes the proxy's stream look at `failure`, for as long as there is one."""
    _splitter: Splitter

    def pull_from(self, prefill: PrefillLeg, splitter: Splitter) -> None:
        self.prefill, self._splitter = prefill, splitter
        splitter.pulls(self._booking)

    def compute_alone(self, now: float) -> None:
        if self.prefill:
            self.prefill.cancel()
        self.prefill = None
        self._booking = self._context.fleet.router.move(self._booking, self._booking.holder, now)

    def fail(self, failure: Refused) -> None:
        if self.interrupt:
            # The decoder is not to blame, so it must not look as if a client had given up on it.
            self.failure, self._status = failure, failure.status
            self.interrupt()

    @property
    def summary(self) -> Summary:
        own, prefill = super().summary, self.prefill
        if prefill is None:
            return own
        return own._replace(cached_tokens=prefill.cached_tokens, prefiller=prefill.endpoint.address)

    @property
    def reads_response(self) -> bool:
        return self._status == 200 and bool(self.prefill and self.prefill.expects_audit)

    def served_by(self, target: str, now: float) -> bool:
        has_moved = super().served_by(target, now)
        if has_moved and self.prefill:
            self._splitter.pulls(self._booking)
        return has_moved

    def responded(self, status: int, now: float) -> None:
        if status >= 400 and self.stop_prefill:
            self.stop_prefill(0)
        if not (self.prefill and self.is_through_sidecar):
            super().responded(status, now)
            return
        if status >= 500:
            # The sidecar does not say which engine failed, so both are probed. The failure counts against
            # the prefiller: a sick one would otherwise make every decoder look sick too.
            self._status, self._recording = status, None
            self.endpoint.counters.responses["5xx"] += 1
            self.endpoint.symptoms.is_in_doubt = True
            self._context.fleet.ejector.review(self.endpoint, now)
        else:
            super().responded(status, now)
        self.prefill.finish(status, now)

    def read_response(self, chunk: bytes, is_last: bool) -> None:
        if self.prefill:
            self.prefill.read_reply(chunk, is_last)

    def detach(self, now: float) -> None:
        self.interrupt = None
        super().detach(now)
        if self.prefill and self.is_through_sidecar:
            self.prefill.lose_sight(now)

    def cancel(self) -> None:
        super().cancel()
        if self.prefill:
            self.prefill.cancel()

    def end(self, now: float) -> None:
        if self._is_detached:
            return
        self.interrupt = None
        if self.prefill:
            self._output_tokens = self.prefill.end_reply()
            if self.stop_prefill:
                self.stop_prefill(_LATE_ANSWER_SECONDS if self._status == 200 else 0)
            else:
                self.prefill.end(now)
        super().end(now)
