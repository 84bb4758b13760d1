"""One endpoint's counts, as plain numbers. Metrics read them at each scrape, so they go with the endpoint."""

from dataclasses import dataclass, field

from extproc.events.counters import EventCounters, zeros
from extproc.fleet.health.signals import EJECTIONS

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
    estimated_tokens: dict[str, int] = field(default_factory=lambda: zeros("sent", "conversation"))
    """Tokens that were probably cached, by what the estimate rests on."""
    responses: dict[str, int] = field(default_factory=lambda: zeros("2xx", "3xx", "4xx", "5xx"))
    pick_checks: dict[str, int] = field(default_factory=lambda: zeros("followed", "not_followed"))
    ejections: dict[str, int] = field(default_factory=lambda: zeros(*EJECTIONS.values()))
    prefills: dict[str, int] = field(default_factory=dict)
    """The prompts that it was to compute for a decoder, by their result."""
    token_ids: dict[str, int] = field(default_factory=lambda: zeros(*_ID_OUTCOMES.split()))
    token_id_checks: dict[str, int] = field(default_factory=lambda: zeros("equal", "different", "failed"))

    def add_scored(
        self, prompt: int, cached: int, best_cached: int, expected: int, best_expected: int, requests: int = 1
    ) -> None:
        """A split request counts on its decoder, and only its tokens count on its prefiller."""
        self.requests[SCORED] += requests
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        self.best_cached_tokens += best_cached
        self.expected_tokens += expected
        self.best_expected_tokens += best_expected
