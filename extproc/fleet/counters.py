"""One endpoint's counts, as plain numbers. Metrics read them at each scrape, so they go with the endpoint."""

from dataclasses import dataclass, field

from extproc.events.counters import EventCounters, zeros

SCORED = "scored"


@dataclass(slots=True)
class EndpointCounters(EventCounters):
    requests: dict[str, int] = field(default_factory=lambda: zeros(SCORED))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    best_cached_tokens: int = 0
    responses: dict[str, int] = field(default_factory=lambda: zeros("2xx", "3xx", "4xx", "5xx"))
    pick_checks: dict[str, int] = field(default_factory=lambda: zeros("followed", "not_followed"))
