"""Asking an engine's /tokenize for the ids, where no Jinja template describes the prompt."""

from typing import Any

from scorer.prompts.apis.options import Chat, Options
from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import Message, media_items
from scorer.prompts.chat.renderer import request_tools, request_variables
from scorer.prompts.settings import ModelSettings
from scorer.prompts.tokenizer.encoder import CHARS_PER_TOKEN
from scorer.request import Reason, Unscorable

TOKENS_PER_MEDIA_ITEM = 500
"""A guess that only weighs on load. Models use from dozens to thousands."""


def tokenize_query(options: Options, prompt: Chat | str, settings: ModelSettings) -> dict[str, Any]:
    query: dict[str, Any] = {"add_special_tokens": options.add_special_tokens}
    if isinstance(prompt, str):
        return query | {"prompt": prompt}
    # That route lacks `documents` and `reasoning_effort`, but takes any variable as a kwarg.
    variables = request_variables(prompt, settings)
    flags = {flag: variables.pop(flag) for flag in ("add_generation_prompt", "continue_final_message")}
    # The engine would fetch media, and give the same ids for any image: it is asked only about what precedes.
    count = _messages_before_media(prompt)
    if count == 0:
        raise Unscorable(Reason.ENGINE_TOKENIZE, "the first message holds media")
    if count < len(prompt.messages):
        flags = dict.fromkeys(flags, False)
    query |= {"messages": [_for_chat_schema(message) for message in prompt.messages[:count]], **flags}
    optional = {
        "tools": request_tools(prompt, settings, Budget()),
        "chat_template": prompt.chat_template,
        "chat_template_kwargs": variables,
    }
    return query | {key: value for key, value in optional.items() if value}


def unasked_tokens(prompt: Chat | str, was_asked: bool) -> int:
    """An estimate of what `tokenize_query` left out of a prompt."""
    if isinstance(prompt, str):
        return 0 if was_asked else len(prompt) // CHARS_PER_TOKEN + 1
    rest = prompt.messages[_messages_before_media(prompt) if was_asked else 0 :]
    return sum(
        1
        + _text_chars(message.get("content")) // CHARS_PER_TOKEN
        + media_items(message) * TOKENS_PER_MEDIA_ITEM
        for message in rest
    )


def _for_chat_schema(message: Message) -> Message:
    """That schema refuses the names that /v1/responses has for a text part."""
    content = message.get("content")
    if not isinstance(content, list):
        return message
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    renamed = ("input_text", "output_text")
    return message | {"content": [p | {"type": "text"} if p.get("type") in renamed else p for p in parts]}


def _messages_before_media(chat: Chat) -> int:
    return next((at for at, message in enumerate(chat.messages) if media_items(message)), len(chat.messages))


def _text_chars(content: Any) -> int:
    if isinstance(content, list):
        return sum(len(part if isinstance(part, str) else part.get("text") or "") for part in content)
    return len(content or "")
