"""How fast the holders compute prompts, learned from how soon they announce the blocks."""

import math
from dataclasses import dataclass, field

_HOLDER_MEMORY_TOKENS = 200_000
_MODEL_MEMORY_TOKENS = 1_000_000
# Until it has computed about this many tokens, a holder is taken to be like the others of its model.
_PRIOR_TOKENS = 20_000
_MOST_DIFFERENCE = 4.0
# A busy engine looks slower than it is, so the measured ratio is raised to this power.
_TRUST = 0.7
# This stands in until a first prefill has been measured.
_GUESSED_TOKENS_PER_SECOND = 10_000
_RECENT_REQUESTS = 128


@dataclass(slots=True)
class Pace:
    """Recent prefill and the time that it took. Older prefill counts for less and less."""

    tokens: float = 0.0
    seconds: float = 0.0

    def add(self, tokens: float, seconds: float, memory_tokens: int) -> None:
        kept = math.exp(-tokens / memory_tokens)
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
        holder.add(tokens, seconds, _HOLDER_MEMORY_TOKENS)
        self._pace.add(tokens, seconds, _MODEL_MEMORY_TOKENS)
        if self._pace.seconds <= 0:
            return 1.0
        self.prefill_rate = self._pace.tokens / self._pace.seconds
        ratio = (holder.seconds * self.prefill_rate + _PRIOR_TOKENS) / (holder.tokens + _PRIOR_TOKENS)
        return math.pow(min(max(ratio, 1 / _MOST_DIFFERENCE), _MOST_DIFFERENCE), _TRUST)
