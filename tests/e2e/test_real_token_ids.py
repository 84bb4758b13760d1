"""Real engines answer the recorded chats alike with our token ids and without. Opt in as for each engine."""

import json
import time
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fleetsim.stack import Stack
from tests.e2e import real_sglang, real_vllm
from tests.e2e.clients import CHAT, send
from tests.e2e.real_vllm import MODEL
from tests.recordings import FOLDER, SGLANG_FOLDER, records

pytestmark = [pytest.mark.timeout(1800), pytest.mark.one_transport]
TEMPLATE = str(FOLDER / "tools.jinja")
FLAGS = f"--dtype float32 --chat-template {TEMPLATE}"
VLLM_FLAGS = (
    f"{MODEL} {FLAGS} --max-model-len 1024 --max-num-seqs 4 --block-size 32 --enable-prompt-tokens-details "
    "--enforce-eager --enable-auto-tool-choice --tool-call-parser hermes"
)
SGLANG_FLAGS = (
    f"--model-path {MODEL} {FLAGS} --context-length 1024 --max-total-tokens 4096 --tool-call-parser qwen"
)
RECORDED = {
    "vllm": (FOLDER, ["chats", "tools", "tools-message-shapes", "text-forms", "rejected"]),
    "sglang": (SGLANG_FOLDER, ["tools-page-1"]),
}
PIER = {"type": "object", "properties": {"pier": {"enum": ["north", "south"]}}, "required": ["pier"]}
ASKS_FOR_A_CALL = {
    "messages": [{"role": "user", "content": "When is high tide at the north pier?"}],
    "tools": [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PIER}}],
    "max_tokens": 40,
}
CHOICES = ["auto", "required", {"type": "function", "function": {"name": "tide"}}]


def bodies(kind):
    folder, names = RECORDED[kind]
    steps = [step for name in names for step in records(name, folder) if step.get("path") == CHAT]
    recorded = [step["body"] | {"max_completion_tokens": None, "max_tokens": 3} for step in steps]
    made = [ASKS_FOR_A_CALL | {"tool_choice": choice} for choice in CHOICES[: 3 if kind == "vllm" else 1]]
    common = {"model": MODEL, "temperature": 0, "logprobs": True, "stream": False}
    return list(dict.fromkeys(json.dumps(body | common).encode() for body in recorded + made))


def outcomes(router):
    (family,) = (f for f in text_string_to_metric_families(router.metrics()) if f.name.endswith("_token_ids"))
    return Counter({sample.labels["outcome"]: sample.value for sample in family.samples})


def through(envoy, router, body):
    """A new shape gets ids only after a comparison, so it is sent again."""
    for _ in range(10):
        before = outcomes(router)
        answer = send(envoy, body)
        (outcome,) = outcomes(router) - before
        if outcome != "new_shape" or answer.status != 200:
            break
        time.sleep(0.4)
    return answer, outcome


def content(answer):
    if answer.status != 200:
        return answer.status, answer.body
    choices = answer.json["choices"]
    for choice in choices:
        for call in choice["message"].get("tool_calls") or ():
            del call["id"]  # It is random.
    return choices, answer.json["usage"]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_answers_and_usage_are_equal(kind):
    if not (real_vllm.VLLM if kind == "vllm" else real_sglang.SGLANG):
        pytest.skip(f"set PREFIXROUTE_TEST_{kind.upper()} to an engine that runs on the CPU")
    with (
        Stack() as stack,
        real_vllm.running(stack, [VLLM_FLAGS])
        if kind == "vllm"
        else real_sglang.running(stack, SGLANG_FLAGS) as started,
    ):
        engine = started[0] if kind == "vllm" else started
        models = [{"name": MODEL, "chat_template": TEMPLATE}]
        router = stack.start_router([engine], models=models, send_token_ids=True, deadline_seconds=20)
        envoy, seen, differing = stack.start_envoy(router), Counter(), []
        for body in bodies(kind):
            send(engine, body)  # Both of the others then hit the cache alike.
            (ours, outcome), straight = through(envoy, router, body), send(engine, body)
            seen[outcome, ours.status] += 1
            seen["tool calls answered with ids"] += outcome == "sent" and b'"arguments"' in ours.body
            if content(ours) != content(straight):
                differing.append((outcome, body, ours.body, straight.body))
        checks = {each: router.metric("token_id_checks_total", result=each) for each in ("equal", "failed")}
        print(kind, dict(seen), checks)
        assert not differing
        assert not router.metric("token_ids_stopped"), router.log()
        assert seen["sent", 200] > len(bodies(kind)) / 3
