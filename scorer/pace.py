"""How fast the holders compute prompts, learned from how soon they announce the blocks."""

import math
from dataclasses import dataclass, field

_MEMORY_TOKENS = 500_000
# One stall must not rule a holder out for long.
_MOST_DIFFERENCE = 4.0
# This stands in until a first prefill has been measured.
_GUESSED_TOKENS_PER_SECOND = 10_000
_RECENT_REQUESTS = 128


@dataclass(slots=True)
class Pace:
    """Recent prefill and the time that it took. Older prefill counts for less and less."""

    tokens: float = 0.0
    seconds: float = 0.0

    def add(self, tokens: float, seconds: float) -> None:
        kept = math.exp(-tokens / _MEMORY_TOKENS)
        self.tokens = self.tokens * kept + tokens
        self.seconds = self.seconds * kept + seconds


@dataclass(slots=True)
class Traffic:
    """What one model's recent requests were like, and how fast its engines computed them."""

    usual_prompt_tokens: float = 0.0
    usual_new_tokens: float = 0.0
    prefill_rate: float = _GUESSED_TOKENS_PER_SECOND
    """Tokens a second on one engine, with the decoding that goes on beside the prefill."""
    _requests: int = 0
    _pace: Pace = field(default_factory=Pace)

    def add_request(self, prompt_tokens: int, new_tokens: int) -> None:
        """A request with no prompt, such as a GET, says nothing about prompts."""
        if prompt_tokens:
            self._requests = min(self._requests + 1, _RECENT_REQUESTS)
            self.usual_new_tokens += (new_tokens - self.usual_new_tokens) / self._requests
            self.usual_prompt_tokens += (prompt_tokens - self.usual_prompt_tokens) / self._requests

    def add_prefill(self, holder: Pace, tokens: float, seconds: float) -> float:
        """Returns the holder's slowness: its time for a token, over that of all the model's holders."""
        holder.add(tokens, seconds)
        self._pace.add(tokens, seconds)
        if self._pace.seconds <= 0:
            return 1.0
        self.prefill_rate = self._pace.tokens / self._pace.seconds
        ratio = holder.seconds * self.prefill_rate / holder.tokens
        return min(max(ratio, 1 / _MOST_DIFFERENCE), _MOST_DIFFERENCE)
