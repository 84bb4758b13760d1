"""Holds our predictions against the usage that engines report."""

import math
import random
import re
from collections import deque
from dataclasses import dataclass

from extproc.logs import fields, log

# Inside a JSON string every quote is escaped, so generated text cannot look like this.
_COUNT = re.compile(
    rb'"(prompt_tokens|input_tokens|cached_tokens|cache_(?:read|creation)_input_tokens)"\s{0,8}:\s{0,8}(\d{1,12})\D'
)
_OVERLAP = 80
_WINDOW = 32
_MIN_AUDITS = 5
_DRIFT_STARTS, _DRIFT_ENDS = 0.15, 0.05
# At the default share of 1%, audits may read one chunk for each request routed.
_CHUNKS_AN_AUDIT = 100
_MOST_SAVED_CHUNKS = 20_000


class Sampler:
    """Chooses the responses to audit. Each chunk costs a message, so of long streams it takes fewer."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._earned = _CHUNKS_AN_AUDIT * share / (1 - share) if share < 1 else math.inf
        self._allowance: float = _MOST_SAVED_CHUNKS

    def takes_next(self) -> bool:
        self._allowance = min(self._allowance + self._earned, _MOST_SAVED_CHUNKS)
        return self._allowance > 0 and random.random() < self._share

    def count_chunk(self) -> None:
        self._allowance -= 1


class UsageReader:
    """Finds the usage in a JSON or SSE response of any API, however it is cut, without keeping it."""

    def __init__(self) -> None:
        self._tail = b""
        self._counts: dict[bytes, int] = {}

    def feed(self, chunk: bytes) -> None:
        text = self._tail + chunk
        if b'_tokens"' in text:
            self._counts.update((name, int(count)) for name, count in _COUNT.findall(text))
        self._tail = text[-_OVERLAP:]

    def usage(self) -> tuple[int, int] | None:
        """(prompt tokens, cached tokens), or None where the engine left either out."""
        counts = self._counts
        prompt = counts.get(b"prompt_tokens", counts.get(b"input_tokens"))
        if prompt is None:
            return None
        if (read := counts.get(b"cache_read_input_tokens")) is not None:
            return prompt + read + counts.get(b"cache_creation_input_tokens", 0), read
        cached = counts.get(b"cached_tokens")
        return None if cached is None else (prompt, cached)


@dataclass(slots=True)
class Prediction:
    prompt_tokens: int
    cached_tokens: int
    booked_tokens: int
    """What is cached if the bookings ahead of it are, too."""


class Audits:
    """One endpoint's."""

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
