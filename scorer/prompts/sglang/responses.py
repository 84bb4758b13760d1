"""A /v1/responses body as the chat request that SGLang makes of it."""

import base64
import json
import zlib
from typing import Any

from scorer.prompts.apis.responses import FREEFORM_INPUT, one_string
from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import Message
from scorer.prompts.settings import Json
from scorer.prompts.sglang.messages import parse_arguments
from scorer.prompts.sglang.options import engine_only, invalid
from scorer.prompts.sglang.renderer import SglangRenderer
from scorer.request import Reason, Unscorable

# On this route, SGLang has other code for these model types.
_OWN_CODE = ("gpt_oss", "beam", "minicpm5_moe")
_IMAGES = ("input_image", "image_url")
_PACKED = "sglang-reasoning-v1."
_MAX_UNPACKED_BYTES = 1_000_000
# The wording below is SGLang's. It reaches the prompt, so not a byte may change.
_DEVELOPER = "Developer instructions:"
_GRAMMAR = "The payload must conform to this {} grammar:\n{}"


def responses_as_chat(fields: Json, renderer: SglangRenderer, sees_images: bool, budget: Budget) -> Json:
    if renderer.config.get("model_type") in _OWN_CODE:
        raise engine_only("a request to /v1/responses, for this model")
    items = fields["input"]
    instructions = fields.get("instructions")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        budget.step()
        if message := _message(item, sees_images, budget):
            if messages and _continues(messages[-1], message):
                _join(messages[-1], message)
            else:
                messages.append(message)
    if not renderer.is_local and any(message["role"] == "system" for message in messages[1:]):
        raise engine_only("a system message among the others, for this model")
    chat = {
        "messages": _with_one_system(messages) if renderer.merges_system else messages,
        "chat_template_kwargs": fields.get("chat_template_kwargs"),
        **_tools(fields, renderer, budget),
    }
    if (reasoning := fields.get("reasoning")) is not None:
        chat["reasoning_effort"] = reasoning.get("effort", "medium")
    if renderer.is_local:
        chat["response_format"] = (fields.get("text") or {}).get("format")
    return chat


def _message(item: Json, sees_images: bool, budget: Budget) -> Message | None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        arguments = (
            {"input": item.get("input") or ""} if kind == "custom_tool_call" else item.get("arguments")
        )
        if isinstance(arguments, str):
            arguments = parse_arguments(arguments, budget)
        function = {"name": item.get("name"), "arguments": json.dumps(arguments or {}, ensure_ascii=False)}
        call = {"id": item.get("call_id") or item.get("id"), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        if isinstance(output := item.get("output", ""), list):
            parts = [part for part in output if isinstance(part, dict)]
            if sees_images and any(part.get("type") in _IMAGES for part in parts):
                raise engine_only("a prompt with images")
            output = "".join(part.get("text", "") for part in parts)
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    if kind == "reasoning":
        text = _texts(item.get("summary")) or _texts(item.get("content")) or _unpack(item, budget)
        return {"role": "assistant", "reasoning_content": text} if text else None
    if kind not in (None, "message"):
        raise invalid(f"SGLang has no input item of type {kind!r:.60}")
    message = {k: v for k, v in item.items() if v is not None and k not in ("id", "status", "type")}
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = content = [_part(part, budget) for part in content]
    if message["role"] == "developer":
        message["role"] = "system"
        if isinstance(content, str):
            message["content"] = f"{_DEVELOPER}\n{content}"
        elif content:
            content[0] = content[0] | {"text": f"{_DEVELOPER}\n{content[0]['text']}"}
        elif content is not None:
            content.append({"type": "text", "text": _DEVELOPER})
    return message


def _part(part: Json, budget: Budget) -> Json:
    budget.step()
    if part.get("type") in _IMAGES:
        raise engine_only("a prompt with images")
    is_text = part.get("type") in ("input_text", "output_text")
    return {"type": "text", "text": part.get("text", "")} if is_text else part


def _texts(parts: list[Json] | None) -> str:
    return "\n".join(part["text"] for part in parts or () if part.get("text"))


def _unpack(item: Json, budget: Budget) -> str:
    """SGLang's `encrypted_content` is the reasoning itself, compressed."""
    packed = item.get("encrypted_content")
    if not isinstance(packed, str) or not packed.startswith(_PACKED):
        return ""
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.urlsafe_b64decode(packed[len(_PACKED) :]), _MAX_UNPACKED_BYTES)
        if len(data) == _MAX_UNPACKED_BYTES:
            raise Unscorable(Reason.TOO_LARGE, "an item's reasoning unpacks to a megabyte or more")
        budget.build(len(data) * 50)
        return data.decode() if stream.eof else ""
    except (ValueError, zlib.error):
        return ""


def _continues(last: Message, message: Message) -> bool:
    """Whether both belong to one turn of the assistant."""
    return last["role"] == message["role"] == "assistant" and (
        last.get("phase") == message.get("phase")
        or last.keys() == {"role", "reasoning_content"}
        or (last.get("phase") == "commentary" and message.keys() == {"role", "tool_calls"})
    )


def _join(last: Message, message: Message) -> None:
    if "phase" in message:
        last["phase"] = message["phase"]
    old, new = last.get("content"), message.get("content")
    if new not in (None, ""):
        if old in (None, ""):
            last["content"] = new
        elif isinstance(old, str) and isinstance(new, str):
            last["content"] = f"{old}\n\n{new}"
        else:
            last["content"] = _as_parts(old) + _as_parts(new)
    if calls := message.get("tool_calls"):
        last["tool_calls"] = [*last.get("tool_calls", ()), *calls]
    if reasoning := message.get("reasoning_content"):
        last["reasoning_content"] = "\n".join(filter(None, (last.get("reasoning_content"), reasoning)))


def _as_parts(content: Any) -> list[Json]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _with_one_system(messages: list[Message]) -> list[Message]:
    contents = (message.get("content") for message in messages if message["role"] == "system")
    texts = [
        p["text"] for content in contents if content is not None for p in _as_parts(content) if "text" in p
    ]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def _tools(fields: Json, renderer: SglangRenderer, budget: Budget) -> Json:
    tools = []
    for tool in fields.get("tools") or ():
        budget.step()
        kind, description, parameters = tool["type"], tool.get("description"), tool.get("parameters")
        if not renderer.is_local and (kind in ("tool_search", "namespace") or tool.get("defer_loading")):
            raise engine_only("a chat with deferred tools, for this model")
        if kind == "custom" and tool.get("name"):
            form, parameters = tool.get("format") or {}, one_string(FREEFORM_INPUT)
            grammar = _GRAMMAR.format(form.get("syntax") or "lark", form.get("definition") or "")
            texts = (description, grammar if form.get("type") == "grammar" else None)
            description = "\n\n".join(filter(None, texts)) or None
        elif kind != "function":
            continue
        function = {"name": tool["name"], "description": description, "parameters": parameters}
        tools.append({"function": function | {"strict": tool.get("strict", False)}})
    choice = fields.get("tool_choice", "auto")
    if isinstance(choice, dict):
        name = choice.get("name") or (choice.get("function") or {}).get("name")
        choice = (
            {"function": {"name": name}} if name and choice.get("type") in ("function", "custom") else "auto"
        )
    return {"tools": tools, "tool_choice": choice} if tools else {}
