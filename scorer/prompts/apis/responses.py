"""A /v1/responses body as the chat request that vLLM makes of it."""

import json
from collections.abc import Iterator
from typing import Any

from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import Message
from scorer.request import Reason, Unscorable

_SHARED = ("cache_salt", "chat_template_kwargs", "kv_transfer_params", "vllm_xargs", "tool_choice")
_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def responses_as_chat(fields: dict[str, Any], budget: Budget) -> dict[str, Any]:
    if fields.get("previous_response_id") is not None:
        raise Unscorable(Reason.SERVER_STATE, "previous_response_id names history that only one engine holds")
    items = fields["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages = [{"role": "system", "content": fields["instructions"]}] if fields.get("instructions") else []
    for item in items:
        budget.step()
        _add_item(messages, item)
    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete")
    continued = unfinished and last.get("type", "message") in ("message", "reasoning")
    return {key: fields[key] for key in _SHARED if key in fields} | {
        "messages": messages,
        "tools": list(_functions(fields["tools"], budget)) if fields.get("tools") else None,
        "add_special_tokens": True,
        "add_generation_prompt": not continued,
        "continue_final_message": continued,
        "reasoning_effort": (fields.get("reasoning") or {}).get("effort"),
        "max_tokens": fields.get("max_output_tokens"),
        "truncate_prompt_tokens": None if fields.get("truncation", "disabled") == "disabled" else -1,
    }


def _add_item(messages: list[Message], item: dict[str, Any]) -> None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant"})
        messages[-1].setdefault("tool_calls", []).append(_tool_call(item))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
    elif kind == "reasoning":
        if item.get("encrypted_content"):
            raise Unscorable(Reason.BAD_REQUEST, "vLLM does not take encrypted reasoning")
        parts = item.get("content") or item.get("summary")
        _add_to_assistant(messages, "reasoning", parts[0]["text"] if parts else "")
    elif item.get("role") == "assistant" and (text := _first_text(item.get("content"))) is not None:
        _add_to_assistant(messages, "content", text)
    elif "role" in item:
        # Later items may add to this message, and the body must stay as it is.
        is_assistant = item["role"] == "assistant"
        messages.append(item | {"tool_calls": list(item.get("tool_calls") or ())} if is_assistant else item)
    elif kind == "item_reference":
        raise Unscorable(Reason.SERVER_STATE, "an item_reference names an item that only one engine holds")
    else:
        raise Unscorable(Reason.BAD_REQUEST, f"unknown type of input item: {kind!r:.60}")


def _add_to_assistant(messages: list[Message], key: str, text: str) -> None:
    if not messages or messages[-1].get("role") != "assistant" or messages[-1].get(key) is not None:
        messages.append({"role": "assistant"})
    messages[-1][key] = text


def _first_text(content: Any) -> Any:
    if isinstance(content, list):
        return content[0].get("text") if content else None
    return content


def _tool_call(item: dict[str, Any]) -> dict[str, Any]:
    name = item["name"]
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
    else:
        arguments = item["arguments"]
        if item.get("namespace"):
            name = f"{item['namespace']}__{name}"
    return {"id": item["call_id"], "function": {"name": name, "arguments": arguments}, "type": "function"}


def _functions(tools: list[Any], budget: Budget) -> Iterator[dict[str, Any]]:
    """Built-in tools, such as web search, never reach the template."""
    for tool in tools:
        budget.step()
        kind = tool.get("type", "function")
        if kind == "function":
            yield {"function": tool}
        elif kind == "custom":
            described = {"name": tool["name"], "description": tool.get("description")}
            yield {"function": described | {"parameters": _CUSTOM_TOOL_PARAMETERS}}
        elif kind == "namespace":
            for inner in tool["tools"]:
                if inner.get("type") == "function":
                    budget.build(len(tool["name"]) * 8)
                    yield {"function": inner | {"name": f"{tool['name']}__{inner['name']}"}}
