"""What an engine says of its own hits, and whether that shows our tokens or our index to be wrong.

A hit may be smaller than predicted for a good reason: the engine evicts blocks while a request waits. Where
the events tell how many, the prediction is lowered by that. Elsewhere any removal excuses a smaller hit.
"""

import math
from collections import Counter, deque
from typing import NamedTuple

from extproc.engines.adapter import Usage
from extproc.fleet.counters import EndpointCounters
from extproc.logs import fields, log
from scorer.speed import OwnFactor

_WINDOW = 32
_MIN_AUDITS = 5
_DRIFT_STARTS, _DRIFT_ENDS = 0.15, 0.05
_DRIFT_LASTS_SECONDS = 300
# An engine's counters tell only sums, so they are compared over this many requests.
_COUNTED_REQUESTS = 32
_MOST_ERRORS, _LEAST_COUNTED = 0.1, 0.8


class Prediction(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    booked_tokens: int
    """The cached tokens if the requests booked ahead of this one have been computed too."""
    media: tuple[int, ...] = ()
    """The fingerprints of the prompt's images."""
    is_estimate: bool = False
    """`cached_tokens` come from what we sent there, and not from events."""
    unreported: Usage = Usage(0, 0)
    """A usage leaves out these tokens of the request's other samples and prompts."""
    evicted_tokens: int | None = None
    """Those that the engine lost while the request waited, if its events have told."""


class Audits:
    def __init__(self, endpoint: str, counters: EndpointCounters, no_usage_fix: str = "") -> None:
        self._endpoint, self._counters, self._no_usage_fix = endpoint, counters, no_usage_fix
        self.results = {"audited": 0, "no_usage": 0, "counters": 0}
        self.tokens: Counter[str] = Counter()
        """Sums of `predicted` and `actual` tokens over audited requests, and of all `achieved` ones."""
        self.of_estimates: Counter[str] = Counter()
        """The tokens of audited requests whose hits were estimated. They are no `predicted` tokens."""
        self.ttft_factor = OwnFactor()
        """The real TTFT over the predicted one, of requests that no event times."""
        self.is_drifting = False
        self._errors: deque[float] = deque(maxlen=_WINDOW)
        self._unseen: Counter[str] = Counter()
        """Sums over requests whose responses we did not see, and what the engine counted meanwhile."""
        self._removals = self._requests = 0
        self._judged_at = self._wrong_at = -math.inf

    def add(
        self, predicted: Prediction, usage: Usage | None, request_id: str | None, sent_at: float, now: float
    ) -> None:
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
            self.of_estimates.update(prompt=prompt, estimated=predicted.cached_tokens, cached=cached)
            self.is_drifting = False
            return
        more_prompt, more_cached = predicted.unreported
        self._add("predicted", predicted.prompt_tokens + more_prompt, predicted.cached_tokens + more_cached)
        self._add("actual", prompt + more_prompt, cached + more_cached)
        if prompt != predicted.prompt_tokens:
            # One token more or less shifts every block after it.
            self._errors.append(1.0)
        elif sent_at >= self._judged_at:
            # One reset that we hear of late misleads all requests that are open, so only one of them counts.
            least = _least_cached(predicted, self._has_removed())
            self._errors.append(max(least - cached, cached - predicted.booked_tokens, 0) / max(prompt, 1))
        else:
            return
        self._judged_at = now
        mean = sum(self._errors) / len(self._errors)
        self._judge(self._errors[-1], mean if len(self._errors) >= _MIN_AUDITS else 0, now, request_id)

    def add_sample(self, usage: Usage) -> None:
        """For an engine with no counters, an audit stands for all the requests since the last one."""
        before, self._requests = self._requests, sum(self._counters.requests.values())
        weight = max(self._requests - before, 1)
        self._add("achieved", usage.prompt_tokens * weight, usage.cached_tokens * weight)

    def add_unseen(self, predicted: Prediction) -> None:
        """Takes a request that the engine has begun, and whose response we will not see."""
        unseen = self._unseen
        unseen["requests"] += 1
        unseen["prompt"] += predicted.prompt_tokens
        unseen["cached"] += predicted.cached_tokens
        unseen["most"] += predicted.booked_tokens
        unseen["least"] += _least_cached(predicted, has_removed=False)
        unseen["least_after_removals"] += _least_cached(predicted, has_removed=True)

    def add_counted(self, prompt_tokens: int, cached_tokens: int, errors: int, now: float) -> None:
        """Takes the rise of the engine's own counters since the last scrape."""
        if now - self._wrong_at > _DRIFT_LASTS_SECONDS:
            self.is_drifting = False
        if not 0 <= cached_tokens <= prompt_tokens:
            return
        self._add("achieved", prompt_tokens, cached_tokens)
        if not (unseen := self._unseen):
            return
        unseen.update(counted_prompt=prompt_tokens, counted_cached=cached_tokens, errors=errors)
        if unseen["requests"] < _COUNTED_REQUESTS:
            return
        self._unseen = Counter()
        prompt, counted, cached = unseen["prompt"], unseen["counted_prompt"], unseen["counted_cached"]
        least = unseen["least_after_removals" if self._has_removed() else "least"]
        # We predicted hits for requests that the engine never began, so the sums prove nothing.
        if unseen["errors"] > _MOST_ERRORS * unseen["requests"] or counted <= _LEAST_COUNTED * prompt:
            return
        self.results["counters"] += unseen["requests"]
        self._add("predicted", prompt, unseen["cached"])
        # The engine's share is scaled to our own requests, so that the sums over replicas stay comparable.
        self._add("actual", prompt, round(prompt * cached / counted))
        # The tokens that only one side has counted, such as other clients', may all be hits or all misses.
        only_ours, only_its = max(prompt - counted, 0), max(counted - prompt, 0)
        error = max(least - only_ours - cached, cached - only_its - unseen["most"], 0) / max(prompt, 1)
        self._judge(error, error, now, None)

    def _add(self, name: str, prompt_tokens: int, cached_tokens: int) -> None:
        self.tokens[f"{name}_prompt"] += prompt_tokens
        self.tokens[f"{name}_cached"] += cached_tokens

    def _has_removed(self) -> bool:
        """Whether the engine has dropped any blocks since the last call."""
        events = self._counters.events
        before, self._removals = self._removals, events["removed"] + events["cleared"]
        return before != self._removals

    def _judge(self, last_error: float, mean_error: float, now: float, request_id: str | None) -> None:
        if is_wrong := last_error > _DRIFT_ENDS:
            self._wrong_at = now
        if self.is_drifting:
            self.is_drifting = mean_error > _DRIFT_ENDS
        elif is_wrong and mean_error > _DRIFT_STARTS:
            self.is_drifting = True
            log.warning(
                "predictions differ from what the engine reports; run `prefixroute doctor`",
                extra=fields(endpoint=self._endpoint, mean_error=round(mean_error, 2), request_id=request_id),
            )


def _least_cached(predicted: Prediction, has_removed: bool) -> int:
    if predicted.evicted_tokens is None:
        return 0 if has_removed else predicted.cached_tokens
    return max(predicted.cached_tokens - predicted.evicted_tokens, 0)
