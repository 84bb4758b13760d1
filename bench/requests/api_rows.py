"""An agent's next turn by each API, kind of engine and way of dispatch, against fake engines."""

import base64
import json
import random
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from http.client import HTTPConnection
from typing import Any, NamedTuple

from bench.agents.families import FAMILIES
from bench.agents.runs import AgentRun
from bench.meter import ProcessMeter
from bench.report import InvalidRun, Samples
from bench.requests.jobs import MODEL, PATH
from bench.run import Run
from extproc.proxy.bootstrap import NOTICE_SECONDS
from fleetsim.stack import Envoy, RouterProcess, Stack

_Json = dict[str, Any]

_TURNS = {"Turn 2": 2, "Turn 60": 60}
_TURNS_A_REPEAT = 3
_FIRST_SEED = 100
_IMAGE_BYTES, _TURNS_AN_IMAGE = 200_000, 6
_DECODING, _LONG_ANSWER = 32, json.dumps({"model": MODEL, "prompt": "go", "max_tokens": 20_000})
_ENGINE = {"model": MODEL, "num_blocks": 1 << 16, "health_s": 0}


def _as_messages(chat: _Json) -> _Json:
    system, task, *turns = chat["messages"]
    messages = [task]
    for asked, answered in zip(turns[::2], turns[1::2], strict=True):
        call, function = asked["tool_calls"][0]["id"], asked["tool_calls"][0]["function"]
        use = {"type": "tool_use", "id": call, "name": function["name"]}
        said = [
            {"type": "text", "text": asked["content"]},
            use | {"input": json.loads(function["arguments"])},
        ]
        result = {"type": "tool_result", "tool_use_id": call, "content": answered["content"]}
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
    tools = [
        {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
        for each in (tool["function"] for tool in chat["tools"])
    ]
    return chat | {"system": system["content"], "tools": tools, "messages": messages}


def _as_responses(chat: _Json) -> _Json:
    system, task, *turns = chat["messages"]
    items = [task]
    for asked, answered in zip(turns[::2], turns[1::2], strict=True):
        call = asked["tool_calls"][0]
        items += [
            {"role": "assistant", "content": asked["content"]},
            {"type": "function_call", "call_id": call["id"], **call["function"]},
            {"type": "function_call_output", "call_id": call["id"], "output": answered["content"]},
        ]
    tools = [{"type": "function", **tool["function"]} for tool in chat["tools"]]
    limit = {"max_output_tokens": chat["max_tokens"]}
    return {"model": MODEL, "instructions": system["content"], "tools": tools, "input": items, **limit}


def _with_images(chat: _Json) -> _Json:
    """A screenshot follows the task, and every sixth turn."""
    messages = []
    for number, message in enumerate(chat["messages"]):
        messages.append(message)
        if number % (2 * _TURNS_AN_IMAGE) == 1:
            data = base64.b64encode(random.Random(message["content"]).randbytes(_IMAGE_BYTES)).decode()
            image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
            messages.append({"role": "user", "content": [image]})
    return chat | {"messages": messages}


class _Case(NamedTuple):
    label: str
    path: str = PATH
    convert: Callable[[_Json], _Json] = dict
    kind: str = "vllm"
    connector: str | None = None


_CASES = {
    "api-chat": _Case("Chat"),
    "api-messages": _Case("Messages API", "/v1/messages", _as_messages),
    "api-responses": _Case("Responses API", "/v1/responses", _as_responses),
    "api-images": _Case("Chat with screenshots", convert=_with_images),
    "api-sglang": _Case("Chat on SGLang", kind="sglang"),
    "api-direct": _Case("Chat on SGLang, split directly", kind="sglang", connector="bootstrap"),
    "api-nixl": _Case("Chat on vLLM, split directly", connector="nixl"),
}
ROWS = tuple(_CASES)


def measure(run: Run, row: str) -> None:
    case = _CASES[row]
    with Stack() as stack, ExitStack() as connections:
        router, envoy = _start(stack, connections, case)
        meter = ProcessMeter(router.pid)
        cells: dict[str, str | Samples | None] = {"Request": case.label}
        with run.profiled(row, router.pid):
            for seed, (name, first) in enumerate(_TURNS.items(), _FIRST_SEED):
                agent = AgentRun(seed)
                turns = range(first - 1, first + _TURNS_A_REPEAT * run.options.repeats)
                bodies = [json.dumps(case.convert(json.loads(agent.body(each)))).encode() for each in turns]
                unseen, *cpu = (_cpu_ms(run, meter, envoy.url + case.path, body) for body in bodies)
                cells[f"{name}, kB"] = [len(bodies[1]) / 1000]
                cells[f"{name}, ms"] = cpu
        cells["The same, never seen, ms"] = [unseen]
        sent = len(_TURNS) * len(bodies)
        if (scored := router.metric("requests_total", outcome="scored")) != sent:
            raise InvalidRun(f"{scored:.0f} of {sent} requests were scored")
        if case.connector and (split := router.metric("splits_total", outcome="split")) != sent:
            raise InvalidRun(f"{split:.0f} of {sent} requests were split")
        run.report.add_row("Router CPU for an agent's turn", cells)


def _start(stack: Stack, connections: ExitStack, case: _Case) -> tuple[RouterProcess, Envoy]:
    tokenizer = str(FAMILIES["qwen3"].write(stack.folder / "qwen3"))
    settings: _Json = {"models": [{"name": MODEL, "tokenizer": tokenizer}], "audit_share": 0}
    engine = {**_ENGINE, "tokenizer": tokenizer, "kind": case.kind}
    if case.connector:
        settings["disaggregation"] = "direct"
        engine |= {"connector": case.connector, "transfer_rate": 1e8}
        engine |= {"prefill_rate": 50_000, "step_s": 0.01} if case.connector == "nixl" else {}
        endpoints = [
            {"address": fake.address, "role": role}
            for role in ("prefill", "decode")
            for fake in stack.start_fakes(1, **engine, **({"role": role} if case.kind == "sglang" else {}))
        ]
    else:
        endpoints = [{"address": fake.address} for fake in stack.start_fakes(1, **engine)]
    router = stack.start_router(endpoints, True, **settings)
    envoy = stack.start_envoy(router)
    # On vLLM a split pays only if the prefill would stall other answers.
    for _ in range(_DECODING if case.connector == "nixl" else 0):
        connection = HTTPConnection(endpoints[-1]["address"])
        connections.callback(connection.close)
        connection.request("POST", "/v1/completions", _LONG_ANSWER, {"content-type": "application/json"})
    time.sleep(2 * NOTICE_SECONDS)
    return router, envoy


def _cpu_ms(run: Run, meter: ProcessMeter, url: str, body: bytes) -> float:
    """It includes the request's events, and the polls while the engine works."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    before = meter.cpu_seconds()
    with opener.open(
        urllib.request.Request(url, body, {"content-type": "application/json"}), timeout=60
    ) as reply:
        reply.read()
    run.wait(meter.idle())
    return (meter.cpu_seconds() - before) * 1000
