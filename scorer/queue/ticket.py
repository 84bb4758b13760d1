"""What the queue's caller gives it, and what the caller gets back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from scorer.decision import Candidates
from scorer.plan import Plan


class Exit(StrEnum):
    """Why a request left the queue. The values are metric labels."""

    ROOM = "room"
    OVERDUE = "overdue"
    FULL = "full"
    FLUSHED = "flushed"
    REFUSED_OVERDUE = "refused_overdue"
    REFUSED_FULL = "refused_full"
    EXPIRED = "expired"
    NO_ENDPOINT = "no_endpoint"


@dataclass(frozen=True, slots=True)
class QueueLimits:
    longest_wait_s: float = 60.0
    """0 turns the queue off."""
    max_requests: int = 5000
    max_bytes: int = 256 << 20
    refuses: bool = False
    """Whether a request that cannot stay is refused. Otherwise it is sent on."""


@dataclass(slots=True, eq=False)
class Ticket:
    """One request's claim to a place in the queue."""

    candidates: Callable[[], Candidates | None]
    """Gives the holders that the request may go to now. They can change while it waits."""
    on_exit: Callable[[Exit, Plan | None], None]
    """Is called once if the request was held. It must book any plan before it returns."""
    tenant: str = ""
    priority: int = 0
    """Higher goes first."""
    body_bytes: int = 0
    longest_wait_s: float = math.inf
    """The lesser of this and the queue's own limit counts."""
    weight: float = 1.0
    """That of its tenant, whose share of the fleet grows with it."""
    due: float = math.inf
    """When it should have its first token."""
    time_to_live_s: float = math.inf
    """After so long in the queue it is refused. If it were sent on, any client could skip the queue."""
    expects_holder: Callable[[], bool] = lambda: False
    """Whether a held request that has lost all its candidates waits for another."""
    arrived_at: float = 0.0
    """Is set by the queue."""
