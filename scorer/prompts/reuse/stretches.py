"""The results of recent stretches of passes, for all templates of the process."""

from dataclasses import dataclass, field
from sys import getsizeof

from scorer.prompts.byte_cache import ByteCache


@dataclass(slots=True)
class Stretch:
    text: str = ""
    changes: bytes = b""
    """What the passes wrote to each namespace."""
    reach: int = 0
    """How many of the list's items the passes depend on. One more than it had means that they saw its end."""
    ahead: bytes = b""
    """Those of these items that come after the stretch's own."""
    link: object = field(default_factory=object)
    """Stands for this stretch and all before it, in the key of the next."""

    @property
    def size(self) -> int:
        return getsizeof(self.text) + len(self.changes) + len(self.ahead)


CACHE = ByteCache[Stretch]()
"""A key is what came before the stretch, and its own items."""
