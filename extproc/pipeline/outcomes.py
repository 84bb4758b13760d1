"""What happens to requests, as frozen facts for the observers."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, get_type_hints

from extproc.engines.adapter import Usage
from extproc.fleet.audits import Prediction
from extproc.fleet.endpoint import Endpoint
from extproc.pipeline.request import Arrival, Choice, Request
from scorer import Booking, Decision, Holder
from scorer.prompts import Api


class Leg(NamedTuple):
    """The part of a request that one engine does. It keeps none of the token ids."""

    number: int
    """The legs of one request share it."""
    role: Literal["whole", "prefill", "decode"]
    endpoint: Endpoint
    holder: Holder
    sent_at: float
    api: Api | None
    request_id: str | None
    conversation: int | None
    adapter: str | None
    prompt: int | None
    """A hash of the prompt. A client's next try has the same."""
    is_scored: bool
    prompt_tokens: int
    cached_tokens: int
    expected_tokens: int
    prediction: Prediction | None
    """What the engine's usage should be, if the response is audited."""
    choice: Choice | None


class Ending(Enum):
    SEEN = auto()
    DETACHED = auto()
    """It goes on out of our sight."""
    CANCELLED = auto()
    """We called it off, so it says nothing about the engine."""


class Sent(NamedTuple):
    leg: Leg
    decision: Decision


class Planned(NamedTuple):
    """It follows the `Sent` of the request's legs."""

    request: Request
    outcome: str
    held_seconds: float
    serves: Sent
    computes: Sent
    """The same, unless the request is split."""


class Previewed(NamedTuple):
    """What we would have picked for a request that we only watch."""

    number: int
    request: Request
    outcome: str
    decision: Decision
    best_tokens: int


class Passed(NamedTuple):
    """A request that we only watched has ended, or is out of our sight."""

    number: int
    ending: Ending
    status: int | None
    now: float


LEFT = "left"


class NotPlanned(NamedTuple):
    request: Request
    code: str
    """That of its refusal, or `LEFT` if the client gave up while we held it."""


class LeftQueue(NamedTuple):
    reason: str
    seconds: float


class Split(NamedTuple):
    outcome: str
    """`split`, or why a request that generates was not."""
    prefill_seconds: float | None = None


class Moved(NamedTuple):
    """The proxy has retried a request on another endpoint."""

    before: Leg
    after: Leg | None
    """None if that endpoint is not in the pool."""
    now: float


class Responded(NamedTuple):
    leg: Leg
    status: int
    now: float


class Prefilled(NamedTuple):
    """A request's last block is announced, or it has ended with no such event and no error."""

    arrival: Arrival
    endpoint: Endpoint
    booking: Booking
    """This and `endpoint` are those that computed the prompt."""
    serves: Booking
    """The same, unless the request is split."""
    bounds: tuple[int, int] | None
    """The least and the most that a scored request should hit, unless blocks are evicted."""
    is_unseen: bool
    """Whether we know that we will not read its response."""


class FirstToken(NamedTuple):
    """An audited stream has begun."""

    leg: Leg
    booking: Booking


class UsageRead(NamedTuple):
    leg: Leg
    """The one that computed the prompt."""
    usage: Usage | None
    output_tokens: int | None
    is_whole: bool
    """Whether we read the response to its end."""
    booking: Booking


class Ended(NamedTuple):
    leg: Leg
    ending: Ending
    status: int | None
    now: float


class Unannounced(NamedTuple):
    """A leg is over, and its engine has sent no event for the prompt's new blocks."""

    leg: Leg
    now: float


class Observers:
    """Hands each outcome to the `on_...` methods that take its type."""

    def __init__(self, observers: Iterable[object] = ()) -> None:
        self._methods: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)
        for observer in observers:
            for method in (getattr(observer, name) for name in dir(observer) if name.startswith("on_")):
                self._methods[next(iter(get_type_hints(method).values()))].append(method)

    def emit(self, outcome: object) -> None:
        for method in self._methods[type(outcome)]:
            method(outcome)
