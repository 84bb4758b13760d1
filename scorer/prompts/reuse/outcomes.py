"""Counts how the long chats of each model were rendered, so that a template that allows no reuse shows."""

import threading
from collections import Counter

REUSED = "reused"
"""Most passes of the template's loops were known."""
RENDERED = "rendered"
"""Most passes were new, and are now kept."""
UNSUPPORTED = "unsupported"
"""The template reads its input in a way that keeps its passes from being reused."""

_counts: Counter[tuple[str, str]] = Counter()
_lock = threading.Lock()


def count(model: str, outcome: str) -> None:
    with _lock:
        _counts[model, outcome] += 1


def render_counts(model: str) -> dict[str, int]:
    with _lock:
        return {outcome: _counts[model, outcome] for outcome in (REUSED, RENDERED, UNSUPPORTED)}
