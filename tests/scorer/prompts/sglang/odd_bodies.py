"""Bodies on which SGLang's rules differ from vLLM's, or could. SGLang refuses some of them."""

_SCHEMA = {"type": "object", "properties": {"pier": {"type": "integer"}}}
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


def _says(role, content, **more):
    return {"role": role, "content": content, **more}


def _texts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def _tool(name="tide", **function):
    return {"type": "function", "function": {"name": name, **function}}


def _call(arguments='{"pier": 12}', call_id="call_0001", **more):
    return {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}, **more}


_ASK = _says("user", "High tide at pier 12?")
_MORE = _says("user", "And 345?")
_RESULT = _says("tool", "14:05", tool_call_id="call_0001")


def _messages():
    between = [
        _says("developer", "Be brief."),
        _says("root", "Be brief."),
        _says("SYSTEM", "Be brief."),
        _says("User", "Hello"),
        _says("latest_reminder", "Be brief."),
        _says("function", "14:05", name="tide"),
        _says("narrator", "Later."),
        _says("user", "Hello", name="pilot", reasoning_content="no"),
        _says("user", None),
        _says("user", []),
        _says("user", _texts("a", "", " b")),
        _says("user", _texts("a", kind="input_text")),
        _says("user", ["a", "b"]),
        _says("user", [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]),
        _says("user", [*_texts("a"), {"type": "tool_reference", "name": "tide"}]),
        _says("user", [*_texts("a"), _IMAGE]),
        _says("system", _texts("Be", "brief."), name="rules"),
        _says("system", "With tools.", tools=[_tool("depth", parameters={"type": "varchar(8)"})]),
        {"role": "system"},
        {"content": "14:05", "role": "assistant"},
        _says("assistant", None, refusal="No."),
        _says("assistant", [{"type": "refusal", "refusal": "No."}]),
        _says("assistant", "Soon.", reasoning="a", reasoning_content="b"),
        _says("assistant", "Soon.", reasoning="a", phase="commentary", prefix=False),
        _says("assistant", "Soon.", reasoning_content=""),
        _says(
            "assistant", [{"type": "thinking", "thinking": "a"}, *_texts("b", kind="reasoning"), *_texts("c")]
        ),
        _says("assistant", "Soon.", tool_calls=[], tools=[]),
        _says("assistant", "Soon.", tool_calls=None, name=None, function_call={"name": "tide"}),
    ]
    yield from ({"messages": [_ASK, message, _MORE]} for message in between)
    last = [
        _says("assistant", "It is at "),
        _says("assistant", "<|im_start|>1234"),
        _says("assistant", "<s>It"),
        _says("assistant", ""),
        _says("assistant", None, tool_calls=[_call()]),
        _says("assistant", _texts("It", "is")),
        _says("assistant", "It is", reasoning_content="Look it up."),
        _says("assistant", "It is", prefix=True),
        _MORE,
    ]
    for message in last:
        yield {"messages": [_ASK, message]}
        yield {"messages": [_ASK, message], "continue_final_message": True}
    yield {"messages": last[:1], "continue_final_message": True}
    yield {"messages": [_says("system", "Only this.")]}


def _calls():
    calls = [
        *map(_call, ("", "[1]", "{", None, {"pier": 1.0}, '{"a": NaN}', '{"a": 1, "b": 2, "a": 3}')),
        _call('{"big": 123456789012345678901234, "small": 1e-7, "zero": -0, "é": "\\u6f6e\\n<&>"}'),
        _call(index=0),
        {"function": {"arguments": "{}", "name": "tide"}},
    ]
    for call in calls:
        yield {"messages": [_ASK, _says("assistant", None, tool_calls=[call]), _RESULT], "tools": [_tool()]}
    both = _says("assistant", "Both.", tool_calls=[_call(), _call(call_id="call_0002")])
    yield {
        "messages": [
            _ASK,
            both,
            _RESULT | {"tool_call_id": "call_0002", "content": _texts("a", "b")},
            _RESULT,
        ]
    }
    yield {"messages": [_ASK, both, _says("tool", None), _says("tool", [], tool_call_id="call_0002")]}


def _tools():
    odd_types = {"a": {"type": "INT32"}, "b": {"type": ["str", "text", "null"]}, "c": {"type": "list[str]"}}
    nested = {"a": {"$defs": {"Pier": {"type": "string"}}, "items": {"$ref": "#/$defs/Pier"}}}
    tools = [
        {"function": {"parameters": _SCHEMA, "strict": False, "name": "tide", "extra": 1}, "extra": 1},
        _tool(description="潮 <tide>", strict=None, parameters=None),
        _tool(strict="true"),
        _tool() | {"defer_loading": True},
        _tool(parameters={"type": "dict", "properties": odd_types}),
        _tool(parameters={"type": "object", "properties": nested}),
        _tool(parameters={"type": "object", "properties": {"type": {"type": "string", "default": 1.0}}}),
        {"type": "custom", "custom": {"name": "tide"}},
    ]
    yield from ({"messages": [_ASK], "tools": [tool]} for tool in tools)
    for choice in ("none", "auto", {"function": {"name": "depth"}}, {"function": {"name": "other"}}):
        yield {"messages": [_ASK], "tools": [_tool(), _tool("depth")], "tool_choice": choice}
    yield {"messages": [_ASK], "tools": []}


def _options():
    options = [
        *({"reasoning_effort": effort} for effort in ("none", "off", "low", "max", 0.5, 0, "0.25", "odd")),
        {"reasoning": {"effort": "high"}, "reasoning_effort": "low"},
        {"reasoning": {"enabled": "yes"}},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled", "effort": "low"}},
        {"thinking": {}},
        {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": "low"}},
        {"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": None}},
        {"chat_template_kwargs": {"tone": "auto", "enable_thinking": False}},
        {"chat_template_kwargs": {"tone": None, "thinking": True, "bos_token": "B"}},
        {"chat_template_kwargs": {"documents": [{"title": "Tides", "text": "14:05"}]}},
        {"chat_template_kwargs": {"add_generation_prompt": False}},
        {"chat_template_kwargs": {"chat_template": "{{ messages }}"}},
        {"chat_template": "{{ messages }}", "documents": [{"title": "Tides", "text": "14:05"}]},
        {"add_generation_prompt": False, "add_special_tokens": True, "truncate_prompt_tokens": 4},
        {"response_format": {"type": "text"}, "echo": True, "logprobs": True},
        {"input_ids": list(range(100, 140))},
    ]
    return ({"messages": [_ASK], **each} for each in options)


def _anthropic():
    use = {"type": "tool_use", "id": "call_0001", "name": "tide", "input": {"pier": "é"}}
    result = {"type": "tool_result", "tool_use_id": "call_0001", "content": _texts("a", "b")}
    tools = [{"name": "tide", "input_schema": {"properties": {"a": {"type": "int"}}}}]
    thought = {"type": "thinking", "thinking": "Look it up.", "signature": "s"}
    yield {"messages": [_ASK], "system": _texts("x-anthropic-billing-header: 1", "Be brief.")}
    yield {"messages": [_ASK, _says("system", " Be brief. "), _MORE], "system": " "}
    yield {"messages": [_ASK, _says("assistant", "It is")]}
    yield {"messages": [_ASK, _says("assistant", [thought, *_texts("Soon.")]), _MORE]}
    yield {"messages": [_ASK], "thinking": {"type": "disabled"}, "output_config": {"effort": "xhigh"}}
    yield {"messages": [_ASK], "thinking": {"type": "adaptive"}}
    yield {"messages": [_ASK], "tools": tools, "tool_choice": {"type": "none"}}
    turns = [_ASK, _says("assistant", [use]), _says("user", [*_texts("Here:"), result, *_texts("Go on.")])]
    yield {"messages": turns, "tools": tools}


def _responses():
    call = {"type": "function_call", "call_id": "call_0001", "name": "tide", "arguments": '{"pier":"é"}'}
    output = {"type": "function_call_output", "call_id": "call_0001", "output": "14:05"}
    thought = {"type": "reasoning", "id": "rs_1", "summary": _texts("Look it up.", kind="summary_text")}
    yield {"input": "High tide?", "instructions": "Be brief.", "reasoning": {"effort": "low"}}
    yield {"input": [_says("developer", "Be brief."), _says("user", _texts("a", "b", kind="input_text"))]}
    yield {"input": [_ASK, _says("assistant", "a"), _says("assistant", "b"), _says("system", "c"), _MORE]}
    yield {"input": [_ASK, thought, call, output], "tools": [{"type": "function", "name": "tide"}]}
    yield {"input": "High tide?", "tools": [{"type": "custom", "name": "shell"}]}


def odd_bodies():
    """Pairs of an API's path after /v1/ and a body."""
    chats = (*_messages(), *_calls(), *_tools(), *_options())
    prompts = (" 1234 tides\n\n", "<s>é</s>", ["a b", " c"], [5, 6, 7])
    return [
        *(("chat/completions", body | {"max_tokens": 1}) for body in chats),
        *(
            ("completions", {"prompt": prompt, "add_special_tokens": False, "max_tokens": 1})
            for prompt in prompts
        ),
        *(("messages", body | {"max_tokens": 1}) for body in _anthropic()),
        *(("responses", body | {"max_output_tokens": 4}) for body in _responses()),
    ]
