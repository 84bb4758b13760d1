"""Tools and tool calls as vLLM's schema leaves them. Templates print these as JSON, so key order counts."""

import json

import msgspec

from scorer.prompts.budget import Budget
from scorer.prompts.settings import Json
from scorer.request import Reason, Unscorable

_decode = msgspec.json.Decoder().decode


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
