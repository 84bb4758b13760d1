"""How the simulator talks to a routing policy, and the production router behind that interface."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from scorer.bookings import Booking
from scorer.events import Event
from scorer.load import EngineReport
from scorer.request import Request
from scorer.router import Candidates, Router

MODEL = "simulated"


@dataclass(slots=True, eq=False)
class Sent:
    """What a router can know of a request. Its output length is not part of that."""

    request: Request | None
    """None if it cannot be scored."""
    prompt_tokens: int
    blocks: Sequence[int]
    """A name for each full block of the prompt, for rivals that hash prompts themselves."""
    endpoint: int = 0


class Picker:
    """One router. Endpoints are numbered from 0, and only the first `ready` of them may be picked."""

    reads_events = False
    report_interval_s: float | None = None
    """None if it reads no engine metrics."""

    def __init__(self, endpoints: int, block_size: int, rng: random.Random) -> None:
        self.block_size = block_size
        self.rng = rng

    def pick(self, sent: Sent, ready: int, now: float) -> int:
        raise NotImplementedError

    def first_token(self, sent: Sent) -> None:
        pass

    def ended(self, sent: Sent) -> None:
        pass

    def events(self, endpoint: int, events: Sequence[Event], now: float) -> None:
        pass

    def report(self, endpoint: int, report: EngineReport, now: float) -> None:
        pass


class Production(Picker):
    """Stays off the response path as the service does, so it never sees a first token."""

    reads_events = True
    report_interval_s = 0.25

    def __init__(self, endpoints: int, block_size: int, rng: random.Random) -> None:
        super().__init__(endpoints, block_size, rng)
        self._router = Router()
        self._holders = [self._router.add_holder(str(number), MODEL) for number in range(endpoints)]
        self._candidates = Candidates(self._holders)
        self._bookings: dict[Sent, Booking] = {}

    def pick(self, sent: Sent, ready: int, now: float) -> int:
        if len(self._candidates.holders) != ready:
            self._candidates = Candidates(self._holders[:ready])
        decision = self._router.decide(sent.request, self._candidates, now, sent.prompt_tokens)
        self._bookings[sent] = self._router.book(decision, now)
        return decision.position

    def ended(self, sent: Sent) -> None:
        self._router.release(self._bookings.pop(sent))

    def events(self, endpoint: int, events: Sequence[Event], now: float) -> None:
        self._router.apply(self._holders[endpoint], events, now)

    def report(self, endpoint: int, report: EngineReport, now: float) -> None:
        self._router.report(self._holders[endpoint], report, now)
