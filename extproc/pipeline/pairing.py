"""In a pool with roles: which requests can be split, and which engines may compute a decoder's prompts."""

from collections.abc import Mapping
from dataclasses import replace

from cachetools import FIFOCache

from extproc.fleet.catalog import Catalog
from extproc.fleet.eligibility import FOR_OPTIONAL_PREFILLS, FOR_PREFILLS, Eligibility, Eligible, Need
from extproc.fleet.endpoint import Endpoint
from scorer import Candidates, Holder

NO_PREFILLER = "no prefiller for its decoder"
_MAX_REMEMBERED = 256


def can_split(fields: Mapping[str, object]) -> bool:
    """Whether one pull can serve the request, and both engines would make the same prompt of it."""
    if "token_ids" in fields and isinstance(sampling := fields.get("sampling_params"), dict):
        fields = {**fields, **sampling}
    prompt = fields.get("prompt")
    has_several_prompts = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return not (
        has_several_prompts
        or fields.get("n") not in (None, 1)
        or fields.get("use_beam_search")
        # The decoder needs the logits of the prompt itself for these.
        or fields.get("prompt_logprobs") is not None
        or fields.get("prompt_logprob_token_ids") is not None
        or fields.get("echo")
        # Only the decoder has the earlier turns.
        or fields.get("previous_response_id")
        or fields.get("background")
        # How much these cut off depends on the output's limit, which differs between the legs.
        or fields.get("truncate_prompt_tokens") == -1
        or fields.get("truncation") == "auto"
    )


def needs_whole_engine(fields: Mapping[str, object]) -> bool:
    """Whether the answer holds what only the engine that computes the prompt can give."""
    start = fields.get("logprob_start_len")
    starts = start if isinstance(start, list) else [start]
    return bool(
        (fields.get("return_logprob") and any(each not in (None, -1) for each in starts))
        or (fields.get("echo") and type(fields.get("logprobs")) is int)
        or fields.get("return_hidden_states")
    )


def can_pair(decoder: Endpoint, prefiller: Endpoint) -> bool:
    # Another version's KV may be that of other tokens. A decoder that cannot serve alone has to risk that.
    is_other = decoder.version != prefiller.version and decoder.probe_answers and prefiller.probe_answers
    if is_other and not (decoder.needs_prefiller and decoder.model is prefiller.model):
        return False
    has_roles = prefiller.spec.role == "prefill" and decoder.needs_prefiller
    return decoder.engine.accepts(prefiller.engine) and (
        has_roles or not decoder.engine.traits.has_fixed_roles
    )


class Pairing:
    """It holds for one state of the fleet."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._fit = Eligibility(catalog, FOR_OPTIONAL_PREFILLS)
        self._at_a_pinch = Eligibility(catalog, FOR_PREFILLS)
        self._known: FIFOCache[tuple[object, ...], Eligible] = FIFOCache(_MAX_REMEMBERED)

    def with_prefillers(self, decoders: Eligible, need: Need, may_choose: bool, now: float) -> Eligible:
        """Without `may_choose`, only the decoders that cannot serve alone get prefillers."""
        need = need._replace(over_weight=frozenset())
        fit, at_a_pinch = self._fit.of(need, now), self._at_a_pinch.of(need, now)
        key = decoders.candidates, fit.candidates, at_a_pinch.candidates, may_choose
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._paired(decoders, fit, at_a_pinch, may_choose)
        return known

    def _paired(self, decoders: Eligible, fit: Eligible, at_a_pinch: Eligible, may_choose: bool) -> Eligible:
        """A decoder that can serve alone takes only a `fit` prefiller. Any other takes what there is."""
        endpoint_of, skipped = self.catalog.endpoint_of, dict(decoders.skipped)
        alike: dict[tuple[Holder, ...], Candidates] = {}
        prefillers: dict[Holder, Candidates] = {}
        for holder in decoders.candidates.holders:
            decoder = endpoint_of[holder]
            offered = at_a_pinch if decoder.needs_prefiller else fit if may_choose else None
            holders = offered.candidates.holders if offered else ()
            theirs = tuple(each for each in holders if can_pair(decoder, endpoint_of[each]))
            if theirs or not decoder.needs_prefiller:
                prefillers[holder] = alike.get(theirs) or alike.setdefault(theirs, Candidates(theirs))
            else:
                skipped[decoder] = NO_PREFILLER
        used = {endpoint_of[holder] for theirs in alike for holder in theirs}
        skipped |= {
            each: why for each, why in fit.skipped.items() if each.spec.role == "prefill" and each not in used
        }
        needy = (holder for holder in prefillers if endpoint_of[holder].needs_prefiller)
        return replace(decoders, candidates=Candidates(prefillers, prefillers, needy), skipped=skipped)
