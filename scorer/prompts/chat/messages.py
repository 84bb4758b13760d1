"""Messages and tools as vLLM's schema leaves them. Templates print these as JSON, so key order counts."""

import json
from collections import Counter
from typing import Any

import msgspec

from scorer.prompts.budget import PART_CHARS, Budget
from scorer.prompts.chat.media import MODALITIES, STAND_INS, modality_of
from scorer.prompts.settings import EngineTraits, Json
from scorer.request import Reason, Unscorable

Message = Json

BILLING_HEADER = "x-anthropic-billing-header"
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
# Other keys of a part reach the template.
_KNOWN_PART_KEYS = frozenset(
    (*MODALITIES, *_TEXT_KEYS.values(), "type", "uuid", "file", "data", "closed", "prompt_cache_breakpoint")
)
_decode = msgspec.json.Decoder().decode


class Conversation:
    """The rebuilt messages, and the media items that they hold.

    Where vLLM itself would write an item's marker into the text, one of `STAND_INS` marks the place.
    """

    __slots__ = ("_budget", "_takes_parts", "_text_for_media", "has_developer", "media", "messages")

    def __init__(
        self,
        messages: list[Message],
        takes_parts: bool,
        budget: Budget,
        validated: bool,
        traits: EngineTraits,
        text_for_media: str = "",
    ) -> None:
        """With `text_for_media`, each item becomes that text.

        Messages that are `validated` pass through vLLM's chat schema, which reorders a tool call's keys.
        """
        self._takes_parts = takes_parts
        self._budget = budget
        self._text_for_media = text_for_media
        self.has_developer = False
        self.media: list[Json] = []
        self.messages: list[Message] = []
        for number, message in enumerate(messages, 1):
            if not number % 64:
                budget.step()
            role, content = message["role"], message.get("content")
            if type(role) is not str:
                raise Unscorable(Reason.BAD_REQUEST, "a message's role must be a string")
            if not content and role == "assistant" and traits.release >= (0, 35):
                content = message.get("refusal") or content
            if type(content) is not str or (role == "system" and content.startswith(BILLING_HEADER)):
                content = self._content(role, content)
            elif takes_parts and role != "tool":
                content = [{"type": "text", "text": content}]
            rebuilt: Message = {"role": role, "content": content}
            if len(message) > 2 or "content" not in message:
                self._copy_other_fields(message, rebuilt, validated)
            if role == "developer":
                self.has_developer = True
                rebuilt["tools"] = message.get("tools")
            self.messages.append(rebuilt)

    def _copy_other_fields(self, message: Message, rebuilt: Message, validated: bool) -> None:
        if message["role"] == "assistant":
            if calls := message.get("tool_calls"):
                rebuilt["tool_calls"] = [rebuild_tool_call(call, validated, self._budget) for call in calls]
            reasoning = message.get("reasoning")
            if reasoning is None and validated:
                reasoning = message.get("reasoning_content")
            if isinstance(reasoning, dict):
                self.media.append({"type": "prompt_embeds"})
                reasoning = self._text_for_media or STAND_INS["embeds"]
            if reasoning is not None:
                rebuilt["reasoning"] = rebuilt["reasoning_content"] = reasoning
        elif message["role"] == "tool" and "tool_call_id" in message:
            rebuilt["tool_call_id"] = message["tool_call_id"]
        for key in ("name", "task"):
            if isinstance(message.get(key), str):
                rebuilt[key] = message[key]

    def _content(self, role: str, content: Any) -> str | list[Message]:
        if not isinstance(content, str | list | None):
            raise Unscorable(Reason.BAD_REQUEST, "a message's content must be a string or a list of parts")
        media_before = len(self.media)
        parts = []
        for part in [content] if isinstance(content, str) else content or ():
            self._budget.build(PART_CHARS)
            if (rebuilt := self._part(role, part)) is not None:
                parts.append(rebuilt)
        media = self.media[media_before:]
        if not self._takes_parts:
            # vLLM puts the markers of a message's media before all of its text, grouped by modality.
            counts = Counter(modality_of(item) or "" for item in media)
            lead = [self._text_for_media or STAND_INS[modality] for modality in counts.elements()]
            key = {"text": "text", "tool_reference": "name"}
            texts = (part[key[part["type"]]] for part in parts if part["type"] in key)
            return "\n".join([*lead, *filter(None, texts)])
        if role == "tool" and not media and all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        return parts

    def _part(self, role: str, part: Any) -> Message | None:
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        kind = part.get("type")
        extras = {key: value for key, value in part.items() if key not in _KNOWN_PART_KEYS}
        if modality := modality_of(part):
            self.media.append(part)
            if self._takes_parts and (self._text_for_media or modality == "embeds"):
                return {"type": "text", "text": self._text_for_media or STAND_INS[modality]}
            return {"type": modality, **extras}
        if kind not in _TEXT_KEYS:
            raise Unscorable(Reason.BAD_REQUEST, f"unknown type of content part: {kind!r:.60}")
        text = part.get(_TEXT_KEYS[kind])
        if text is None and kind in ("text", "refusal"):
            return None
        if not isinstance(text, str):
            raise Unscorable(Reason.BAD_REQUEST, f"a {kind} part must hold a string")
        if kind == "tool_reference":
            return {"type": kind, "name": text}
        if role == "system" and kind == "text" and text.startswith(BILLING_HEADER):
            text = text.partition("\n")[2]
            if not text:
                return None
        return {"type": "text", "text": text, **extras}


def with_reasoning_renamed(message: Message) -> Message:
    """vLLM's chat route knows `reasoning_content` as another name for `reasoning`, which wins."""
    if "reasoning_content" not in message:
        return message
    renamed = dict(message)
    reasoning = renamed.pop("reasoning_content")
    if renamed.get("reasoning") is None and reasoning is not None:
        renamed["reasoning"] = reasoning
    return renamed


def with_short_call_ids(message: Message) -> Message:
    """For Mistral's format, vLLM's chat route keeps the last nine characters of a tool call's id."""
    if message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": call["id"][-9:]} for call in message["tool_calls"]]}
    if message["role"] == "tool" and "tool_call_id" in message:
        return message | {"tool_call_id": message["tool_call_id"][-9:]}
    return message


def without_developer(messages: list[Message]) -> list[Message]:
    """Turn developer messages into system messages, for a template that does not know the role.

    If a system message then stands anywhere but first, vLLM merges them all into one at the front.
    """
    messages = [
        {key: value for key, value in message.items() if key != "tools"} | {"role": "system"}
        if message["role"] == "developer"
        else message
        for message in messages
    ]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    contents = (message["content"] for message in messages if message["role"] == "system")
    texts = (
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
        for content in contents
    )
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def rebuild_tool(tool: Json, budget: Budget) -> Json:
    budget.step()
    given = tool["function"]
    if tool.get("type", "function") != "function" or not isinstance(given["name"], str):
        raise Unscorable(Reason.BAD_REQUEST, "a tool must be a function with a name")
    function = {
        "name": given["name"],
        "description": given.get("description"),
        "parameters": given.get("parameters"),
    }
    rebuilt = {"type": "function", "function": function}
    for key in ("strict", "defer_loading"):
        if given.get(key) is not None:
            function[key] = given[key]
    if tool.get("defer_loading") is not None:
        rebuilt["defer_loading"] = tool["defer_loading"]
        function.setdefault("defer_loading", tool["defer_loading"])
    return rebuilt


def rebuild_tool_call(call: Json, validated: bool, budget: Budget) -> Json:
    function = call["function"]
    if call.get("type", "function") != "function" or not isinstance(text := function["arguments"], str):
        raise Unscorable(Reason.BAD_REQUEST, "a tool call must be a function whose arguments are a string")
    budget.parse(text)
    # A key keeps the place where it first stands, and the value that it is given last.
    if validated:
        function = {"arguments": None, "name": function["name"], **function}
        rebuilt: Json = {"id": None, "function": None} if "id" in call else {"function": None}
        if "type" in call:
            rebuilt["type"] = None
        rebuilt |= call
    else:
        function, rebuilt = function.copy(), call.copy()
    function["arguments"] = _parse_arguments(text)
    rebuilt["function"] = function
    return rebuilt


def _parse_arguments(text: str) -> Json:
    try:
        arguments = _decode(text)
    except (msgspec.DecodeError, UnicodeError):
        # Python's parser is slower, but also takes NaN, 1e999 and lone surrogates.
        try:
            arguments = json.loads(text)
        except json.JSONDecodeError:
            return {}
    return arguments if isinstance(arguments, dict) else {}
