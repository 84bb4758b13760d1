"""One request on one holder. All that the router knows of it is here, so nothing can outlive it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from scorer.conversations import Turn
from scorer.estimates.sent import Use
from scorer.index.holder import Holder
from scorer.request import Request
from scorer.sessions import Session


class BookingState(Enum):
    QUEUED = auto()
    """The engine has yet to compute part of the prompt."""
    PREFILLED = auto()
    DETACHED = auto()
    """The router will not see its end, so the engine's events and reports must end it."""
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Booking:
    """It lasts from `Router.book` until `Router.release`."""

    holder: Holder
    prompt_tokens: int
    sent_at: float
    prefix: int | None = None
    """The `Decision.prefix` that it was booked with."""
    adapter: str | None = None
    turn: Turn | None = None
    session: Session | None = None
    use: Use | None = None
    """Its part in the estimate of a cache that sends no events."""
    is_open: bool = True
    on_prefilled: "Callable[[Booking], None] | None" = None
    """It is called once: when the prompt's last block is announced, or else when the booking ends."""

    # What it adds to its holder's load. `Loads` writes these.
    number: int = 0
    """Its place in the order of booking."""
    cached_tokens: int = 0
    """Those that were expected to be cached when it was booked."""
    tokens_to_load: float = 0.0
    """What it loads from slower tiers, while the time of that can still be measured."""
    first_token_at: float = 0.0
    is_timed: bool = False
    """Whether `first_token_at` comes from the event for its last block. Until then it is a prediction."""
    queued_tokens: int = 0
    """The uncached tokens that the engine has not computed yet."""
    unwatched_tokens: int = 0
    """The last of the queued tokens, for which we will see no event."""
    done_by: float = 0.0
    """When its prefill is taken to be over, unless the engine then reports it as waiting."""

    # The blocks that it is about to store. `BookedBlocks` writes these.
    request: Request | None = None
    """Kept only while blocks are still to be announced, and while there is room."""
    awaited_key: int | None = None
    confirmed_tokens: int = 0
    evicted_tokens: int = 0
    """Tokens that were cached when it was booked, and that the engine had lost when it began the request."""
    confirmed_key: int = 0
    """The key before `awaited_key`."""
    last_key: int | None = None
    """On a holder that is not plain the hit can be longer than predicted, and skip the awaited block."""

    detached_at: float | None = None
    on_end: Callable[[bool], None] | None = None

    def tell_prefilled(self) -> None:
        if tell := self.on_prefilled:
            self.on_prefilled = None
            tell(self)

    @property
    def state(self) -> BookingState:
        if not self.is_open:
            return BookingState.ENDED
        if self.detached_at is not None:
            return BookingState.DETACHED
        return BookingState.QUEUED if self.queued_tokens else BookingState.PREFILLED

    @property
    def watched_tokens(self) -> int:
        return max(0, self.queued_tokens - self.unwatched_tokens)

    @property
    def is_unannounced(self) -> bool:
        """Whether the engine has yet to announce blocks of this prompt. Read it just before `release`."""
        return self.awaited_key is not None
