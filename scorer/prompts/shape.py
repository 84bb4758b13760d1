"""The shape of a chat: its roles, fields and kinds of content, whatever its text.

An engine's release or flags can change how one shape is rendered and leave all others alone. So our token ids
may replace an engine's only for shapes on which the two have been seen to agree.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from scorer.prompts.chat.media import count_media

Shape = frozenset[int]
"""A hash of each feature, so that it keeps none of a client's text."""

# Any other field may change the prompt in a way that /tokenize would not show, or needs the rendered text.
_KNOWN_FIELDS = """
    messages tools tool_choice parallel_tool_calls response_format chat_template_kwargs
    model stream stream_options max_tokens max_completion_tokens min_tokens n temperature top_p top_k min_p
    seed stop stop_token_ids ignore_eos include_stop_str_in_output presence_penalty frequency_penalty
    repetition_penalty logit_bias logprobs top_logprobs skip_special_tokens include_reasoning return_token_ids
    structured_outputs user safety_identifier metadata store service_tier prompt_cache_key
    prompt_cache_retention cache_salt session_id request_id priority
"""
_KNOWN = frozenset(_KNOWN_FIELDS.split())
_FILLED_KEYS = ("description", "parameters")
_MAX_FEATURES = 64


def shape_of(chat: Mapping[str, Any]) -> Shape | None:
    """Returns None for a body whose token ids no comparison can prove."""
    if any(chat[name] is not None for name in chat.keys() - _KNOWN):
        return None
    # A flag of vLLM's decides whether these tools are printed, and its /tokenize ignores that flag.
    if chat.get("tools") and chat.get("tool_choice") == "none":
        return None
    try:
        shape = frozenset(map(hash, _features(chat)))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return shape if len(shape) <= _MAX_FEATURES else None


def _features(chat: Mapping[str, Any]) -> Iterator[tuple[object, ...]]:
    for at, message in enumerate(chat["messages"]):
        role, content = message["role"], message.get("content")
        is_late_instruction = at > 0 and role in ("system", "developer")
        yield role, is_late_instruction, type(content), frozenset(message)
        if (type(content) is list or len(message) > 2) and count_media(message):
            raise ValueError("only the engine knows the tokens of media")
        for part in content if type(content) is list else ():
            yield role, part["type"], frozenset(part)
        for call in message.get("tool_calls") or ():
            yield "call", frozenset(call), frozenset(call["function"])
    yield "last", chat["messages"][-1]["role"]
    for tool in chat.get("tools") or ():
        if "defer_loading" in tool or None in (tool["function"].get(key, "") for key in _FILLED_KEYS):
            raise ValueError("SGLang's /tokenize prints these keys in another order than its chat route")
        # Some releases print a tool's keys in the client's order.
        yield "tool", *tool, *tool["function"]
    for name, value in (chat.get("chat_template_kwargs") or {}).items():
        yield "variable", name, value if type(value) is bool else type(value)
    if (choice := chat.get("tool_choice")) not in (None, "auto"):
        yield "choice", choice if type(choice) is str else choice["type"]
    if wanted := chat.get("response_format"):
        yield "format", wanted["type"]
