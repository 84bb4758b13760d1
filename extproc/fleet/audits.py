"""Compares our predictions with the usage that engines report."""

from collections import deque
from dataclasses import dataclass

from extproc.logs import fields, log

_WINDOW = 32
_MIN_AUDITS = 5
_DRIFT_STARTS, _DRIFT_ENDS = 0.15, 0.05


@dataclass(slots=True)
class Prediction:
    prompt_tokens: int
    cached_tokens: int
    booked_tokens: int
    """The cached tokens if the requests booked ahead of this one have been computed too."""


class Audits:
    """The audits of one endpoint, and whether they show that its predictions drift."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self.results = {"audited": 0, "no_usage": 0}
        self.predicted_prompt = self.actual_prompt = self.predicted_cached = self.actual_cached = 0
        self.is_drifting = False
        self._errors: deque[float] = deque(maxlen=_WINDOW)

    def add(self, predicted: Prediction, usage: tuple[int, int] | None, request_id: str | None) -> None:
        if usage is None:
            if not self.results["no_usage"]:
                log.info(
                    "no cached tokens to audit; start vLLM with --enable-prompt-tokens-details",
                    extra=fields(endpoint=self._endpoint, request_id=request_id),
                )
            self.results["no_usage"] += 1
            return
        prompt, cached = usage
        self.results["audited"] += 1
        self.predicted_prompt += predicted.prompt_tokens
        self.actual_prompt += prompt
        self.predicted_cached += predicted.cached_tokens
        self.actual_cached += cached

        missed = max(predicted.cached_tokens - cached, cached - predicted.booked_tokens, 0)
        # One token more or less shifts every block after it.
        self._errors.append(missed / max(prompt, 1) if prompt == predicted.prompt_tokens else 1.0)
        error = sum(self._errors) / len(self._errors)
        if self.is_drifting:
            self.is_drifting = error > _DRIFT_ENDS
        elif len(self._errors) >= _MIN_AUDITS and error > _DRIFT_STARTS:
            self.is_drifting = True
            log.warning(
                "predictions differ from what the engine reports; run `prefixroute doctor`",
                extra=fields(endpoint=self._endpoint, mean_error=round(error, 2), request_id=request_id),
            )
