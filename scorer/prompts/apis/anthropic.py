"""A /v1/messages body as the chat request that vLLM makes of it."""

import json
from typing import Any

from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import BILLING_HEADER, Message
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.settings import EngineTraits, Json
from scorer.request import Reason, Unscorable

_SHARED = ("cache_salt", "chat_template_kwargs", "kv_transfer_params", "vllm_xargs", "max_tokens")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


def messages_as_chat(fields: Json, renderer: Renderer, budget: Budget) -> Json:
    system = fields.get("system") or ""
    leading = [system if isinstance(system, str) else _system_text(system)]
    messages: list[Message] = []
    tool_changes = []
    for message in fields["messages"]:
        budget.step()
        role, content = message["role"], message["content"]
        if not isinstance(content, str):
            tool_changes += [block for block in content if block["type"] in _TOOL_CHANGES]
        if role == "system":
            if renderer.merges_system:
                leading.append(_system_text(content))
            elif text := _system_text(content):
                messages.append({"role": role, "content": text})
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            _add_blocks(messages, role, content, renderer.traits, budget)
    if any(leading):
        messages.insert(0, {"role": "system", "content": "".join(leading)})
    output = fields.get("output_config") or {}
    effort = output.get("effort")
    if (fields.get("thinking") or {}).get("type") in ("disabled", "between_tools"):
        effort = renderer.disabled_thinking_effort()
    return {key: fields[key] for key in _SHARED if key in fields} | {
        "messages": messages,
        "tools": _tools(fields.get("tools"), tool_changes),
        "tool_choice": _tool_choice(fields.get("tool_choice") or {}),
        "reasoning_effort": effort,
        "response_format": _response_format(output.get("format") or {}),
    }


def _tool_choice(choice: Json) -> Json | str | None:
    kind = choice.get("type")
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    return "required" if kind == "any" else kind


def _response_format(given: Json) -> Json | None:
    schema = given.get("schema")
    return (
        {"type": "json_schema", "json_schema": {"name": "json_schema", "schema": schema}} if schema else None
    )


def _image(source: Json) -> Json:
    url = source.get("url", "")
    if source.get("type") != "url":
        url = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    return {"type": "image_url", "image_url": {"url": url}}


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [b.get("text") for b in content if b["type"] == "text"]
    return "".join(text for text in texts if text and not text.startswith(BILLING_HEADER))


def _add_blocks(
    messages: list[Message], role: str, blocks: list[Json], traits: EngineTraits, budget: Budget
) -> None:
    parts: list[Message] = []
    calls, thoughts = [], []
    for block in blocks:
        budget.step()
        kind = block["type"]
        if kind == "text":
            if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
        elif kind == "image":
            if block.get("source"):
                parts.append(_image(block["source"]))
        elif kind == "thinking":
            if block.get("thinking") is not None:
                thoughts.append(block["thinking"])
        elif kind == "tool_use":
            function = {"name": block.get("name") or "", "arguments": json.dumps(block.get("input") or {})}
            calls.append({"id": block.get("id") or "call_0", "type": "function", "function": function})
        elif kind == "tool_result":
            if role == "user":
                _add_tool_result(messages, block, traits)
            else:
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
        elif kind not in ("redacted_thinking", "tool_reference", *_TOOL_CHANGES):
            raise Unscorable(Reason.BAD_REQUEST, f"unknown type of content block: {kind!r:.60}")
    if parts or role != "user":
        reasoning = {"reasoning": "".join(thoughts)} if thoughts else {}
        messages.append(
            {"role": role, "content": parts, **reasoning} | ({"tool_calls": calls} if calls else {})
        )


def _add_tool_result(messages: list[Message], block: Json, traits: EngineTraits) -> None:
    content = block.get("content") or ""
    items: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    text = "\n".join(item.get("text", "") for item in items if item.get("type") == "text")
    names = [
        item.get("tool_name") or item.get("name") for item in items if item.get("type") == "tool_reference"
    ]
    references = [{"type": "tool_reference", "name": name} for name in names if name]
    in_one_message = bool(references) and traits.release >= (0, 34)
    if in_one_message:
        messages.append(result | {"content": references + [{"type": "text", "text": text}] * bool(text)})
    else:
        messages.append(result | {"content": text})
    if images := [_image(item.get("source", {})) for item in items if item.get("type") == "image"]:
        messages.append({"role": "user", "content": images})
    if references and not in_one_message:
        messages.append(result | {"content": references})


def _tools(tools: list[Json] | None, changes: list[Json]) -> list[Json] | None:
    if changes:
        by_name = {tool["name"]: tool for tool in tools or ()}
        is_removed = {}
        for change in changes:
            tool = change["tool"].get("definition")
            if tool is None:
                tool = by_name[change["tool"]["name"]]
                if change["type"] == "tool_addition":
                    tool = tool | {"defer_loading": None}
            by_name[tool["name"]] = tool
            is_removed[tool["name"]] = change["type"] == "tool_removal"
        tools = [tool for name, tool in by_name.items() if not is_removed.get(name)]
    if tools is None:
        return None
    return [{"function": tool | {"parameters": _typed(tool["input_schema"])}} for tool in tools]


def _typed(schema: Json) -> Json:
    return schema if "type" in schema else schema | {"type": "object"}
