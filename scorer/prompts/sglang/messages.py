"""Messages and tools as SGLang's schema leaves them. Templates print these as JSON, so key order counts."""

import json
from typing import Any

from scorer.prompts.budget import PART_CHARS, Budget
from scorer.prompts.chat.messages import Message
from scorer.prompts.settings import Json
from scorer.prompts.sglang.options import engine_only, invalid
from scorer.prompts.sglang.schemas import repaired

MEDIA_PARTS = ("image_url", "video_url", "audio_url", "input_audio")
_INSTRUCTING_ROLES = ("root", "system", "developer")
_ROLES = frozenset((*_INSTRUCTING_ROLES, "assistant", "tool", "function", "latest_reminder"))
_FUNCTION_KEYS = ("description", "name", "parameters", "strict", "defer_loading")


def rebuild_messages(
    messages: list[Message], takes_parts: bool, repairs: bool, budget: Budget
) -> list[Message]:
    """`repairs` says that the route repairs the schemas of tools."""
    rebuilt = []
    for number, message in enumerate(messages, 1):
        if not number % 64:
            budget.step()
        role, content = message["role"], message.get("content")
        if type(content) is str and (role == "user" or (len(message) == 2 and role in _ROLES)):
            rebuilt.append({"role": role, "content": content})
        else:
            rebuilt.append(_rebuild(message, takes_parts, repairs, budget))
    return rebuilt


def _rebuild(message: Message, takes_parts: bool, repairs: bool, budget: Budget) -> Message:
    content = message.get("content")
    if message["role"] == "user":
        role, message = "user", {}
    elif (role := message["role"].lower()) not in _ROLES:
        raise invalid(f"SGLang has no role {role!r:.60}")
    elif content is None:
        content = ""
    reasoning, parts = message.get("reasoning_content"), None
    if reasoning is None and role == "assistant" and isinstance(message.get("reasoning"), str):
        reasoning = message["reasoning"]
    if not isinstance(content, str):
        parts, thoughts = _parts(content, role, budget)
        if reasoning is None and thoughts:
            reasoning = "".join(thoughts)
        texts = [part["text"] for part in parts if part["type"] == "text"]
        is_all_text = role == "tool" and len(texts) == len(parts)
        content = parts if takes_parts and not is_all_text else " ".join(texts)
    calls, tools = message.get("tool_calls"), message.get("tools")
    repairs &= role in _INSTRUCTING_ROLES
    fields = {
        "role": role,
        "content": None if takes_parts and parts is not None else content,
        "tool_call_id": message.get("tool_call_id"),
        "name": message.get("name"),
        "phase": message.get("phase"),
        "reasoning_content": reasoning,
        "tool_calls": calls and [_rebuild_call(call, role == "assistant", budget) for call in calls],
        "tools": tools and [rebuild_tool(tool, repairs, budget) for tool in tools],
        "prefix": message.get("prefix"),
    }
    # Content that stays a list of parts comes last.
    return {key: value for key, value in fields.items() if value is not None} | {"content": content}


def _parts(content: Any, role: str, budget: Budget) -> tuple[list[Json], list[str]]:
    """Returns the parts that a template may see, and the texts of the thinking parts."""
    if not isinstance(content, list):
        raise invalid("a message's content must be a string or a list of parts")
    parts, thoughts = [], []
    for part in content:
        budget.build(PART_CHARS)
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "tool_reference", "name": str(name)}:
                parts.append({"type": "tool_reference", "name": name})
            case {"type": "thinking" | "reasoning"} if role == "assistant":
                thoughts.append(part["text"] if part.get("thinking") is None else part["thinking"])
            case {"type": kind} if kind in MEDIA_PARTS:
                raise engine_only("a prompt with images, audio or video")
            case _:
                raise invalid("a message has a content part that SGLang does not take")
    return parts, thoughts


def _rebuild_call(call: Json, parses: bool, budget: Budget) -> Json:
    budget.step()
    name, arguments = call["function"].get("name"), call["function"].get("arguments")
    if call.get("type", "function") != "function" or (parses and not name):
        raise invalid("a tool call must be a function with a name")
    if parses and isinstance(arguments, str) and (arguments := parse_arguments(arguments, budget)) is None:
        raise invalid("a tool call's arguments must be a JSON object")
    index = call.get("index")
    return {
        "id": call.get("id"),
        "index": None if index is None else int(index),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _number(text: str) -> int | float:
    """SGLang's parser has no integers beyond 64 bits."""
    number = int(text)
    return number if -(2**63) <= number < 2**64 else float(text)


def _no_constant(text: str) -> None:
    raise ValueError(text)


_decode = json.JSONDecoder(parse_int=_number, parse_constant=_no_constant).decode


def parse_arguments(text: str, budget: Budget) -> Json | None:
    """Returns None unless the text is a JSON object."""
    budget.parse(text)
    try:
        arguments = _decode(text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def rebuild_tool(tool: Json, repairs: bool, budget: Budget) -> Json:
    """The function keeps the client's order of keys, and gains those that it must have."""
    budget.step()
    given = tool["function"]
    if not isinstance(given["name"], str):
        raise invalid("a tool must be a function with a name")
    function = {key: value for key, value in given.items() if key in _FUNCTION_KEYS}
    function.setdefault("description", None)
    if function.setdefault("parameters", None) and repairs:
        function["parameters"] = repaired(function["parameters"], budget)
    rebuilt = {"type": tool.get("type", "function"), "function": function}
    if (deferred := tool.get("defer_loading")) is not None:
        rebuilt["defer_loading"] = _flag(deferred)
        if function.get("defer_loading") is None:
            function["defer_loading"] = deferred
    for key in ("strict", "defer_loading"):
        if function.get(key) is None:
            function.pop(key, None)
        else:
            function[key] = _flag(function[key])
    return rebuilt


def with_fixed_keys(tool: Json) -> Json:
    """A rebuilt tool, as older releases print it."""
    function = {"strict": False} | tool["function"]
    return tool | {"function": {key: function[key] for key in _FUNCTION_KEYS if key in function}}


def _flag(value: Any) -> bool:
    """SGLang's schema also takes a number or a word for a boolean."""
    return value.lower() in ("1", "on", "t", "true", "y", "yes") if isinstance(value, str) else bool(value)


def split_last_answer(messages: list[Message], continues: bool) -> str:
    """Deal with an assistant's message at the end, in place. Returns the text to continue, if any."""
    last = messages[-1]
    if last["role"] != "assistant" or not isinstance(text := last["content"], str):
        return ""
    if continues:
        messages.pop()
        if not messages:
            raise invalid("the message to continue must not be the only one")
        return text
    if "reasoning_content" not in last:
        messages[-1] = {"role": "user", "content": text}
    return ""
