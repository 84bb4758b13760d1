"""A request's messages, rebuilt as vLLM hands them to the chat template."""

from typing import Any

from scorer.prompts.budget import Budget
from scorer.prompts.chat.tools import rebuild_tool_call
from scorer.request import Reason, Unscorable

Message = dict[str, Any]

BILLING_HEADER = "x-anthropic-billing-header"
_PART_CHARS = 2500  # what a part costs the budget, which so allows 200,000
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
_MODALITIES = {
    **dict.fromkeys(("image_url", "input_image", "image_pil", "image_embeds"), "image"),
    **dict.fromkeys(("audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video_url", "video_embeds"), "video"),
    "prompt_embeds": "embeds",
}
# Other keys of a part reach the template.
_KNOWN_PART_KEYS = frozenset(
    (*_MODALITIES, *_TEXT_KEYS.values(), "type", "uuid", "file", "data", "closed", "prompt_cache_breakpoint")
)


class Conversation:
    """Media is never opened. With `stand_in`, that text takes the place of each item.

    A placeholder that vLLM would write itself is not known here, and a NUL marks its place.
    """

    __slots__ = ("_budget", "_stand_in", "_takes_parts", "has_developer", "media_items", "messages")

    def __init__(
        self, messages: list[Any], takes_parts: bool, budget: Budget, validated: bool, stand_in: str = ""
    ) -> None:
        """`validated`: the messages pass through vLLM's chat schema, which reorders a tool call's keys."""
        self._takes_parts = takes_parts
        self._budget = budget
        self._stand_in = stand_in
        self.has_developer = False
        self.media_items = 0
        self.messages: list[Message] = []
        for number, message in enumerate(messages, 1):
            if not number % 64:
                budget.step()
            role, content = message["role"], message.get("content")
            if type(role) is not str:
                raise Unscorable(Reason.BAD_REQUEST, "a message's role must be a string")
            if type(content) is not str or (role == "system" and content.startswith(BILLING_HEADER)):
                content = self._content(role, content)
            elif takes_parts and role != "tool":
                content = [{"type": "text", "text": content}]
            rebuilt = {"role": role, "content": content}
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
                self.media_items += 1
                reasoning = self._stand_in or "\0"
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
        media_before = self.media_items
        parts = []
        for part in [content] if isinstance(content, str) else content or ():
            self._budget.build(_PART_CHARS)
            if (rebuilt := self._part(role, part)) is not None:
                parts.append(rebuilt)
        has_media = self.media_items > media_before
        if not self._takes_parts:
            # vLLM puts the placeholders of a message's media before all of its text.
            lead = [self._stand_in or "\0"] if has_media else []
            key = {"text": "text", "tool_reference": "name"}
            texts = (part[key[part["type"]]] for part in parts if part["type"] in key)
            return "\n".join([*lead, *filter(None, texts)])
        if role == "tool" and not has_media and all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        return parts

    def _part(self, role: str, part: Any) -> Message | None:
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        kind = part.get("type")
        extras = {key: value for key, value in part.items() if key not in _KNOWN_PART_KEYS}
        if modality := modality_of(part):
            self.media_items += 1
            if self._stand_in or modality == "embeds":
                return {"type": "text", "text": self._stand_in or "\0"}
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


def modality_of(part: Message) -> str | None:
    kind = part.get("type")
    if kind is None or part.get("uuid") is not None:
        kind = next((key for key in _MODALITIES if key in part), kind)
    return _MODALITIES.get(kind)  # type: ignore[arg-type]


def media_items(message: Message) -> int:
    """In a message as the client sent it. A part of any type counts if it has a media key."""
    content = message.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    items = sum(part.get("type") in _MODALITIES or not _MODALITIES.keys().isdisjoint(part) for part in parts)
    return items + isinstance(message.get("reasoning") or message.get("reasoning_content"), dict)


def without_developer(messages: list[Message]) -> list[Message]:
    """For a template that does not know the role: it becomes `system`, of which only one may lead."""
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
