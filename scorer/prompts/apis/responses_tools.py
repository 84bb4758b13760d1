"""The tools of a /v1/responses body, as the functions that vLLM shows to the model."""

import json
from collections.abc import Iterator

from scorer.prompts.budget import Budget
from scorer.prompts.settings import Json

TOOL_SEARCH = "tool_search"
# vLLM describes a custom tool, and a tool search that brings no description, in these words.
_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What to search the available tools for."}},
    "required": ["query"],
}
_SHOWN_FIELDS = ("name", "parameters", "type", "allowed_callers", "description", "output_schema")


def functions(tools: list[Json], shows_search: bool, budget: Budget) -> Iterator[Json]:
    """Built-in tools, such as web search, never reach the prompt."""
    for tool in tools:
        budget.step()
        kind = tool.get("type", "function")
        if kind == "function":
            yield tool
        elif kind == "custom":
            described = {"name": tool["name"], "description": tool.get("description")}
            yield described | {"parameters": _CUSTOM_TOOL_PARAMETERS}
        elif kind == "namespace":
            for inner in tool["tools"]:
                if inner.get("type") == "function":
                    budget.build(len(tool["name"]) * 8)
                    yield inner | {"name": f"{tool['name']}__{inner['name']}"}
        elif kind == TOOL_SEARCH and shows_search and tool.get("execution") == "client":
            yield {
                "name": TOOL_SEARCH,
                "description": tool.get("description") or _SEARCH_DESCRIPTION,
                "parameters": tool.get("parameters") or _SEARCH_PARAMETERS,
            }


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


def search_result(tools: list[Json], referable: frozenset[str], budget: Budget) -> str | list[Json]:
    """The content of a tool message that gives the tools which a search found.

    It holds only their names if all are `referable`, as the template then looks them up itself.
    """
    found = list(functions(tools, False, budget))
    if found and all(function["name"] in referable for function in found):
        return [{"type": "tool_reference", "name": function["name"]} for function in found]
    lines = []
    for function in found:
        fields = dict.fromkeys(_SHOWN_FIELDS) | function | {"type": "function"}
        fields |= dict.fromkeys(("strict", "defer_loading"))
        shown = {key: value for key, value in fields.items() if value is not None}
        lines.append(json.dumps(shown, ensure_ascii=False))
    return "\n".join(lines)
