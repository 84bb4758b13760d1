"""A /v1/responses body as the chat request that vLLM makes of it."""

import json
from collections.abc import Iterator

from scorer.prompts.apis.harmony_responses import harmony_messages
from scorer.prompts.budget import Budget
from scorer.prompts.chat.messages import Message
from scorer.prompts.chat.renderer import Renderer
from scorer.prompts.settings import Json
from scorer.request import Reason, Unscorable

_SHARED = (
    *("cache_salt", "chat_template_kwargs", "kv_transfer_params", "vllm_xargs", "tool_choice"),
    *("session_id", "mm_processor_kwargs", "media_io_kwargs"),
)
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
TOOL_SEARCH = "tool_search"
# vLLM describes a custom tool, and a tool search that brings no description, in these words.
_INPUT = "The text payload for this tool."
FREEFORM_INPUT = "The freeform text payload for this tool."
_GRAMMAR = "The `input` argument must match this {syntax} grammar:\n{definition}"
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What to search the available tools for."}},
    "required": ["query"],
}
_SHOWN_FIELDS = ("name", "parameters", "type", "allowed_callers", "description", "output_schema")


def responses_as_chat(fields: Json, renderer: Renderer, budget: Budget) -> Json:
    items, tools = fields["input"], fields.get("tools") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    release = renderer.traits.release
    if release >= (0, 35) and (
        additions := [each for each in items if each.get("type") == "additional_tools"]
    ):
        tools = with_added_tools(tools, [tool for item in additions for tool in item["tools"]], budget)
        items = [item for item in items if item.get("type") != "additional_tools"]
    shown = list(functions(tools, release, budget))
    shared = {key: fields[key] for key in _SHARED if key in fields}
    if renderer.format == "harmony":
        if fields.get("previous_input_messages"):
            raise Unscorable(Reason.BAD_REQUEST, "a request with previous_input_messages cannot be scored")
        messages = harmony_messages(fields.get("instructions"), items, renderer.traits, budget)
        # vLLM reads neither of these for gpt-oss on this route.
        shared |= {"tool_choice": None, "kv_transfer_params": None}
    else:
        instructions = fields.get("instructions")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        referable = frozenset(each["name"] for each in shown if renderer.shows_tool_references)
        for item in items:
            budget.step()
            if release >= (0, 34) and item.get("role") == "assistant" and not item.get("content"):
                item = {"role": "assistant", "content": ""}
            _add_item(messages, item, referable, release, budget)
    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete")
    continued = unfinished and last.get("type", "message") in ("message", "reasoning")
    return shared | {
        "messages": messages,
        "tools": [{"function": function} for function in shown] if tools else None,
        "add_special_tokens": True,
        "add_generation_prompt": not continued,
        "continue_final_message": continued,
        "reasoning_effort": (fields.get("reasoning") or {}).get("effort"),
        "max_tokens": fields.get("max_output_tokens"),
        "truncate_prompt_tokens": None if fields.get("truncation", "disabled") == "disabled" else -1,
    }


def _add_item(
    messages: list[Message], item: Json, referable: frozenset[str], release: tuple[int, int], budget: Budget
) -> None:
    kind = item.get("type")
    if kind in _CALLS:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant"})
        messages[-1].setdefault("tool_calls", []).append(_tool_call(item, release))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
    elif kind == "tool_search_output":
        content = search_result(item["tools"], referable, release, budget)
        messages.append({"role": "tool", "content": content, "tool_call_id": _call_id(item)})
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


def _first_text(content: str | list[Json] | None) -> str | None:
    if isinstance(content, list):
        return content[0].get("text") if content else None
    return content


def _tool_call(item: Json, release: tuple[int, int]) -> Json:
    name = TOOL_SEARCH if item["type"] == "tool_search_call" else item["name"]
    if item["type"] == "tool_search_call":
        given = item.get("arguments") or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    elif item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
    else:
        arguments = item["arguments"]
    shows_namespace = item["type"] == "function_call" or (
        item["type"] == "custom_tool_call" and release >= (0, 36)
    )
    if shows_namespace and item.get("namespace"):
        name = f"{item['namespace']}__{name}"
    return {"id": _call_id(item), "function": {"name": name, "arguments": arguments}, "type": "function"}


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")


def functions(tools: list[Json], release: tuple[int, int], budget: Budget) -> Iterator[Json]:
    """Built-in tools, such as web search, never reach the prompt."""
    for tool in tools:
        budget.step()
        kind = tool.get("type", "function")
        if kind == "function":
            yield tool
        elif kind == "custom":
            yield _custom(tool, release)
        elif kind == "namespace":
            for inner in tool["tools"]:
                is_custom = inner.get("type") == "custom" and release >= (0, 36)
                if is_custom or inner.get("type") == "function":
                    budget.build(len(tool["name"]) * 8)
                    function = _custom(inner, release) if is_custom else inner
                    yield function | {"name": f"{tool['name']}__{inner['name']}"}
        elif kind == TOOL_SEARCH and release >= (0, 35) and tool.get("execution") == "client":
            yield {
                "name": TOOL_SEARCH,
                "description": tool.get("description") or _SEARCH_DESCRIPTION,
                "parameters": tool.get("parameters") or _SEARCH_PARAMETERS,
            }


def one_string(description: str) -> Json:
    """The parameters of a custom tool, which is shown as a function of one string."""
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}


def _custom(tool: Json, release: tuple[int, int]) -> Json:
    parameters = one_string(_INPUT if release >= (0, 36) else FREEFORM_INPUT)
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": parameters}
    if release >= (0, 36):
        function["defer_loading"] = tool.get("defer_loading")
        if (form := tool.get("format")) and form["type"] == "grammar":
            function["description"] = "\n\n".join(
                filter(None, (function["description"], _GRAMMAR.format_map(form)))
            )
    return function


def with_added_tools(tools: list[Json], added: list[Json], budget: Budget) -> list[Json]:
    """Merge the tools of `additional_tools` items. One of a known type and name takes the old one's place."""
    merged: dict[object, Json] = {}
    for at, tool in enumerate([*tools, *added]):
        budget.step()
        key = (tool.get("type"), tool["name"]) if "name" in tool else at
        if key in merged and at < len(tools):
            key = at
        elif key in merged and tool.get("type") == "namespace":
            tool = tool | {"tools": with_added_tools(merged[key]["tools"], tool["tools"], budget)}
        merged[key] = tool
    return list(merged.values())


def search_result(
    tools: list[Json], referable: frozenset[str], release: tuple[int, int], budget: Budget
) -> str | list[Json]:
    """The content of a tool message that gives the tools which a search found.

    It holds only their names if all are `referable`, as the template then looks them up itself.
    """
    found = list(functions([each for each in tools if each.get("type") != TOOL_SEARCH], release, budget))
    if found and all(function["name"] in referable for function in found):
        return [{"type": "tool_reference", "name": function["name"]} for function in found]
    lines = []
    for function in found:
        fields = dict.fromkeys(_SHOWN_FIELDS) | function | {"type": "function"}
        fields |= dict.fromkeys(("strict", "defer_loading"))
        shown = {key: value for key, value in fields.items() if value is not None}
        lines.append(json.dumps(shown, ensure_ascii=False))
    return "\n".join(lines)
