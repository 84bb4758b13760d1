"""A router and its queue before engines that the test moves by hand."""

from scorer import Candidates, EngineReport, Router
from scorer.queue import Queue, QueueLimits, Ticket
from tests.blocks import MODEL, ids, request_of, stored

RATE, STEP_SECONDS = 10_000, 0.02
CACHE_TOKENS = 100_000


class HandFleet:
    """Each engine has shown a prefill rate of 10,000 tokens a second, so 2,000 tokens saturate it."""

    def __init__(self, size, **limits):
        self.router = Router()
        self.queue = Queue(self.router, QueueLimits(**limits))
        self.now = 0.0
        self.holders = []
        self.prefilling = {}
        self.kv_use = {}
        self.stalled = set()
        self.bookings, self.tickets, self.exits = {}, {}, []
        self._next_id = 1_000_000
        for _ in range(size):
            self.add_engine()

    def add_engine(self):
        holder = self.router.add_holder(f"pod:{len(self.prefilling)}", MODEL)
        self.holders.append(holder)
        self.prefilling[holder], self.kv_use[holder] = [], 0.0
        # The first answer shows the size of its blocks, and the second its speed.
        for _ in range(2):
            booking = self.occupy(holder, self.text(1600))
            self.prefill(holder)
            self.router.release(booking)
        return holder

    def text(self, tokens):
        self._next_id += tokens
        return ids(tokens, self._next_id - tokens)

    def occupy(self, holder, tokens=None):
        """Books a request on the holder, past the queue. By default it saturates the holder."""
        tokens = tokens or self.text(8000)
        return self._book(self.router.decide(request_of(tokens), Candidates([holder]), self.now), tokens)

    def send(self, name, tokens, session=None, **details):
        """Returns the holder that the request went to at once, or None."""
        tokens = self.text(tokens) if isinstance(tokens, int) else tokens

        def on_exit(reason, plan):
            self.exits.append((name, reason.value))
            if plan:
                self.bookings[name] = self._book(plan.decode, tokens)

        ticket = self.tickets[name] = Ticket(lambda: Candidates(self.holders), on_exit, **details)
        request = request_of(tokens, **session or {})
        decision = self.router.decide(request, Candidates(self.holders), self.now, due=ticket.due)
        if plan := self.queue.admit(ticket, self.router.plan(decision, self.now), self.now):
            self.bookings[name] = self._book(plan.decode, tokens)
        return plan and plan.decode.holder

    def prefill(self, holder):
        """The engine computes its oldest prompt and announces it."""
        tokens, new_tokens = self.prefilling[holder].pop(0)
        self.now += new_tokens / RATE + STEP_SECONDS
        self.report()
        self.router.apply(holder, [stored(tokens)], self.now)
        self.wait(0)

    def report(self):
        for holder in self.holders:
            waiting = len(self.prefilling[holder]) if holder in self.stalled else 0
            running = self.router.running(holder) - waiting
            self.router.report(
                holder, EngineReport(running, waiting, self.kv_use[holder], CACHE_TOKENS), self.now
            )

    def wait(self, seconds, reports=True):
        if seconds > 1:
            self.wait(seconds - 1, reports)
        self.now += min(seconds, 1)
        if reports:
            self.report()
        while self.queue.dispatch(self.now):
            pass

    def drain(self):
        """Lets every engine work until nothing is held, and returns the names in the order of leaving."""
        while self.queue:
            for holder in self.holders:
                if self.prefilling[holder]:
                    self.prefill(holder)
            self.wait(0.001)
        return self.left

    @property
    def left(self):
        return [name for name, _ in self.exits]

    def _book(self, decision, tokens):
        booking = self.router.book(decision, self.now)
        self.prefilling[decision.holder].append((tokens, booking.queued_tokens))
        return booking
