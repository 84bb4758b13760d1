"""The service's router and queue, behind the simulator's interface."""

import random
from collections.abc import Sequence
from functools import partial

from fleetsim.simulate.policy import MODEL, Arrival, Policy, Send
from fleetsim.simulate.workload import Deployment
from scorer.booking import Booking
from scorer.decision import Candidates
from scorer.events import Event
from scorer.index.holder import Holder
from scorer.load import EngineReport
from scorer.plan import Plan, costs_less
from scorer.queue import Exit, Queue, QueueLimits, Ticket
from scorer.router import Router

# The service's pace: each endpoint four times a second, and less often in a large fleet.
SCRAPE_SECONDS = 0.25
SCRAPES_PER_SECOND = 64
_AUDIT_SHARE = 0.01


class Production(Policy):
    """Like the service, it stays off the response path, so it never sees a first token."""

    reads_events = True
    limits = QueueLimits()
    splits = staticmethod(costs_less)

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        super().__init__(deployment, rng, send)
        self.report_interval_s = max(SCRAPE_SECONDS, deployment.endpoints / SCRAPES_PER_SECOND)
        self._router = Router(splits=self.splits)
        self._queue = Queue(self._router, self.limits)
        self._holders = [self._router.add_holder(str(number), MODEL) for number in range(self.ready)]
        for holder in self._holders[: deployment.silent]:
            self._router.set_estimated(holder, True)
        self._audited: dict[Arrival, tuple[Holder, int]] = {}
        """The holder that computes each audited prompt, and the tokens that we estimated there."""
        self._candidates_by_ready: dict[int, Candidates] = {}
        self._bookings: dict[Arrival, Booking] = {}
        self._prefill_bookings: dict[Arrival, Booking] = {}
        self._now = 0.0

    def arrive(self, arrival: Arrival, now: float) -> None:
        self._now = now
        due = now + arrival.target_s
        ticket = Ticket(self._candidates, partial(self._book, arrival), arrival.tenant, due=due)
        decision = self._router.decide(
            arrival.request, self._candidates(), now, arrival.prompt_tokens, due=due
        )
        if admitted := self._queue.admit(ticket, self._router.plan(decision, now), now):
            self._book(arrival, Exit.ROOM, admitted)

    def prefilled(self, arrival: Arrival, now: float) -> None:
        if self.deployment.sees_ends:
            self._router.release(self._prefill_bookings.pop(arrival))
            self._dispatch(now)

    def ended(self, arrival: Arrival, now: float) -> None:
        if audited := self._audited.pop(arrival, None):
            holder, estimated = audited
            tokens = arrival.prompt_tokens
            self._router.correct_estimates(holder, estimated / tokens, arrival.cached_tokens / tokens)
        if self.deployment.sees_ends:
            self._router.release(self._bookings.pop(arrival))
            self._dispatch(now)

    def events(self, endpoint: int, events: Sequence[Event], now: float) -> None:
        self._router.apply(self._holders[endpoint], events, now)
        self._dispatch(now)

    def reports(self, reports: Sequence[EngineReport], now: float) -> None:
        for holder, report in zip(self._holders, reports, strict=True):
            self._router.report(holder, report, now)
        self._dispatch(now)

    def _candidates(self) -> Candidates:
        if self.ready not in self._candidates_by_ready:
            ready, count = self._holders[: self.ready], len(self._holders) - self.deployment.prefillers
            decoders = ready[:count]
            prefillers = dict.fromkeys(decoders, Candidates(ready[count:])) if ready[count:] else None
            must_split = decoders if self.deployment.must_split else ()
            self._candidates_by_ready[self.ready] = Candidates(decoders, prefillers, must_split)
        return self._candidates_by_ready[self.ready]

    def _dispatch(self, now: float) -> None:
        self._now = now
        while self._queue.dispatch(now):
            pass

    def _book(self, arrival: Arrival, reason: Exit, plan: Plan | None) -> None:
        if plan is None:
            self.send(arrival, None)
            return
        computes = plan.prefill or plan.decode
        if self.deployment.sees_ends and computes.estimated_tokens and self.rng.random() < _AUDIT_SHARE:
            self._audited[arrival] = computes.holder, computes.estimated_tokens
        decode, prefill = self._router.book_plan(plan, self._now)
        if prefill:
            arrival.prefiller = int(prefill.holder.endpoint)
            self._follow(arrival, prefill, self._prefill_bookings)
        self._follow(arrival, decode, self._bookings)
        self.send(arrival, int(decode.holder.endpoint))

    def _follow(self, arrival: Arrival, booking: Booking, open_bookings: dict[Arrival, Booking]) -> None:
        if self.deployment.sees_ends:
            open_bookings[arrival] = booking
        else:
            self._router.detach(booking, self._now)


class WithoutQueue(Production):
    """The same rule with the queue turned off."""

    limits = QueueLimits(longest_wait_s=0)
