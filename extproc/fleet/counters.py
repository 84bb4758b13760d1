"""One endpoint's counts, as plain numbers. Metrics read them at each scrape, so they go with the endpoint."""

from dataclasses import dataclass, field

from extproc.events.stream import EventCounters, zeros
from extproc.fleet.health.signals import EJECTIONS
from scorer import Decision, Holder
from scorer.scores import repeated_tokens

SCORED = "scored"
_ID_OUTCOMES = """
    sent inexact shape sidecar stopped unchecked template not_taken too_long new_shape retry no_room
"""


@dataclass(slots=True)
class EndpointCounters(EventCounters):
    requests: dict[str, int] = field(default_factory=lambda: zeros(SCORED))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    best_cached_tokens: int = 0
    expected_tokens: int = 0
    """The cached tokens, and those that requests just ahead are computing."""
    best_expected_tokens: int = 0
    predicted_tokens: int = 0
    """The expected tokens, or the estimated ones where those are more."""
    evicted_tokens: int = 0
    """Those of them that were evicted while their request waited."""
    estimated_tokens: dict[str, int] = field(default_factory=lambda: zeros("sent", "conversation"))
    """Tokens that were probably cached, by what the estimate rests on."""
    responses: dict[str, int] = field(default_factory=lambda: zeros("2xx", "3xx", "4xx", "5xx"))
    pick_checks: dict[str, int] = field(default_factory=lambda: zeros("followed", "not_followed"))
    ejections: dict[str, int] = field(default_factory=lambda: zeros(*EJECTIONS.values()))
    prefills: dict[str, int] = field(default_factory=dict)
    """The prompts that it was to compute for a decoder, by their result."""
    token_ids: dict[str, int] = field(default_factory=lambda: zeros(*_ID_OUTCOMES.split()))
    token_id_checks: dict[str, int] = field(default_factory=lambda: zeros("equal", "different", "failed"))

    def add_tokens(
        self, decision: Decision, cached: int, holder: Holder | None = None, best: int = 0
    ) -> None:
        """`holder` and `best` are for a request that went where it liked, and so was booked nowhere."""
        request, known, estimated = decision.request, decision.view.known, 0
        if decision.view.estimated is not None and not holder:
            estimated = decision.estimated_tokens
            self.estimated_tokens["sent" if request else "conversation"] += estimated
        if not request:
            return
        expected, more_prompt, more = cached, 0, 0
        if not holder:
            expected, best = max(cached, int(known[decision.position])), int(known[known.argmax()])
        if request.samples > 1 or len(request.prompts) > 1:
            more_prompt, more = repeated_tokens(request, decision.matches, holder or decision.holder)
        prompt, best_cached = decision.prompt_tokens + more_prompt, decision.best_cached_tokens()
        self.prompt_tokens += prompt
        self.cached_tokens += cached + more
        self.expected_tokens += expected + more
        self.predicted_tokens += max(expected, estimated) + more
        self.best_cached_tokens += min(best_cached + more, prompt)
        self.best_expected_tokens += min(max(best, best_cached) + more, prompt)
