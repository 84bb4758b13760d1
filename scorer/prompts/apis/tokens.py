"""The body of vLLM's /inference/v1/generate: token ids, in which any media is already expanded."""

from typing import Annotated

from msgspec import Meta, Struct, convert

from scorer.prompts.apis.options import Options
from scorer.prompts.chat.media import MAX_MEDIA_ITEMS, fingerprint_of
from scorer.prompts.settings import Json
from scorer.request import MediaItem, Prompt, Reason, TokenIds, Unscorable


class _Place(Struct):
    offset: Annotated[int, Meta(ge=0)]
    length: Annotated[int, Meta(ge=1)]


class _Features(Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Place]]


class TokensRequest(Options, kw_only=True):
    features: _Features | None = None
    prompt_logprob_token_ids: object = None
    skip_reading_prefix_cache: bool | None = None

    @property
    def reads_cache(self) -> bool:
        if self.skip_reading_prefix_cache is not None:
            return not self.skip_reading_prefix_cache
        return self.prompt_logprobs is None and self.prompt_logprob_token_ids is None

    def with_media(self, ids: TokenIds) -> Prompt:
        """All images have the same placeholder ids, so each is known by its hash, as in a chat."""
        features = self.features or _Features({}, {})
        items = sorted(
            (place.offset, place.offset + place.length, modality, name)
            for modality, places in features.mm_placeholders.items()
            for place, name in zip(places, features.mm_hashes[modality], strict=True)
        )
        if not items:
            return Prompt(ids)
        head = ids[: items[0][0]]
        next_starts = [*(start for start, *_ in items[1:]), len(ids)]
        media = []
        for (start, end, modality, name), next_start in zip(items, next_starts, strict=True):
            # A video and its sound can share one place.
            if end > next_start or len(items) > MAX_MEDIA_ITEMS:
                return Prompt(head, len(ids) - len(head))
            media.append(MediaItem(fingerprint_of([modality, end - start], name), ids[end:next_start]))
        return Prompt(head, len(ids) - len(head), tuple(media))


_FIELDS = ("cache_salt", "stream", "stream_options", "features")
_SAMPLING = ("max_tokens", "n", "prompt_logprobs", "prompt_logprob_token_ids", "skip_reading_prefix_cache")


def tokens_request(fields: Json) -> TokensRequest:
    """The route ignores the other APIs' fields, such as `max_tokens` outside `sampling_params`."""
    if fields.get("content_parts"):
        raise Unscorable(Reason.ENGINE_TOKENIZE, "only the engine knows where `content_parts` go in the ids")
    sampling = fields["sampling_params"]
    options = {name: fields.get(name) for name in _FIELDS} | {name: sampling.get(name) for name in _SAMPLING}
    return convert(options | {"vllm_xargs": sampling.get("extra_args")}, TokensRequest, strict=False)
