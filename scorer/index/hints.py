"""What the requests that were sent to a holder tell the index, beyond what its events say."""

from typing import Protocol

from scorer.events import Stored
from scorer.index.holder import Holder


class RequestHints(Protocol):
    def inferred_prefix(self, holder: Holder, orphan: Stored) -> list[int] | None:
        """The keys from block 0 up to the event's unknown parent, if exactly one prefix fits."""

    def is_reannouncement(self, holder: Holder, event: Stored) -> bool:
        """Whether the event only repeats blocks that a request reused, and so stores no second copy."""


class Witness(Protocol):
    """The older form of `RequestHints`, which `BlockIndex.apply` takes as `witness`."""

    def prefix_before(self, holder: Holder, orphan: Stored) -> list[int] | None: ...

    def is_echo(self, holder: Holder, event: Stored) -> bool: ...

    def saw(self, holder: Holder, keys: list[int]) -> None: ...


class WitnessHints:
    """Presents a `Witness` as `RequestHints`."""

    def __init__(self, witness: Witness) -> None:
        self._witness = witness

    def inferred_prefix(self, holder: Holder, orphan: Stored) -> list[int] | None:
        return self._witness.prefix_before(holder, orphan)

    def is_reannouncement(self, holder: Holder, event: Stored) -> bool:
        return self._witness.is_echo(holder, event)
