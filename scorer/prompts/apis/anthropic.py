"""A /v1/messages body as the chat request that vLLM makes of it."""

import json
from typing import Any

from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import BILLING_HEADER, Message
from scorer.request import Reason, Unscorable

_SHARED = ("cache_salt", "chat_template_kwargs", "kv_transfer_params", "vllm_xargs", "max_tokens")
_IMAGE = {"type": "image_url", "image_url": {"url": ""}}
_TOOL_CHANGES = ("tool_addition", "tool_removal")


def messages_as_chat(
    fields: dict[str, Any], merges_system: bool, disabled_thinking_effort: str, budget: Budget
) -> dict[str, Any]:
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
            if merges_system:
                leading.append(_system_text(content))
            elif text := _system_text(content):
                messages.append({"role": role, "content": text})
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            _add_blocks(messages, role, content, budget)
    if any(leading):
        messages.insert(0, {"role": "system", "content": "".join(leading)})
    effort = (fields.get("output_config") or {}).get("effort")
    if (fields.get("thinking") or {}).get("type") == "disabled":
        effort = disabled_thinking_effort
    return {key: fields[key] for key in _SHARED if key in fields} | {
        "messages": messages,
        "tools": _tools(fields.get("tools"), tool_changes),
        "tool_choice": (fields.get("tool_choice") or {}).get("type"),
        "reasoning_effort": effort,
    }


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [b.get("text") for b in content if b["type"] == "text"]
    return "".join(text for text in texts if text and not text.startswith(BILLING_HEADER))


def _add_blocks(messages: list[Message], role: str, blocks: list[Any], budget: Budget) -> None:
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
                parts.append(_IMAGE)
        elif kind == "thinking":
            if block.get("thinking") is not None:
                thoughts.append(block["thinking"])
        elif kind == "tool_use":
            function = {"name": block.get("name") or "", "arguments": json.dumps(block.get("input") or {})}
            calls.append({"id": block.get("id") or "call_0", "type": "function", "function": function})
        elif kind == "tool_result":
            if role == "user":
                _add_tool_result(messages, block)
            else:
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
        elif kind not in ("redacted_thinking", "tool_reference", *_TOOL_CHANGES):
            raise Unscorable(Reason.BAD_REQUEST, f"unknown type of content block: {kind!r:.60}")
    if parts or role != "user":
        reasoning = {"reasoning": "".join(thoughts)} if thoughts else {}
        messages.append(
            {"role": role, "content": parts, **reasoning} | ({"tool_calls": calls} if calls else {})
        )


def _add_tool_result(messages: list[Message], block: dict[str, Any]) -> None:
    content = block.get("content") or ""
    items = [{"type": "text", "text": content}] if isinstance(content, str) else content
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    texts = [item.get("text", "") for item in items if item.get("type") == "text"]
    messages.append(result | {"content": "\n".join(texts)})
    if images := [_IMAGE for item in items if item.get("type") == "image"]:
        messages.append({"role": "user", "content": images})
    names = [
        item.get("tool_name") or item.get("name") for item in items if item.get("type") == "tool_reference"
    ]
    if references := [{"type": "tool_reference", "name": name} for name in names if name]:
        messages.append(result | {"content": references})


def _tools(tools: list[Any] | None, changes: list[Any]) -> list[Any] | None:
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


def _typed(schema: dict[str, Any]) -> dict[str, Any]:
    return schema if "type" in schema else schema | {"type": "object"}
