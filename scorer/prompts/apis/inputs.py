"""The prompts of a body, whichever API it is for: each is a chat, a text or token ids."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, convert
from msgspec.structs import replace

from scorer.prompts.apis.anthropic import messages_as_chat
from scorer.prompts.apis.body import Api, Body
from scorer.prompts.apis.options import ChatRequest, CompletionRequest, Options
from scorer.prompts.apis.responses import responses_as_chat
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import MAX_MEDIA_ITEMS, count_media, fingerprint_of
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.settings import Json
from scorer.request import MediaItem, Prompt, Reason, TokenIds, Unscorable

Input = ChatRequest | str | TokenIds

_MOST = {"prompts": 4096, "messages": 100_000}
_EMBEDDING_FIELDS = (
    "cache_salt",
    "truncate_prompt_tokens",
    "truncation_side",
    "add_special_tokens",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "chat_template_kwargs",
)


def inputs_of(body: Body, renderer: Renderer, budget: Budget) -> tuple[Options, Sequence[Input]]:
    fields = body.fields
    if body.api is not Api.CHAT:
        if body.api is Api.COMPLETIONS:
            return _completion(fields)
        if body.api is Api.EMBEDDINGS:
            return _embedding(fields)
        if body.api is Api.TOKENS:
            return tokens_request(fields), (token_ids(fields["token_ids"]),)
        if body.api is Api.RESPONSES:
            fields = responses_as_chat(fields, renderer, budget)
        else:
            fields = messages_as_chat(fields, renderer, budget)
    chat = _chat(fields)
    if chat.tools == [] and body.api is Api.CHAT:
        chat.tools = None
    if renderer.format == "harmony" and body.api is not Api.RESPONSES:
        chat.truncate_prompt_tokens = None  # vLLM's chat route ignores it for gpt-oss.
    must_render = chat.echo or (chat.return_prompt_text and renderer.traits.release >= (0, 35))
    if chat.kv_transfer_params and renderer.traits.takes_chat_ids and not must_render:
        ids = chat.kv_transfer_params.get("prompt_token_ids")
        if ids is not None and not any(map(count_media, chat.messages)):
            # vLLM takes these as they are.
            chat.truncate_prompt_tokens = None
            return chat, (token_ids(ids),)
    return chat, (chat,)


def token_ids(ids: Sequence[int]) -> TokenIds:
    # Unlike numpy, `array` refuses floats and strings.
    return np.frombuffer(array("I", ids), np.uint32)


def _chat(fields: Json) -> ChatRequest:
    chat = convert(fields, ChatRequest, strict=False)
    check_count(chat.messages, "messages")
    return chat


def _completion(fields: Json) -> tuple[Options, Sequence[Input]]:
    completion = convert(fields, CompletionRequest, strict=False)
    if completion.suffix is not None or completion.prompt_embeds is not None:
        raise Unscorable(Reason.BAD_REQUEST, "a prompt with `suffix` or `prompt_embeds` cannot be scored")
    return completion, prompts_of(completion.prompt)


def prompts_of(given: Any) -> Sequence[Input]:
    if not given or not isinstance(given, str | list):
        raise Unscorable(Reason.BAD_REQUEST, "the prompt must be text, token ids or a list of either")
    if isinstance(given, str):
        return (given,)
    if isinstance(given[0], int):
        return (token_ids(given),)
    check_count(given, "prompts")
    return [each if isinstance(each, str) else token_ids(each) for each in given]


def _embedding(fields: Json) -> tuple[Options, Sequence[Input]]:
    given = fields["messages"] if "messages" in fields else fields["input"]
    options = {"add_generation_prompt": False, "max_tokens": 0}
    options |= {key: fields[key] for key in _EMBEDDING_FIELDS if key in fields}
    chats = given if isinstance(given[0], list) else [given]
    if not isinstance(chats[0][0], dict):
        return _completion(options | {"prompt": given})
    check_count(chats, "prompts")
    # The options are checked once for all chats, since checking copies the kwargs.
    chat = _chat(options | {"messages": list(chain.from_iterable(chats))})
    if not all(chats):
        raise Unscorable(Reason.BAD_REQUEST, "a chat has no messages")
    return chat, [replace(chat, messages=messages) for messages in chats]


def check_count(items: list[Any], name: str) -> None:
    if len(items) > _MOST[name]:
        raise Unscorable(Reason.TOO_LARGE, f"the request has more than {_MOST[name]} {name}")


class _Place(Struct):
    offset: Annotated[int, Meta(ge=0)]
    length: Annotated[int, Meta(ge=1)]


class _Features(Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Place]]


class TokensRequest(Options, kw_only=True):
    """The body of vLLM's /inference/v1/generate: token ids, in which any media is already expanded."""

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
