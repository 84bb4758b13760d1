"""Whatever the bytes, reading gives a usable request or a reason, and leaves the body as it was."""

import copy
import json
import random
from collections import Counter

import numpy as np
import pytest

from scorer.prompts import Model, ModelSettings, parse_body
from scorer.request import Reason, Unscorable
from tests.scorer.prompts.small_models import TEMPLATES, load, user

TEXT = {"type": "text", "text": "the tide"}
FUNCTION = {"name": "f", "description": "d", "parameters": {"a": 1}, "strict": True}
CALL = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "developer", "content": "x-anthropic-billing-header\nbe brief"},
    user([TEXT]),
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call12345", "content": [TEXT], "name": "f"},
]
BODIES = {
    "chat/completions": {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]},
    "completions": {"prompt": ["a", "b"]},
    "embeddings": {"input": [[user("a")], [user("b")]]},
    "responses": {
        "instructions": "a",
        "input": [
            user([{"type": "input_text", "text": "a"}]),
            {"type": "reasoning", "content": [TEXT]},
            {"type": "function_call", "call_id": "call12345", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "call12345", "output": "a"},
        ],
        "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "c"}],
    },
    "messages": {
        "system": [TEXT],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "call12345", "input": {}}]},
            user([{"type": "tool_result", "tool_use_id": "call12345", "content": [TEXT]}, TEXT]),
        ],
        "tools": [{"name": "f", "input_schema": {}}],
    },
}
SGLANG_BODIES = BODIES | {
    "embeddings": {"input": ["a", "b"]},
    "messages": json.loads(json.dumps(BODIES["messages"]).replace('"input":', '"name": "f", "input":')),
    "/generate": {
        "text": ["a", "b"],
        "sampling_params": {"n": 2, "max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": [1, 1],
        "lora_path": "a",
        "extra_key": ["k", "k"],
    },
}
KEYS = """
    model n stream stream_options echo logprobs max_tokens cache_salt truncate_prompt_tokens truncation_side
    add_special_tokens add_generation_prompt continue_final_message chat_template chat_template_kwargs
    kv_transfer_params prompt_token_ids vllm_xargs tool_choice reasoning thinking status type role content
    documents uuid
""".split()  # noqa: SIM905
VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        2**32,
        10**30,
        1.5,
        float("nan"),
        "",
        "a",
        "\ud800",
        "left",
        "incomplete",
    ),
    *("{{", "{{ messages }}", "system", "assistant", [], {}, [[]], [None], [1, 2], ["a"], [TEXT], TEXT),
    *({"type": "image_url"}, {"type": "image", "source": {"a": 1}}, {"prompt_token_ids": [1]}, {"tools": 1}),
]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


def mutated(rng, fields):
    fields = json.loads(json.dumps(fields))
    for _ in range(rng.randint(1, 3)):
        target = rng.choice([fields, rng.choice(list(containers(fields)))])
        keys = [*target, *rng.sample(KEYS, 4)] if isinstance(target, dict) else range(len(target))
        if keys:
            key = rng.choice(keys)
            target[key] = copy.deepcopy(rng.choice(VALUES))
            if rng.random() < 0.1:
                del target[key]
    data = bytearray(json.dumps(fields).encode())
    if rng.random() < 0.15:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def read(model, body):
    if model.needs_engine(body):
        json.dumps(model.engine_query(body))
        return model.read_ids(body, [1, 2, 3])
    return model.read(body)


@pytest.mark.parametrize(
    "kind, template",
    [*(("vllm", each) for each in (*TEMPLATES, "engine")), ("sglang", "chatml"), ("sglang", "engine")],
)
def test_mutated_bodies(folder, kind, template):
    if template == "engine":
        model = Model.load(ModelSettings(name="m", tokenize="engine"))
    else:
        model = load(
            folder, chat_template=TEMPLATES[template], trust_request_chat_template=True, max_model_len=9
        )
    model, bodies = model.for_engine(kind), SGLANG_BODIES if kind == "sglang" else BODIES
    rng, outcomes = random.Random(template), Counter()
    for api in rng.choices(list(bodies), k=3000):
        data = mutated(rng, bodies[api])
        try:
            body = parse_body(api if api == "/generate" else f"/v1/{api}", data)
            before = repr(body.fields)
            request = read(model, body)
        except Unscorable as error:
            assert error.reason is not Reason.INTERNAL_ERROR, (error, data)
            str(error).encode()
            outcomes[error.reason] += 1
            continue
        outcomes[api] += 1
        assert repr(body.fields) == before
        assert request.prompts and request.samples >= 1
        (request.salt or "").encode()
        for prompt in request.prompts:
            assert prompt.tokens.dtype == np.uint32 and prompt.tokens.flags.c_contiguous
            assert prompt.length > 0 and prompt.unknown_tokens >= 0
    assert all(outcomes[each] > 50 for each in (*bodies, Reason.BAD_JSON, Reason.BAD_REQUEST)), outcomes
