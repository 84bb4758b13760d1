"""Seeded request bodies for every scored API, in the shapes that clients send.

vLLM refuses some of them for each family. The recorder notes which.
"""

import json
import random

from tests.scorer.prompts.small_models import awkward_text

_SENTENCES = [
    "When is high tide at pier 12?",
    "Answer in French.",
    "List three ports:\n\n1. Brest\n2. Cádiz\n3. 横浜 ",
    "def f(x):\n    return {'k': [0x1F]}\n",
    "潮汐表显示下午两点五分涨潮。",
    " leading and trailing ",
    '{"pier": 12, "times": ["14:05", "02:31"], "depth": 1.50}',
    "Say <|end|> or <｜User｜> or [INST] or </think> as text.",
]
_PARAMETERS = [
    None,
    {},
    {"type": "object", "properties": {}},
    {
        "type": "object",
        "properties": {
            "pier": {"type": "integer", "description": "Its number,\nfrom the sign", "minimum": 1.0},
            "unit": {"type": "string", "enum": ["m", "ft"], "default": "m"},
        },
        "required": ["pier"],
    },
    {
        "properties": {
            "days": {"type": "array", "items": {"type": "object", "properties": {"é": {"type": "boolean"}}}},
            "where": {"oneOf": [{"type": "string", "description": "A name"}, {"type": "number"}]},
            "note": {"type": ["string", "null"], "title": "Note", "examples": ["calm"]},
        },
        "type": "object",
        "description": "What to look up",
        "additionalProperties": False,
    },
]
_ARGUMENTS = [
    '{"pier": 12}',
    "{}",
    '{"unit":"m","days":[{"é":true}],"depth":1.50,"note":null}',
    '{"q": "a\\n潮"}',
]
_ODD_ARGUMENTS = ["", "not json", "[1]"]
_SCHEMA = {"type": "object", "properties": {"height": {"type": "number"}}}


def conversations(seed, count):
    """Pairs of an API's path after /v1/ and a body. The first three are an agent's long run."""
    apis = ["chat/completions"] * 5 + ["messages"] * 2 + ["responses"] * 2 + ["completions"]
    cases = [_Writer(seed, at, True).body(api) for at, api in enumerate(sorted(set(apis) - {"completions"}))]
    return cases + [_Writer(seed, at, False).body(apis[at % len(apis)]) for at in range(len(cases), count)]


class _Writer:
    """Makes up a conversation as a list of events, and spells it for one API."""

    def __init__(self, seed, number, is_long):
        self.rng = random.Random(f"{seed} {number}")
        self.is_long = is_long
        # Most formats refuse some feature, so each conversation uses only a few.
        features = ("reasoning", "preamble", "parts", "odd", "effort", "prefill", "late", "kwargs")
        self.uses = {feature for feature in features if not is_long and self.chance(0.3)}
        self.tools = [self.tool(at) for at in range(30 if is_long else self.rng.choice([0, 1, 3]))]

    def chance(self, share):
        return self.rng.random() < share

    def does(self, feature, share=0.5):
        return feature in self.uses and self.chance(share)

    def text(self):
        if self.is_long:
            return " ".join(self.rng.choices(_SENTENCES, k=self.rng.choice([1, 3, 20, 150])))
        if self.does("odd", 0.1):
            return ""
        return self.rng.choice(_SENTENCES) + (awkward_text(self.rng, 8) if self.chance(0.5) else "")

    def content(self, kind="text"):
        if not self.does("parts"):
            return self.text()
        return [{"type": kind, "text": self.text()} for _ in range(self.rng.randint(1, 3))]

    def tool(self, at):
        tool = {"name": f"tide_{at}", "description": self.rng.choice([None, "", *_SENTENCES])}
        tool |= {"parameters": self.rng.choice(_PARAMETERS), "strict": self.rng.choice([None, None, True])}
        return {key: value for key, value in tool.items() if value is not None}

    def events(self):
        """Each is a role, and for an assistant its reasoning, whether it has text, and its calls."""
        rng = self.rng
        if self.is_long or self.chance(0.6):
            yield "developer" if self.does("late", 0.3) else "system", None, True, []
        turns = rng.randint(1, 3)
        for turn in range(turns):
            yield "user", None, True, []
            if self.does("late", 0.4):
                yield rng.choice(["system", "developer", "user"]), None, True, []
            for _ in range(60 // turns if self.is_long else rng.randint(0, 2) * bool(self.tools)):
                calls = [self.call() for _ in range(rng.choice([1, 1, 2, 3]))]
                yield "assistant", self.reasoning(), self.does("preamble"), calls
                yield from (("tool", None, True, [call]) for call in rng.sample(calls, len(calls)))
            if turn < turns - 1 or "prefill" in self.uses:
                yield "assistant", self.reasoning(), not self.does("odd", 0.2), []

    def reasoning(self):
        return self.text() if self.does("reasoning", 0.8) else None

    def call(self):
        arguments = self.rng.choice(_ODD_ARGUMENTS if self.does("odd", 0.3) else _ARGUMENTS)
        call_id = self.rng.choice(["", "call_0123456"]) + f"{self.rng.getrandbits(36):09x}"
        return call_id, self.rng.choice(self.tools)["name"], arguments

    def effort(self, *choices):
        return self.rng.choice([*choices, "low", "medium", "high", "high"]) if "effort" in self.uses else None

    def body(self, api):
        fields = getattr(self, api.replace("/", "_"))()
        if api != "completions" and self.does("kwargs"):
            switch = self.rng.choice(["thinking", "thinking", "enable_thinking", "drop_thinking"])
            fields["chat_template_kwargs"] = {switch: self.chance(0.6)}
        return api, {key: value for key, value in fields.items() if value is not None}

    def completions(self):
        fields = {"prompt": f"A{self.text()} {self.text()}", "add_special_tokens": self.chance(0.7)}
        if self.chance(0.4):
            fields |= {
                "truncate_prompt_tokens": 6,
                "truncation_side": self.rng.choice([None, "left", "right"]),
            }
        return fields

    def chat_completions(self):
        messages = []
        for role, reasoning, has_text, calls in self.events():
            message = {"role": role, "content": self.content() if has_text else self.rng.choice([None, ""])}
            if role == "tool":
                message["tool_call_id"] = calls[0][0]
            elif calls:
                message["tool_calls"] = [
                    {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                    for call_id, name, arguments in calls
                ]
            elif not has_text:
                message["refusal"] = "I cannot."
            if reasoning is not None:
                message[self.rng.choice(["reasoning", "reasoning_content"])] = reasoning
            if self.does("odd", 0.2):
                message["name"] = "pilot"
            messages.append(message)
        fields = {"messages": messages, "reasoning_effort": self.effort("none", "minimal", "xhigh", "max")}
        if self.tools:
            fields["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
            named = {"type": "function", "function": {"name": "tide_0"}}
            fields["tool_choice"] = self.rng.choice([None, "auto", "none", "required", named])
        if self.does("prefill", 0.8):
            fields |= {"add_generation_prompt": False, "continue_final_message": self.chance(0.8)}
        if self.does("odd", 0.2):
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "tide", "schema": _SCHEMA},
            }
        if self.does("odd", 0.2):
            fields |= self.rng.choice([{"truncate_prompt_tokens": 20}, {"add_special_tokens": True}])
        return fields

    def messages(self):
        fields = {"model": "m", "max_tokens": 16, "messages": []}
        messages = fields["messages"]
        for role, reasoning, has_text, calls in self.events():
            if role in ("system", "developer"):
                if messages:
                    messages.append({"role": "system", "content": self.content()})
                else:
                    fields["system"] = self.content()
            elif role == "tool":
                if messages[-1]["role"] != "user":
                    messages.append({"role": "user", "content": []})
                result = {"type": "tool_result", "tool_use_id": calls[0][0], "content": self.content()}
                if self.does("odd", 0.2):
                    result["content"] = [{"type": "tool_reference", "tool_name": "tide_0"}]
                messages[-1]["content"].append(result)
            elif role == "user":
                messages.append({"role": role, "content": self.content()})
            else:
                blocks = [] if reasoning is None else [{"type": "thinking", "thinking": reasoning}]
                blocks += [{"type": "text", "text": self.text()}] * has_text
                blocks += [
                    {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
                    for call_id, name, arguments in (
                        (*call[:2], self.rng.choice(_ARGUMENTS)) for call in calls
                    )
                ]
                messages.append({"role": role, "content": blocks})
        if self.tools:
            fields["tools"] = [
                {"input_schema": tool.get("parameters", {})}
                | {k: v for k, v in tool.items() if k != "parameters"}
                for tool in self.tools
            ]
        if effort := self.effort("max", "off", "off"):
            fields |= (
                {"thinking": {"type": "disabled"}}
                if effort == "off"
                else {"output_config": {"effort": effort}}
            )
        return fields

    def responses(self):
        items, instructions = [], None
        for role, reasoning, has_text, calls in self.events():
            if role == "system" and not items and self.chance(0.6):
                instructions = self.text()
            elif role == "tool":
                items.append(
                    {"type": "function_call_output", "call_id": calls[0][0][-9:], "output": self.text()}
                )
            elif role != "assistant":
                items.append({"role": role, "content": self.content("input_text")})
            else:
                items += self.output_items(reasoning, has_text, calls)
        if items[-1].get("type") == "message":
            items[-1]["status"] = "incomplete"
        tools = [{"type": "function", **tool} for tool in self.tools]
        if self.does("odd", 0.4):
            self.search_for_tools(items, tools)
        effort = self.effort("none")
        is_one_text = len(items) == 1 and isinstance(items[0]["content"], str)
        return {
            "instructions": instructions,
            "input": items[0]["content"] if is_one_text else items,
            "tools": tools or None,
            "reasoning": effort and {"effort": effort},
        }

    def output_items(self, reasoning, has_text, calls):
        if reasoning is not None:
            item = {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [{"type": "summary_text", "text": "In short."}],
            }
            yield item | (
                {"content": [{"type": "reasoning_text", "text": reasoning}]} if self.chance(0.8) else {}
            )
        if has_text:
            yield {"type": "message", "role": "assistant", "content": self.content("output_text")}
        for call_id, name, arguments in calls:
            call_id = call_id[-9:]  # Only the chat route shortens it for Mistral.
            yield {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}

    def search_for_tools(self, items, tools):
        found = [{"type": "function", **self.tool(at)} for at in (0, 9)]
        if self.chance(0.5):
            items.insert(0, {"type": "additional_tools", "role": "developer", "tools": found})
            return
        tools.append({"type": "tool_search", "execution": "client"})
        if self.chance(0.7):
            items.append({"type": "tool_search_call", "call_id": "search123", "arguments": {"query": "潮"}})
            items.append({"type": "tool_search_output", "call_id": "search123", "tools": found})
