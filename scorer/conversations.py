"""The one table of conversations. Where a request has no token ids, it tells where its last turn went."""

from dataclasses import dataclass

from cachetools import FIFOCache

from scorer.index.holder import Holder

_MAX_NAMES = 98_304


@dataclass(slots=True)
class Turn:
    """A conversation's latest turn."""

    holder: Holder
    resets: int
    """`Holder.resets` when the turn was sent."""
    prompt_tokens: int


class Conversations:
    def __init__(self) -> None:
        self.by_name: FIFOCache[int, object] = FIFOCache(_MAX_NAMES)
        """A name is a hash of the leading messages. The recorder keeps its sessions here under its own."""

    def last_turn(self, name: int) -> Turn | None:
        """None if the turn's cache has been emptied since."""
        turn = self.by_name.get(name)
        if not isinstance(turn, Turn) or turn.holder.is_removed or turn.holder.resets != turn.resets:
            return None
        return turn
