"""A /v1/messages body as the chat request that SGLang makes of it."""

import json
from itertools import groupby, takewhile
from typing import Any

from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import Message
from scorer.prompts.settings import Json
from scorer.prompts.sglang.options import engine_only, invalid
from scorer.prompts.sglang.renderer import SglangRenderer

_SERVER_TOOLS = ("web_search_", "computer_", "bash_", "text_editor_")
_PLAIN_BLOCKS = ("text", "image", "search_result", "tool_reference", "thinking", "redacted_thinking")


def messages_as_chat(fields: Json, renderer: SglangRenderer, parser: str | None, budget: Budget) -> Json:
    """`parser` is the engine's --reasoning-parser. It is empty if there is none, and None if unknown."""
    if parser is None and not renderer.mentions_thinking:
        parser = ""
    given = _without_cleared(fields["messages"])
    if not renderer.is_local and any(message["role"] == "system" for message in given):
        raise engine_only("a system message among the others, for this model")
    system = fields.get("system") or ""
    if isinstance(system, str):
        texts = [system] if system.strip() else []
    else:
        texts = [block["text"] for block in system if block["type"] == "text"]
    if renderer.merges_system:
        leading = list(takewhile(lambda message: message["role"] == "system", given))
        texts += [_system_text(message["content"]) for message in leading]
        given = given[len(leading) :]
    messages = [{"role": "system", "content": "\n".join(filter(None, texts))}] if any(texts) else []
    for message in given:
        budget.step()
        role, content = message["role"], message["content"]
        if role == "system" and renderer.merges_system:
            _add_note(messages, _system_text(content))
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            reasoning = _reasoning(content, renderer, parser) if role == "assistant" else None
            _add_blocks(messages, role, content, reasoning, budget)
    kwargs = _thinking_kwargs(fields.get("thinking"), renderer, parser)
    effort = (fields.get("output_config") or {}).get("effort")
    # As a kwarg, the effort does not switch thinking on, which it must not do on this route.
    if effort and "reasoning_effort" not in renderer.settings.default_chat_template_kwargs:
        kwargs["reasoning_effort"] = "max" if effort == "xhigh" else effort
    chat = {"messages": messages, "chat_template_kwargs": kwargs, **_tools(fields, renderer, budget)}
    if (fields.get("output_config") or {}).get("format"):
        schema = {"name": "response", "schema": fields["output_config"]["format"]["schema"], "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    return chat


def _without_cleared(messages: list[Message]) -> list[Message]:
    last_user = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "user"), -1)
    return [m for at, m in enumerate(messages) if at > last_user or m.get("clear_at") != "next_user_message"]


def _system_text(content: str | list[Json]) -> str:
    texts = [content] if isinstance(content, str) else [b["text"] for b in content if b["type"] == "text"]
    return "\n".join(filter(None, map(str.strip, texts)))


def _add_note(messages: list[Message], text: str) -> None:
    """A system message that the template cannot show in its place becomes part of the user's turn."""
    if not text:
        return
    note = f"<system>{text}</system>"
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(content := messages[-1]["content"], list):
        content.append({"type": "text", "text": note})
    else:
        messages[-1]["content"] = f"{content}\n\n{note}" if content else note


def _reasoning(blocks: list[Json], renderer: SglangRenderer, parser: str | None) -> str | None:
    if any(block["type"] == "redacted_thinking" for block in blocks):
        raise invalid("SGLang does not take redacted thinking")
    text = "\n".join(
        block["thinking"] for block in blocks if block["type"] == "thinking" and block["thinking"]
    )
    if not text or (parser == "" and renderer.format == "hf"):
        return None
    if not renderer.reads_reasoning:
        raise engine_only("earlier thinking, which it wraps in its reasoning parser's marks")
    return text


def _thinking_kwargs(thinking: Json | None, renderer: SglangRenderer, parser: str | None) -> Json:
    """With an unknown parser, a model that can think is taken to have one."""
    if thinking is None:
        return {}
    is_on = thinking["type"] != "disabled"
    if parser == "":
        if is_on:
            raise invalid("SGLang takes `thinking` only with --reasoning-parser")
        return {}
    if not renderer.is_local or parser in ("hunyuan", "mistral", "iquest_q1"):
        raise engine_only("a request that sets `thinking`, for this model")
    return {renderer.thinking_switch: is_on} if renderer.thinking_switch else {}


def _add_blocks(
    messages: list[Message], role: str, blocks: list[Json], reasoning: str | None, budget: Budget
) -> None:
    parts: list[Json] = []
    calls = []
    for block in blocks:
        budget.step()
        if block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
            calls.append({"id": block["id"], "type": "function", "function": function})
        elif block["type"] != "tool_result":
            parts += _parts(block)
        elif role == "user":
            if parts:
                messages.append({"role": "user", "content": _content(parts)})
                parts = []
            call_id = block.get("tool_use_id") or block.get("id") or ""
            # A run of references to tools is a message of its own.
            runs = groupby(_result_parts(block, budget), lambda part: part["type"] == "tool_reference")
            for content in [_content(list(run)) for _, run in runs] or [""]:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        else:
            text = "\n".join(part["text"] for part in _result_parts(block, budget) if "text" in part)
            parts.append({"type": "text", "text": f"Tool result: {text}"})
    if parts or calls or role != "user":
        content = _content(parts) if parts else ""
        messages.append(
            {"role": role, "content": content, "reasoning_content": reasoning, "tool_calls": calls or None}
        )


def _content(parts: list[Json]) -> Any:
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts


def _parts(block: Json) -> list[Json]:
    kind = block["type"]
    if kind == "text":
        return [{"type": "text", "text": block["text"]}]
    if kind == "search_result" and (text := _search_text(block)):
        return [{"type": "text", "text": text}]
    source = block.get("source")
    if kind == "image" and isinstance(source, dict) and (source.get("data") or source.get("url")):
        raise engine_only("a prompt with images")
    if kind == "tool_addition":
        raise engine_only("a chat that adds tools on the way")
    if kind not in (*_PLAIN_BLOCKS, "tool_use", "tool_result"):
        raise invalid(f"SGLang has no block of type {kind!r:.60}")
    return []


def _result_parts(result: Json, budget: Budget) -> list[Json]:
    content = result.get("content") or []
    parts = []
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        budget.step()
        if block["type"] == "tool_reference" and (name := block.get("tool_name") or block.get("name")):
            parts.append({"type": "tool_reference", "name": name})
        else:
            parts += [part for part in _parts(block) if part["text"]]
    return parts


def _search_text(block: Json) -> str:
    source = block.get("source")
    if isinstance(source, dict):
        source = source.get("url") or source.get("text")
    texts = (part.get("text") for part in block.get("content") or () if part.get("type") == "text")
    lines = {"Title": block.get("title"), "Source": source, "Content": "\n".join(filter(None, texts))}
    return "\n".join(f"{label}: {value}" for label, value in lines.items() if value)


def _tools(fields: Json, renderer: SglangRenderer, budget: Budget) -> Json:
    tools = []
    for tool in fields.get("tools") or ():
        budget.step()
        if (tool.get("type") or "").startswith(_SERVER_TOOLS):
            continue
        if tool.get("defer_loading") and not renderer.is_local:
            raise engine_only("a chat with deferred tools, for this model")
        function = {"name": tool["name"]}
        if tool.get("description") is not None:
            function["description"] = tool["description"]
        schema = tool["input_schema"]
        function["parameters"] = schema if "type" in schema else schema | {"type": "object"}
        function["strict"] = tool.get("strict", False)
        tools.append({"function": function, "defer_loading": tool.get("defer_loading")})
    choice = fields.get("tool_choice") or {"type": "auto"}
    if not tools:
        return {}
    if choice["type"] == "tool":
        return {"tools": tools, "tool_choice": {"function": {"name": choice["name"]}}}
    return {"tools": tools, "tool_choice": "required" if choice["type"] == "any" else choice["type"]}
