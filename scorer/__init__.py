"""Prefix-cache scores for vLLM requests, with no server. The names here are the whole public surface."""

from scorer.events import Cleared, Removed, Stored
from scorer.index.block_index import BlockIndex
from scorer.index.holder import Holder
from scorer.request import Prompt, Reason, Request, Unscorable
from scorer.router import Candidates, Router
from scorer.scores import Scale, cached_tokens, score

__all__ = [
    "BlockIndex",
    "Candidates",
    "Cleared",
    "Holder",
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
