"""How the simulator talks to a routing policy."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fleetsim.simulate.workload import Deployment
from scorer.events import Event
from scorer.load import EngineReport
from scorer.request import Request

MODEL = "simulated"


@dataclass(slots=True, eq=False)
class Arrival:
    """What a router can know of a request. That does not include the length of its output."""

    request: Request | None
    """None if it cannot be scored."""
    prompt_tokens: int
    blocks: Sequence[int]
    """The engines' hash of each full block of the prompt."""
    tenant: str = ""
    conversation: int = 0
    """A number that its turns share, as they would a session header. Our policy does not read it."""
    is_last_turn: bool = False
    """As the header that ends a session would tell."""
    target_s: float = math.inf
    """Its TTFT target."""
    endpoint: int = 0
    """Where it was sent."""
    prefiller: int | None = None
    """A policy that splits the request sets this before it sends it."""
    cached_tokens: int = 0
    """This and the next are what its answer's usage says, once it has ended."""
    output_tokens: int = 0


Send = Callable[[Arrival, int | None], None]
"""Sends a request to an endpoint now, or refuses it if the endpoint is None."""


class Policy:
    """One router. Endpoints are numbered from 0, and only the first `ready` of them may be picked.

    A policy without a queue implements `pick`. One with a queue implements `arrive`, and calls `send` for
    each request, then or in any later call.
    """

    reads_events = False
    report_interval_s: float | None = None
    """How often it scrapes the engines' metrics. None if it never does."""
    reads_totals = True
    """False if it reads only the gauges. They seldom change, which makes scrapes quick to simulate."""

    def __init__(self, deployment: Deployment, rng: random.Random, send: Send) -> None:
        self.deployment = deployment
        self.ready = deployment.endpoints
        self.rng = rng
        self.send = send

    def arrive(self, arrival: Arrival, now: float) -> None:
        self.send(arrival, self.pick(arrival))

    def pick(self, arrival: Arrival) -> int:
        raise NotImplementedError

    def prefilled(self, arrival: Arrival, now: float) -> None:
        """The prefiller of a split request has answered."""

    def first_token(self, arrival: Arrival, now: float) -> None:
        pass

    def ended(self, arrival: Arrival, now: float) -> None:
        pass

    def events(self, endpoint: int, events: Sequence[Event], now: float) -> None:
        pass

    def reports(self, reports: Sequence[EngineReport], now: float) -> None:
        """Takes one scrape of every endpoint."""
