"""The one table of conversations. It tells where a request's last turn went, also without token ids."""

from collections.abc import Iterator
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
    sent_at: float


class Conversations:
    def __init__(self) -> None:
        self.by_name: FIFOCache[int, object] = FIFOCache(_MAX_NAMES)
        """A name is a hash of the leading messages. The recorder keeps its sessions here under its own."""

    def add(self, name: int, turn: Turn) -> None:
        self.by_name.pop(name, None)  # This keeps the names in the order of their latest turns.
        self.by_name[name] = turn

    def since(self, start: float) -> Iterator[Turn]:
        """The latest turn of each conversation that has had one since `start`, if it is still cached."""
        for name in reversed(list(self.by_name)):
            if turn := self.last_turn(name):
                if turn.sent_at < start:
                    return
                yield turn

    def last_turn(self, name: int) -> Turn | None:
        """None if the turn's cache has been emptied since."""
        turn = self.by_name.get(name)
        if not isinstance(turn, Turn) or turn.holder.is_removed or turn.holder.resets != turn.resets:
            return None
        return turn
