"""Picks among the eligible endpoints, holds the request while its engine has no room, and books it."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Generic, Literal, NamedTuple, TypeVar

from extproc.config.schema import Config
from extproc.engines.adapter import Usage
from extproc.fleet.audits import Prediction
from extproc.fleet.draining import keeper_of
from extproc.fleet.eligibility import ANSWERS_ANY, NOT_ALONE, ONLY_PREFILLS, Eligible, Need
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.pipeline.adapter_spread import AdapterSpread
from extproc.pipeline.flight import Flight
from extproc.pipeline.outcomes import LeftQueue, Leg, Observers, Planned, Sent, Split
from extproc.pipeline.pairing import Pairing
from extproc.pipeline.request import AskForTime, Refused, Request, no_endpoint, overloaded
from extproc.pipeline.versions import remember
from scorer import Candidates, Decision, Holder, cached_tokens, score
from scorer.plan import Plan
from scorer.prompts import Api
from scorer.queue import Exit, QueueLimits, Ticket
from scorer.scores import repeated_tokens

_DISPATCH_SECONDS = 0.005
_T = TypeVar("_T")


class Booked(NamedTuple):
    flight: Flight
    need: Need
    targets: tuple[str, ...]
    is_confined: bool
    """Whether a retry past `targets` could reach an engine that must not get the request."""
    scores: Mapping[str, float] | None


class Waiting(NamedTuple, Generic[_T]):
    ticket: Ticket
    outcome: asyncio.Future[_T | Refused]


class Scheduler:
    def __init__(self, config: Config, fleet: Fleet, observers: Observers, spread: AdapterSpread) -> None:
        self._config = config
        self._fleet = fleet
        self._router, self._queue = fleet.router, fleet.queue
        self._observers = observers
        self._spread = spread
        self._pairing = Pairing(fleet.catalog)
        self._numbers = itertools.count()
        self._is_stopping = False
        self._timer: asyncio.Handle | None = None

    def eligible(self, request: Request, need: Need, now: float) -> Eligible:
        fleet = self._fleet
        eligible = fleet.eligibility.of(need, now)
        if eligible.unlisted and request.tokens and request.tokens.adapter:
            eligible = self._spread.widened(request.tokens.adapter, eligible, request.head.caller, now)
        if not self._has_two_phases(request):
            return eligible
        if self._pairing.catalog is not fleet.catalog:
            self._pairing = Pairing(fleet.catalog)
        return self._pairing.with_prefillers(eligible, need, self.stays_whole(request) is None, now)

    def stays_whole(self, request: Request) -> str | None:
        """Why the request must not be split where its decoder could serve alone."""
        if not request.can_split:
            return "unsplittable"
        has_time = self._config.disaggregation != "direct" or request.head.caller.hold_seconds
        return None if has_time else "no_time"

    def would_pick(self, request: Request, need: Need, now: float) -> Decision | None:
        """For a request that we only watch, so no limit, weight or prefiller of ours applies."""
        self._fleet.sockets.turns.catch_up()
        candidates = self._fleet.eligibility.of(need, now).candidates
        return self._decide(request, candidates, now) if candidates.holders else None

    def preview(self, request: Request, need: Need, now: float, due: float = math.inf) -> tuple[Plan, Need]:
        """Finds the cheapest plan, and books nothing. The need may have gained endpoints to avoid."""
        self._fleet.sockets.turns.catch_up()
        if keeper := keeper_of(self._fleet, request.conversation, request.tokens, now):
            need = need._replace(stays_on=keeper)
        decision, catalog = self._cheapest(request, need, now, due), self._fleet.catalog
        if catalog.has_weights and (
            over := self._fleet.shares.over_their_share(decision, catalog.endpoint_of)
        ):
            with suppress(Refused):
                within_shares = need._replace(over_weight=over)
                decision, need = self._cheapest(request, within_shares, now, due), within_shares
        return self._router.plan(decision, now), need

    def place(self, request: Request, need: Need) -> Booked | Waiting[Booked]:
        """While the fleet has room, the request is booked at once."""
        now = time.monotonic()
        plan, need = self.preview(request, need, now, request.arrived_at + request.deadlines[0])
        held = request._replace(raw=b"", body=None)
        waiting = self._ticket(held, [need], partial(self._book, held, need))
        admitted = self._queue.admit(waiting.ticket, plan, now)
        return self._book(request, need, admitted, 0.0) if admitted else waiting

    async def wait_for_engine(self, request: Request, need: Need, ask_for_time: AskForTime) -> float:
        """Waits for an engine of any target of the request's name. Returns the seconds, and books nothing."""
        catalog, needs = self._fleet.catalog, [need]
        if request.choice:
            targets = catalog.targets_of(request.choice.name)
            needs += [need._replace(name=target) for target, weight in targets.items() if weight]
        waiting = self._ticket(request, needs, lambda _, held: held)
        model = request.name if request.name and catalog.knows(request.name) else ""
        # A request that gives the GPU no work has no tokens, and must not wake the pool.
        if not self._queue.await_holder(waiting.ticket, model, request.unscored_tokens, time.monotonic()):
            raise no_endpoint()
        return await self.wait(waiting, ask_for_time)

    async def wait(self, waiting: Waiting[_T], ask_for_time: AskForTime) -> _T:
        ticket, outcome = waiting
        self._timer = self._timer or asyncio.get_running_loop().call_later(_DISPATCH_SECONDS, self._dispatch)
        try:
            if not outcome.done():
                await ask_for_time()
            result = await asyncio.shield(outcome)
        except BaseException:
            # The client has left. Its request may have been booked in that same moment.
            self._queue.drop(ticket)
            if not outcome.done():
                self._observers.emit(LeftQueue("left", time.monotonic() - ticket.arrived_at))
            elif isinstance(booked := outcome.result(), Booked):
                booked.flight.cancel(time.monotonic())
            raise
        if isinstance(result, Refused):
            raise result
        return result

    def replace_prefiller(self, request: Request, booked: Booked, failed: Collection[Endpoint]) -> None:
        """Books the next best prefiller, or with none left the decoder alone."""
        now, flight, endpoint_of = time.monotonic(), booked.flight, self._fleet.catalog.endpoint_of
        theirs = self.eligible(request, booked.need, now).candidates.prefillers.get(flight.leg.holder)
        tried = {flight.leg.endpoint, *failed}
        if holders := [each for each in (theirs.holders if theirs else ()) if endpoint_of[each] not in tried]:
            decision = self._decide(request, Candidates(holders), now)
            sent = self._sent(request, flight.leg.number, "prefill", decision, now)
            flight.pull_from(sent.leg, self._router.book(decision, now, is_prefill=True))
            self._observers.emit(sent)
        else:
            flight.compute_alone(now)

    def set_limits(self, limits: QueueLimits) -> None:
        """A longest wait of 0 sends every held request on, in order, and holds no more."""
        if not self._is_stopping:
            self._queue.limits = limits
            if not limits.longest_wait_s:
                self._queue.flush(time.monotonic())

    def stop_holding(self) -> None:
        self.set_limits(QueueLimits(longest_wait_s=0))
        self._is_stopping = True

    def _has_two_phases(self, request: Request) -> bool:
        generates = request.head.method == "POST" and request.api not in (None, Api.EMBEDDINGS)
        return generates and self._config.disaggregation is not None

    def _decide(
        self, request: Request, candidates: Candidates, now: float, due: float = math.inf
    ) -> Decision:
        return self._router.decide(
            request.tokens, candidates, now, request.unscored_tokens, request.conversation, due=due
        )

    def _cheapest(self, request: Request, need: Need, now: float, due: float) -> Decision:
        eligible = self.eligible(request, need, now)
        candidates = eligible.candidates
        if not candidates.holders:
            raise self._refusal(request, eligible)
        if self._config.max_waiting is not None:
            candidates = self._with_room(candidates, self._config.max_waiting, now)
        return self._decide(request, candidates, now, due)

    def _refusal(self, request: Request, eligible: Eligible) -> Refused:
        reasons = set(eligible.skipped.values()) - {ONLY_PREFILLS}
        if reasons == {ANSWERS_ANY} and request.name and not self._fleet.catalog.knows(request.name):
            return Refused(404, "model_not_found", "No endpoint serves this model.")
        if NOT_ALONE in reasons:
            return Refused(400, "unsplittable", "These engines cannot return a prompt's log-probabilities.")
        return no_endpoint()

    def _with_room(self, candidates: Candidates, max_waiting: int, now: float) -> Candidates:
        def waiting(holder: Holder) -> int:
            report = self._router.last_report(holder, now)
            return (report.waiting if report else 0) + self._queue.held_for(holder)

        with_room = [holder for holder in candidates.holders if waiting(holder) <= max_waiting]
        if not with_room:
            raise overloaded("Every endpoint's queue is full.")
        is_all = len(with_room) == len(candidates.holders)
        return candidates if is_all else Candidates(with_room, candidates.prefillers, candidates.must_split)

    def _dispatch(self) -> None:
        loop, has_more = asyncio.get_running_loop(), False
        try:
            has_more = self._queue.dispatch(time.monotonic())
        finally:
            pause = 0 if has_more else _DISPATCH_SECONDS
            self._timer = loop.call_later(pause, self._dispatch) if len(self._queue) else None

    def _ticket(self, request: Request, needs: list[Need], take: Callable[[Plan, float], _T]) -> Waiting[_T]:
        """Its outcome is what `take` makes of the plan with which it leaves the queue, and of its wait."""
        outcome: asyncio.Future[_T | Refused] = asyncio.get_running_loop().create_future()
        longest_wait = min(request.head.caller.hold_seconds, self._queue.limits.longest_wait_s)
        target, ttl = request.deadlines
        ticket = Ticket(
            partial(self._candidates, request, needs),
            partial(self._left, take, outcome, time.monotonic()),
            request.tenant,
            request.priority,
            max(request.size, request.tokens.kept_bytes if request.tokens else 0),
            # The proxy is still sending an unread body, and we have no memory to keep it in.
            0 if request.is_unread else longest_wait - request.held_seconds,
            self._config.queue.tenant_weights.get(request.tenant, 1),
            request.arrived_at + target,
            ttl - request.held_seconds,
            partial(self._fleet.is_empty, needs[0]),
        )
        return Waiting(ticket, outcome)

    def _candidates(self, request: Request, needs: list[Need]) -> Candidates | None:
        need = next((each for each in needs if not self._fleet.is_empty(each)), None)
        return self.eligible(request, need, time.monotonic()).candidates if need else None

    def _left(
        self,
        take: Callable[[Plan, float], _T],
        outcome: asyncio.Future[_T | Refused],
        held_at: float,
        reason: Exit,
        plan: Plan | None,
    ) -> None:
        seconds = time.monotonic() - held_at
        self._observers.emit(LeftQueue(reason, seconds))
        if plan:
            outcome.set_result(take(plan, seconds))
        elif reason is Exit.NO_ENDPOINT:
            outcome.set_result(no_endpoint())
        elif reason is Exit.REFUSED_FULL:
            outcome.set_result(overloaded("The engines are saturated."))
        else:
            outcome.set_result(
                overloaded("The engines stayed saturated for too long.", "rejected-ttl-expired")
            )

    def _book(self, request: Request, need: Need, plan: Plan, held_seconds: float) -> Booked:
        now, number, emit = time.monotonic(), next(self._numbers), self._observers.emit
        scores = self._scores(plan.decode) if self._config.score_metadata else None
        eligible = self._fleet.eligibility.of(need, now)
        targets = self._targets(request, plan, eligible)
        serves = self._sent(request, number, "decode" if plan.prefill else "whole", plan.decode, now)
        computes = self._sent(request, number, "prefill", plan.prefill, now) if plan.prefill else serves
        leg, decision = serves
        booking, prefill_booking = self._router.book_plan(plan, now)
        outcome = request.outcome_on(leg.endpoint.engine.kind, decision.request is not None)
        flight = Flight(
            self._fleet, self._observers.emit, leg, booking, outcome, decision.matches, request.arrival
        )
        if request.choice:
            remember(self._fleet, request.choice, leg.endpoint, leg.holder)
        emit(serves)
        if prefill_booking:
            flight.pull_from(computes.leg, prefill_booking)
            emit(computes)
        elif self._has_two_phases(request):
            emit(Split(self.stays_whole(request) or ("local" if plan.costs else "no_prefiller")))
        emit(Planned(request, outcome, request.held_seconds + held_seconds, serves, computes))
        return Booked(flight, need, targets, eligible.is_confined, scores)

    def _sent(
        self,
        request: Request,
        number: int,
        role: Literal["whole", "prefill", "decode"],
        decision: Decision,
        now: float,
    ) -> Sent:
        holder, head = decision.holder, request.head
        endpoint, decision = self._fleet.catalog.endpoint_of[holder], decision.as_read_by(holder)
        tokens = decision.request
        leg = Leg(
            number=number,
            role=role,
            endpoint=endpoint,
            holder=holder,
            sent_at=now,
            api=request.api,
            request_id=head.request_id,
            conversation=request.conversation,
            adapter=tokens.adapter if tokens else None,
            prompt=request.prompt_hash,
            is_scored=tokens is not None,
            prompt_tokens=decision.prompt_tokens,
            cached_tokens=decision.cached_tokens(holder),
            expected_tokens=int(decision.expected[decision.position]),
            prediction=self._predict(decision) if request.is_audited and role != "decode" else None,
            choice=request.choice,
        )
        return Sent(leg, decision)

    def _targets(self, request: Request, plan: Plan, eligible: Eligible) -> tuple[str, ...]:
        """A retry carries the rank header and any prefiller along, so a fallback must suit both."""
        decision, endpoint_of, most = (
            plan.decode,
            self._fleet.catalog.endpoint_of,
            request.head.caller.fallbacks + 1,
        )
        picked, prefillers = endpoint_of[decision.holder], decision.candidates.prefillers
        position, targets = picked.rank_position(decision.holder), [picked.target]
        for holder in decision.runners_up() if most > 1 else ():
            endpoint = endpoint_of[holder]
            can_pull = not plan.prefill or prefillers.get(holder) is prefillers.get(decision.holder)
            has_rank = not position or endpoint.rank_position(holder) == position
            if endpoint.target not in targets and can_pull and has_rank and endpoint not in eligible.unlisted:
                targets.append(endpoint.target)
                if len(targets) == most:
                    break
        if decision.request and decision.request.adapter and not plan.prefill:
            # A model list may be stale, so the base model's other engines may have the adapter too.
            targets += [each.target for each in eligible.unlisted if each is not picked][
                : most - len(targets)
            ]
        return tuple(targets)

    def _scores(self, decision: Decision) -> dict[str, float] | None:
        """Gives each target the best score of its ranks."""
        if decision.request is None:
            return None
        endpoint_of, candidates = self._fleet.catalog.endpoint_of, decision.candidates
        by_target: dict[str, float] = {}
        for mask, reading in decision.request.by_mask(candidates.mask):
            alike = [holder for holder in candidates.holders if mask >> holder.slot & 1]
            for holder, value in score(self._router.index, reading, alike, self._config.score).items():
                target = endpoint_of[holder].target
                by_target[target] = max(value, by_target.get(target, 0.0))
        return by_target

    def _predict(self, decision: Decision) -> Prediction | None:
        """Says what the engine's usage should be, where we can know."""
        request, holder = decision.request, decision.holder
        if not request or not request.reports_usage or any(each.unknown_tokens for each in request.prompts):
            return None
        if self._router.is_estimated(holder):
            return Prediction(request.prompt_tokens, decision.estimated_tokens, 0, is_estimate=True)
        cached = cached_tokens(self._router.index, request, [holder])[holder]
        booked = int(decision.expected[decision.position])
        media = tuple(each.fingerprint for each in request.prompts[-1].media)
        more_prompt, more_cached = repeated_tokens(request, decision.matches, holder)
        unreported = Usage(more_prompt, max(decision.cached_tokens(holder) + more_cached - cached, 0))
        return Prediction(request.prompt_tokens, cached, max(cached, booked), media, unreported=unreported)
