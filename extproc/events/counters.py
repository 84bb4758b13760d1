"""What has happened to one endpoint's events."""

from dataclasses import dataclass, field


def zeros(*labels: str) -> dict[str, int]:
    """A metric series that starts at 0 shows its first rise."""
    return dict.fromkeys(labels, 0)


@dataclass(slots=True)
class EventCounters:
    events: dict[str, int] = field(
        default_factory=lambda: zeros("stored", "removed", "cleared", "unknown", "malformed")
    )
    gaps: dict[str, int] = field(default_factory=lambda: zeros("replayed", "lost", "joined_late"))
    resets: dict[str, int] = field(
        default_factory=lambda: zeros("disconnected", "restarted", "lost_events", "stalled", "model_changed")
    )
    batches: int = 0
    replay_failures: int = 0
    event_lag: float = 0.0
    orphaned_blocks: int = 0
    inferred_blocks: int = 0
    over_cap_blocks: int = 0
