"""Counts requests by model version, so that a canary can be compared with the rest."""

from extproc.metrics import Metrics
from extproc.pipeline.outcomes import Ended, Ending, Leg, Planned
from extproc.pipeline.request import Choice

_MAX_VERSIONS = 256


class Versions:
    def __init__(self, metrics: Metrics) -> None:
        self._families = metrics.by_version
        self._requests, self._responses, self._tokens, self._seconds = metrics.by_version
        self._seen: set[tuple[str, str, str]] = set()

    def on_planned(self, planned: Planned) -> None:
        if choice := planned.request.choice:
            labels, computes = self._labels(choice, planned.serves.leg), planned.computes.leg
            self._requests.labels(*labels, choice.reason).inc()
            if computes.is_scored:
                self._tokens.labels(*labels, "prompt").inc(computes.prompt_tokens)
                self._tokens.labels(*labels, "cached").inc(computes.expected_tokens)

    def on_ended(self, ended: Ended) -> None:
        leg, status = ended.leg, ended.status or 0
        if leg.choice and leg.role != "prefill" and 200 <= status < 600:
            labels = self._labels(leg.choice, leg)
            self._responses.labels(*labels, f"{status // 100}xx").inc()
            if ended.ending is Ending.SEEN and status < 400:
                self._seconds.labels(*labels).observe(ended.now - leg.sent_at)

    def _labels(self, choice: Choice, leg: Leg) -> tuple[str, str, str]:
        version = leg.endpoint.version
        labels = choice.rule, choice.target or "", version.label if version else ""
        if labels not in self._seen and len(self._seen) == _MAX_VERSIONS:
            # By now most series are those of rollouts that are over.
            self._seen.clear()
            for family in self._families:
                family.clear()
        self._seen.add(labels)
        return labels
