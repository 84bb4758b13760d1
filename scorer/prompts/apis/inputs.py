"""The prompts of a body, whichever API it is for: each is a chat, a text or token ids."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec import convert
from msgspec.structs import replace

from scorer.prompts.apis.anthropic import messages_as_chat
from scorer.prompts.apis.body import Api, Body
from scorer.prompts.apis.options import ChatRequest, CompletionRequest, Options
from scorer.prompts.apis.responses import responses_as_chat
from scorer.prompts.apis.tokens import tokens_request
from scorer.prompts.budget import Budget
from scorer.prompts.chat.media import count_media
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.settings import Json
from scorer.request import Reason, TokenIds, Unscorable

Input = ChatRequest | str | TokenIds

_MAX_PROMPTS = 4096
_MAX_MESSAGES = 100_000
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
    if body.oversized:
        raise Unscorable(Reason.TOO_LARGE, "the body holds too many JSON values")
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
    if len(chat.messages) > _MAX_MESSAGES:
        raise Unscorable(Reason.TOO_LARGE, f"the chat has more than {_MAX_MESSAGES} messages")
    return chat


def _completion(fields: Json) -> tuple[Options, Sequence[Input]]:
    completion = convert(fields, CompletionRequest, strict=False)
    if completion.suffix is not None or completion.prompt_embeds is not None:
        raise Unscorable(Reason.BAD_REQUEST, "a prompt with `suffix` or `prompt_embeds` cannot be scored")
    prompt = completion.prompt
    if not prompt or not isinstance(prompt, str | list):
        raise Unscorable(Reason.BAD_REQUEST, "the prompt must be text, token ids or a list of either")
    if isinstance(prompt, str):
        return completion, (prompt,)
    if isinstance(prompt[0], int):
        return completion, (token_ids(prompt),)
    _check_count(prompt)
    return completion, [each if isinstance(each, str) else token_ids(each) for each in prompt]


def _embedding(fields: Json) -> tuple[Options, Sequence[Input]]:
    given = fields["messages"] if "messages" in fields else fields["input"]
    options = {"add_generation_prompt": False, "max_tokens": 0}
    options |= {key: fields[key] for key in _EMBEDDING_FIELDS if key in fields}
    chats = given if isinstance(given[0], list) else [given]
    if not isinstance(chats[0][0], dict):
        return _completion(options | {"prompt": given})
    _check_count(chats)
    # The options are checked once for all chats, since checking copies the kwargs.
    chat = _chat(options | {"messages": list(chain.from_iterable(chats))})
    if not all(chats):
        raise Unscorable(Reason.BAD_REQUEST, "a chat has no messages")
    return chat, [replace(chat, messages=messages) for messages in chats]


def _check_count(prompts: list[Any]) -> None:
    if len(prompts) > _MAX_PROMPTS:
        raise Unscorable(Reason.TOO_LARGE, f"the request has more than {_MAX_PROMPTS} prompts")
