"""One endpoint's counts, as plain numbers. Metrics read them at scrape time, so they go when it goes."""

from dataclasses import dataclass, field

SCORED = "scored"


def _zeros(*labels: str) -> dict[str, int]:
    return dict.fromkeys(labels, 0)


@dataclass(slots=True)
class EndpointCounters:
    requests: dict[str, int] = field(default_factory=lambda: _zeros(SCORED))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    best_cached_tokens: int = 0

    events: dict[str, int] = field(
        default_factory=lambda: _zeros("stored", "removed", "cleared", "unknown", "malformed")
    )
    gaps: dict[str, int] = field(default_factory=lambda: _zeros("replayed", "lost", "joined_late"))
    resets: dict[str, int] = field(default_factory=lambda: _zeros("disconnected", "restarted", "lost_events"))
    replay_failures: int = 0
    event_lag: float = 0.0
    orphaned_blocks: int = 0
    inferred_blocks: int = 0
    over_cap_blocks: int = 0
    unannounced: int = 0
    """Requests since the last event batch that ended with new blocks and no word of them."""
