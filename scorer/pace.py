"""How fast each holder computes prompts, learned from how soon it announces their blocks."""

import math
from dataclasses import dataclass

_HOLDER_MEMORY_TOKENS = 200_000
_FLEET_MEMORY_TOKENS = 1_000_000
# Until it has shown about so many tokens, a holder is taken to be like the fleet.
_PRIOR_TOKENS = 20_000
_MOST_DIFFERENCE = 4.0
# Below 1, since a busy engine looks slower than it is.
_TRUST = 0.7


@dataclass(slots=True)
class Pace:
    tokens: float = 0.0
    seconds: float = 0.0

    def add(self, tokens: float, seconds: float, memory_tokens: int) -> None:
        kept = math.exp(-tokens / memory_tokens)
        self.tokens = self.tokens * kept + tokens
        self.seconds = self.seconds * kept + seconds


def observe(holder: Pace, fleet: Pace, tokens: float, seconds: float) -> float:
    """Adds prefill that took `seconds`. Returns the holder's time per token over the fleet's."""
    holder.add(tokens, seconds, _HOLDER_MEMORY_TOKENS)
    fleet.add(tokens, seconds, _FLEET_MEMORY_TOKENS)
    if fleet.seconds <= 0:
        return 1.0
    fleet_tokens_meanwhile = holder.seconds * fleet.tokens / fleet.seconds
    ratio = (fleet_tokens_meanwhile + _PRIOR_TOKENS) / (holder.tokens + _PRIOR_TOKENS)
    return math.pow(min(max(ratio, 1 / _MOST_DIFFERENCE), _MOST_DIFFERENCE), _TRUST)
