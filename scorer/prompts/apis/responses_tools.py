"""The tools of a /v1/responses body, as the functions that vLLM shows to the model."""

import json
from collections.abc import Iterator

from scorer.prompts.budget import Budget
from scorer.prompts.settings import Json

TOOL_SEARCH = "tool_search"
# vLLM describes a custom tool, and a tool search that brings no description, in these words.
_INPUT = "The text payload for this tool."
_INPUT_BEFORE_0_36 = "The freeform text payload for this tool."
_GRAMMAR = "The `input` argument must match this {syntax} grammar:\n{definition}"
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What to search the available tools for."}},
    "required": ["query"],
}
_SHOWN_FIELDS = ("name", "parameters", "type", "allowed_callers", "description", "output_schema")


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


def _custom(tool: Json, release: tuple[int, int]) -> Json:
    """A custom tool is shown as a function of one string."""
    text = {"type": "string", "description": _INPUT if release >= (0, 36) else _INPUT_BEFORE_0_36}
    parameters = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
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
