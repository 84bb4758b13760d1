"""Cache scores in 0..1, and the cached tokens that an engine would report."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from scorer.index.block_index import BlockIndex
from scorer.index.holder import Holder
from scorer.match import Match
from scorer.request import Request, common_tokens

_MOST_SAMPLES = 128


class Scale(StrEnum):
    SHARE = "share"
    """Matched blocks over the prompt's full blocks."""
    MIN_MAX = "min_max"
    """0 for the shortest match and 1 for the longest, among the holders that match at all."""


def score(
    index: BlockIndex, request: Request | None, holders: Iterable[Holder], scale: Scale = Scale.SHARE
) -> dict[Holder, float]:
    """Scores each holder. With no request there are no scores."""
    if request is None:
        return {}
    request, holders = index.media.spliced(request), list(holders)
    matches = [index.match(request, prompt) for prompt in request.prompts] if request.reads_cache else []
    # A holder that has told no block size yet may still match, in a shared store.
    sizes = {each: level.block_size for each in holders for match in matches if (level := match.level(each))}
    matched = {each: sum(m.weighted_blocks(each) for m in matches) * sizes.get(each, 0) for each in holders}
    found = [tokens for tokens in matched.values() if tokens]
    low, high = min(found, default=0), max(found, default=0)

    def scaled(holder: Holder, tokens: float) -> float:
        if scale is Scale.MIN_MAX:
            return (tokens - low) / (high - low) if high > low else 1.0
        return tokens / sum(prompt.length - prompt.length % sizes[holder] for prompt in request.prompts)

    return {holder: scaled(holder, tokens) if tokens else 0.0 for holder, tokens in matched.items()}


def repeated_tokens(request: Request, matches: Sequence[Match], holder: Holder) -> tuple[int, int]:
    """The prompt tokens and the hits that an engine counts beyond the matches of the request's prompts.

    It counts each sample as a request, and each sample or prompt hits the blocks of the one before it.
    """
    prompts, copies = request.prompts, min(max(request.samples, 1), _MOST_SAMPLES) - 1
    size, cached = holder.block_size or 16, 0
    for at in range(-min(len(matches), len(prompts)), 0):
        match, tokens = matches[at], prompts[at].tokens
        shared = common_tokens(tokens, prompts[at - 1].tokens) if at > -len(prompts) else 0
        cached += max(match.reusable(shared // size, size) - match.cached_tokens(holder), 0)
        cached += copies * match.reusable(len(tokens) // size, size)
    return copies * request.prompt_tokens, cached


def cached_tokens(index: BlockIndex, request: Request, holders: Iterable[Holder]) -> dict[Holder, int]:
    """What each holder's engine would put in its usage now.

    That describes the last prompt or sample, which also hits the blocks of those before it.
    """
    if not request.reads_cache:
        return dict.fromkeys(holders, 0)
    *earlier, last = index.media.spliced(request).prompts
    match = index.match(request, last)
    if request.samples > 1:
        shared = len(last.tokens)
    else:
        shared = max((common_tokens(last.tokens, prompt.tokens) for prompt in earlier), default=0)
    return {
        holder: max(match.cached_tokens(holder), match.reusable(shared // size, size))
        if (size := holder.block_size)
        else match.cached_tokens(holder)
        for holder in holders
    }
