"""The states of a rank, and everything that can change them."""

from enum import Enum, auto
from typing import NamedTuple

from extproc.engines.adapter import RankWork
from extproc.events.stream import Received
from scorer import EngineReport
from scorer.prompts import Api


class State(Enum):
    HEALTHY = auto()
    ON_TRIAL = auto()
    """It is back after errors, and gets a trickle first, since a probe tries less than clients do."""
    SUSPECT = auto()
    """It has failed our probe twice, and a peer has yet to answer the same probe."""
    FAILING = auto()
    HUNG = auto()
    ASLEEP = auto()
    SILENT = auto()
    """Its health check times out. It may only be busy."""
    UNREADY = auto()
    """Its health check gets an error status. It may still serve, or keep requests until a pause ends."""
    DOWN = auto()
    """It cannot be reached."""


EJECTIONS = {State.FAILING: "errors", State.HUNG: "hung", State.ASLEEP: "asleep"}
"""The ejected states, with their metric labels."""
FAILED_CHECKS = {State.SILENT: "silent", State.UNREADY: "down", State.DOWN: "down"}
"""The states of a failed health check, as `/status` shows them."""


class Sent(NamedTuple):
    api: Api | None
    prompt: int | None
    """A hash, by which a client's next try is recognised."""
    uncached_tokens: int


class Answered(NamedTuple):
    api: Api | None
    prompt: int | None
    status: int


class Ended(NamedTuple):
    seconds: float | None
    """How long the request took, or None if the client left before the response."""


class Unannounced(NamedTuple):
    """A request is over, and no event has named its new blocks."""


class Checked(NamedTuple):
    state: State
    """`HEALTHY`, or one of `FAILED_CHECKS`."""


class Polled(NamedTuple):
    """What the engine's metrics and the event stream show of the rank. Its metrics may lack any part."""

    received: Received
    report: EngineReport | None = None
    progress: int | None = None
    """It changes while the rank computes."""
    begun: object = None
    """It changes when the rank begins a request."""
    work: RankWork | None = None
    has_new_errors: bool = False
    is_asleep: bool = False
    is_dialling: bool = False
    """Whether we should be connected to its event socket, and are not."""


class ProbeSent(NamedTuple):
    pass


class Probed(NamedTuple):
    api: Api
    status: int
    load: float = 0
    """The requests that the engine had at that moment."""


class PeerProbed(NamedTuple):
    """The same probe, which the rank has failed, went to its peers."""

    has_passed: bool


class PeerTimed(NamedTuple):
    """A peer has answered while the rank's own probe is still open."""

    probe_seconds: float
    seconds_per_token: float
    """The measured prefill time of the rank, or else of that peer."""


class Pardoned(NamedTuple):
    """Ejection is turned off."""


Signal = (
    Sent | Answered | Ended | Unannounced | Checked | Polled
    | ProbeSent | Probed | PeerProbed | PeerTimed | Pardoned
)  # fmt: skip
