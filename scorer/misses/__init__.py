"""Tells why prompt tokens were not cached, and which prefixes waste the most prefill."""

from scorer.misses.counter import Miss, MissCounter
from scorer.misses.findings import Cause, Finding

__all__ = ["Cause", "Finding", "Miss", "MissCounter"]
