"""Compares our predictions with the usage that engines report."""

from collections import deque
from dataclasses import dataclass

from extproc.logs import fields, log

_WINDOW = 32
_MIN_AUDITS = 5
_DRIFT_STARTS, _DRIFT_ENDS = 0.15, 0.05
# An engine's counters tell only a hit rate, so they are compared over this many requests. It takes more where
# they include other routers' requests, which are only on average like ours.
_COUNTED_REQUESTS, _COUNTED_REQUESTS_IF_SHARED = 32, 256
_MOST_ERRORS, _LEAST_COUNTED, _MOST_COUNTED_ALONE = 0.1, 0.8, 1.25


@dataclass(slots=True)
class Prediction:
    prompt_tokens: int
    cached_tokens: int
    booked_tokens: int
    """The cached tokens if the requests booked ahead of this one have been computed too."""
    media: tuple[int, ...] = ()
    """The fingerprints of the prompt's images."""
    is_estimate: bool = False
    """`cached_tokens` come from what we sent there, and not from events."""


@dataclass(slots=True)
class _Unseen:
    """Sums over requests whose responses we did not see, and what the engine counted meanwhile."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    booked_tokens: int = 0
    counted_prompt: int = 0
    counted_cached: int = 0
    errors: int = 0


class Audits:
    """The audits of one endpoint, and whether they show that its predictions drift."""

    def __init__(self, endpoint: str, no_usage_fix: str = "") -> None:
        self._no_usage_fix = no_usage_fix
        self._endpoint = endpoint
        self.results = {"audited": 0, "no_usage": 0, "counters": 0}
        self.predicted_prompt = self.actual_prompt = self.predicted_cached = self.actual_cached = 0
        self.of_estimates = {"prompt": 0, "estimated": 0, "cached": 0}
        """The tokens of audited requests whose hits were estimated. They count in none of the sums above."""
        self.is_drifting = False
        self._errors: deque[float] = deque(maxlen=_WINDOW)
        self._unseen = _Unseen()

    def add(self, predicted: Prediction, usage: tuple[int, int] | None, request_id: str | None) -> None:
        if usage is None:
            if not self.results["no_usage"]:
                log.info(
                    f"no cached tokens to audit; {self._no_usage_fix}",
                    extra=fields(endpoint=self._endpoint, request_id=request_id),
                )
            self.results["no_usage"] += 1
            return
        prompt, cached = usage
        self.results["audited"] += 1
        if predicted.is_estimate:
            self.of_estimates["prompt"] += prompt
            self.of_estimates["estimated"] += predicted.cached_tokens
            self.of_estimates["cached"] += cached
            self.is_drifting = False
            return
        self.predicted_prompt += predicted.prompt_tokens
        self.actual_prompt += prompt
        self.predicted_cached += predicted.cached_tokens
        self.actual_cached += cached

        missed = max(predicted.cached_tokens - cached, cached - predicted.booked_tokens, 0)
        # One token more or less shifts every block after it.
        self._errors.append(missed / max(prompt, 1) if prompt == predicted.prompt_tokens else 1.0)
        self._judge(sum(self._errors) / len(self._errors), len(self._errors) >= _MIN_AUDITS, request_id)

    def add_unseen(self, predicted: Prediction) -> None:
        unseen = self._unseen
        unseen.requests += 1
        unseen.prompt_tokens += predicted.prompt_tokens
        unseen.cached_tokens += predicted.cached_tokens
        unseen.booked_tokens += predicted.booked_tokens

    def add_counted(self, prompt_tokens: int, cached_tokens: int, errors: int) -> None:
        """Takes the rise of the engine's own counters since the last scrape."""
        unseen = self._unseen
        if not unseen.requests or not 0 <= cached_tokens <= prompt_tokens:
            return
        unseen.counted_prompt += prompt_tokens
        unseen.counted_cached += cached_tokens
        unseen.errors += errors
        counted_share = unseen.counted_prompt / max(unseen.prompt_tokens, 1)
        was_refused = unseen.errors > _MOST_ERRORS * unseen.requests or counted_share < _LEAST_COUNTED
        if was_refused and unseen.requests >= _COUNTED_REQUESTS:
            # We predicted hits for requests that the engine never began, so the sums prove nothing.
            self._unseen = _Unseen()
            return
        is_alone = counted_share < _MOST_COUNTED_ALONE
        needed = _COUNTED_REQUESTS if is_alone else _COUNTED_REQUESTS_IF_SHARED
        if unseen.requests < needed or not (unseen.counted_prompt and unseen.prompt_tokens):
            return
        self._unseen = _Unseen()
        self.results["counters"] += unseen.requests
        # The engine's share is scaled to our own requests, so that the sums over replicas stay comparable.
        cached = round(unseen.prompt_tokens * unseen.counted_cached / unseen.counted_prompt)
        self.predicted_prompt += unseen.prompt_tokens
        self.actual_prompt += unseen.prompt_tokens
        self.predicted_cached += unseen.cached_tokens
        self.actual_cached += cached
        missed = max(unseen.cached_tokens - cached, cached - unseen.booked_tokens, 0)
        self._judge(missed / unseen.prompt_tokens, True, None)

    def _judge(self, error: float, is_enough: bool, request_id: str | None) -> None:
        if self.is_drifting:
            self.is_drifting = error > _DRIFT_ENDS
        elif is_enough and error > _DRIFT_STARTS:
            self.is_drifting = True
            log.warning(
                "predictions differ from what the engine reports; run `prefixroute doctor`",
                extra=fields(endpoint=self._endpoint, mean_error=round(error, 2), request_id=request_id),
            )
