"""A request from its pick until its end. It does no I/O, and takes the time as an argument."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from extproc.engines.adapter import Usage, UsageReader
from extproc.fleet.audits import Prediction
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.metrics import Metrics
from extproc.routing.insight.observer import Recording
from extproc.routing.request import Refused, RequestHead, Rewrite, Summary
from scorer import Decision, Holder
from scorer.prompts import Api, api_of

_HASHED_TOKENS = 64
_MAX_CREDENTIALS = 4096


@dataclass(slots=True)
class RouteContext:
    """What all routes share."""

    fleet: Fleet
    metrics: Metrics
    accepted_by: dict[int, str] = field(default_factory=dict)
    """For the hash of each recent `Authorization` header, the endpoint that last accepted it."""


class Route:
    """Where a request goes. It is booked there as load until it ends, and keeps none of its token ids."""

    is_screened = False
    """Whether we have checked the whole body for what no client may set."""
    failure: Refused | None = None
    """What the client must be told, if routing gives up on a request that it has already sent on."""

    def __init__(
        self,
        context: RouteContext,
        head: RequestHead,
        decision: Decision,
        outcome: str,
        now: float,
        *,
        targets: list[str],
        headers: Mapping[str, str],
        scores: Mapping[str, float] | None,
        prediction: Prediction | None,
        recording: Recording | None,
    ) -> None:
        fleet, request = context.fleet, decision.request
        self.endpoint: Endpoint = fleet.catalog.endpoint_of[decision.holder]
        self.cached_tokens = decision.cached_tokens(decision.holder)
        self._outcome = outcome
        self.targets = targets
        """The picked endpoint, and then its fallbacks."""
        self.headers = headers
        """The headers that the engine must get."""
        self.rewrite: Rewrite | None = None
        self.scores = scores
        self._context = context
        self._recording = recording
        self._head = head
        self._matches = decision.matches
        self._prediction = prediction
        self._expected_tokens = int(decision.expected[decision.position])
        self._prompt_tokens = decision.prompt_tokens
        self._usage: UsageReader | None = None
        self._output_tokens: int | None = None
        self._status: int | None = None
        self._is_adapter = bool(request and request.adapter)
        self._open_before = self.endpoint.open_requests
        self._booking = fleet.router.book(decision, now)
        self._is_detached = False
        self._prompt: int | None = None
        """A hash of the prompt. Only a request with a prompt tells anything about its engine."""
        if request:
            tokens = request.prompts[-1].tokens
            self._prompt = hash((len(tokens), tokens[-_HASHED_TOKENS:].tobytes()))
            self.endpoint.symptoms.gets_chats = api_of(head.path) in (Api.CHAT, Api.MESSAGES, Api.RESPONSES)
            self.endpoint.symptoms.sent(self._prompt, self._prompt_tokens - self.cached_tokens, now)
        self.endpoint.standing.sent(now)

    @property
    def summary(self) -> Summary:
        rank = self.endpoint.rank_shown(self._booking.holder)
        return Summary(self.endpoint.address, self.cached_tokens, self._outcome, rank)

    @property
    def reads_response(self) -> bool:
        return self._usage is not None

    def served_by(self, target: str, now: float) -> bool:
        """Follows a request that the proxy has retried on another endpoint. Returns whether it moved."""
        if target == self.endpoint.target:
            return False
        fleet = self._context.fleet
        self._prediction = None
        if self._is_adapter:
            fleet.refresh_names()
        elif self._prompt is not None:
            self._was_refused(now)
        endpoint = fleet.endpoint_at(target)
        if endpoint is None:
            return False
        # The retry carried the same rank header.
        before = self._booking.holder
        position = 0 if before.is_removed else self.endpoint.rank_position(before) or 0
        holders = sorted(endpoint.holders, key=lambda holder: holder.rank)
        holder = holders[position % len(holders)]
        self.endpoint, self._booking = endpoint, fleet.router.move(self._booking, holder, now)
        self.cached_tokens = sum(match.cached_tokens(holder) for match in self._matches)
        self._open_before = 0
        self._context.metrics.moved.inc()
        return True

    def responded(self, status: int, now: float) -> None:
        self._status = status
        endpoint = self.endpoint
        if 200 <= status < 600:
            endpoint.counters.responses[f"{status // 100}xx"] += 1
        if status < 400:
            self._succeeded(status)
            return
        self._recording = None
        if status in (429, 503) and self._open_before:
            self._was_refused(now)
        elif status >= 500 or status == 429 or (status in (401, 403) and self._is_accepted_elsewhere()):
            endpoint.symptoms.failed(self._prompt or self._prompt_tokens)
            self._context.fleet.ejector.review(endpoint, now)
        elif status in (401, 403, 404):
            # The client or the engine may be at fault. Should the engine then do no work, a probe will tell.
            if self._is_adapter:
                self._context.fleet.refresh_names()
        elif self._prompt is not None:
            endpoint.symptoms.was_invalid(self._prompt)

    def read_response(self, chunk: bytes, is_last: bool) -> None:
        if self._usage:
            self._usage.feed(chunk)
            if is_last:
                self._finish_audit(is_whole=True)

    def detach(self, now: float) -> None:
        """We will not see the response or its end. The engine's events and counters stand in for them."""
        self._is_detached = True
        if self._recording:
            self._recording.end(None)
        endpoint, holder = self.endpoint, self._booking.holder
        endpoint.symptoms.lost_sight(now)
        if self._prompt is not None and not self._context.fleet.router.is_estimated(holder):
            booked = max(self.cached_tokens, self._expected_tokens)
            endpoint.audits.add_unseen(Prediction(self._prompt_tokens, self.cached_tokens, booked))
        on_end = None if self._prompt is None else partial(_detached_ended, endpoint, holder, now)
        self._context.fleet.router.detach(self._booking, now, on_end)

    def cancel(self) -> None:
        """The request was never sent, so it says nothing about the endpoint."""
        self._context.fleet.router.release(self._booking)

    def end(self, now: float) -> None:
        if self._is_detached:
            return
        if self._status is None and self._prompt is not None:
            self.endpoint.symptoms.abandoned()
            self.endpoint.symptoms.lost_sight(now)
        if self._booking.is_unannounced and (self._status or 200) < 400:
            _note_unannounced(self.endpoint, self._booking.holder, now)
        self._context.fleet.router.release(self._booking)
        self._finish_audit(is_whole=False)
        if self._recording:
            self._recording.end(now, self._output_tokens)

    def _succeeded(self, status: int) -> None:
        if self._head.method != "GET":
            self.endpoint.symptoms.succeeded()
            accepted_by = self._context.accepted_by
            if len(accepted_by) >= _MAX_CREDENTIALS:
                accepted_by.clear()
            accepted_by[hash(self._head.authorization)] = self.endpoint.address
        if self._prediction and status == 200:
            self._usage = self.endpoint.engine.usage_reader()

    def _is_accepted_elsewhere(self) -> bool:
        address = self.endpoint.address
        accepted_by = self._context.accepted_by.get(hash(self._head.authorization), address)
        return self._prompt is not None and accepted_by != address

    def _was_refused(self, now: float) -> None:
        """The engine's queue may be full, or the engine may be sick."""
        if self._open_before:
            self.endpoint.standing.refused_at(self._open_before, now)
        self.endpoint.symptoms.is_in_doubt = True
        self._context.fleet.ejector.review(self.endpoint, now)

    def _finish_audit(self, is_whole: bool) -> None:
        reader, self._usage = self._usage, None
        if reader:
            self._output_tokens = reader.output_tokens()
        if reader and self._prediction and ((usage := reader.usage()) or is_whole):
            self.endpoint.audits.add(self._prediction, usage, self._head.request_id)
            if usage:
                self._learn_from(self._prediction, usage)

    def _learn_from(self, prediction: Prediction, usage: Usage) -> None:
        router, holder = self._context.fleet.router, self._booking.holder
        if prediction.is_estimate:
            cached_share = usage.cached_tokens / max(usage.prompt_tokens, 1)
            router.correct_estimates(
                holder, prediction.cached_tokens / prediction.prompt_tokens, cached_share
            )
        elif usage.prompt_tokens == prediction.prompt_tokens:
            router.index.note_usage(holder, prediction.cached_tokens, usage.cached_tokens)
        elif holder.model:
            router.index.media.forget(holder.model, prediction.media)


def _detached_ended(endpoint: Endpoint, holder: Holder, sent_at: float, is_announced: bool) -> None:
    if not is_announced:
        _note_unannounced(endpoint, holder, sent_at)


def _note_unannounced(endpoint: Endpoint, holder: Holder, now: float) -> None:
    if rank := endpoint.ranks.get(holder.rank):
        endpoint.counters.unannounced += 1
        rank.stream.expect_events(now)
