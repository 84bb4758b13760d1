"""Prefix-cache scores for vLLM requests, with no server. The names here are the whole public surface."""

from scorer.booking import Booking
from scorer.decision import Candidates, Decision
from scorer.events import Attention, Cleared, Removed, Stored
from scorer.index import Applied, BlockIndex
from scorer.index.holder import Holder
from scorer.load import EngineReport
from scorer.match import Match
from scorer.request import MediaItem, Prompt, Reason, Request, Unscorable
from scorer.router import Router
from scorer.scores import Scale, cached_tokens, score

__all__ = [
    "Applied",
    "Attention",
    "BlockIndex",
    "Booking",
    "Candidates",
    "Cleared",
    "Decision",
    "EngineReport",
    "Holder",
    "Match",
    "MediaItem",
    "Prompt",
    "Reason",
    "Removed",
    "Request",
    "Router",
    "Scale",
    "Stored",
    "Unscorable",
    "cached_tokens",
    "score",
]
