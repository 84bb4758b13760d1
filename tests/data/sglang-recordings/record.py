"""Records this folder's files again, or only the scenarios that the arguments name. See README.md."""

import gzip
import json
import random
import sys

from fleetsim.tiny_model import words
from tests.e2e.clients import CHAT, send
from tests.e2e.real_sglang import RecordedSglang
from tests.e2e.real_vllm import MODEL
from tests.recordings import SGLANG_FOLDER, model_for, records
from tests.scorer.prompts.sglang.odd_bodies import odd_bodies

# The first layer alone computes many times faster, and is cached by the same rules.
FLAGS = (
    """--json-model-override-args '{"num_hidden_layers":1}' --dtype float32 """
    "--context-length 1024 --max-total-tokens 2048 --chunked-prefill-size 128 --max-running-requests 4"
)
ADAPTERS = "--enable-lora --lora-backend torch_native --lora-paths north=adapters/north south=adapters/south"


def of_vllm(*names):
    steps = (step for name in names for step in records(name) if "body" in step)
    return [request(step["path"], step["body"], step.get("note")) for step in steps]


def request(path, body, note=None):
    body = body | {"return_prompt_token_ids" if path == "/generate" else "return_token_ids": True}
    body.pop("seed", None)  # Sampling with a seed needs a kernel that the CPU recipe lacks.
    return {"kind": "request", **({"note": note} if note else {}), "path": path, "body": body}


def odd():
    return [request(f"/v1/{api}", {"model": MODEL} | body) for api, body in odd_bodies()]


def cache_lines():
    """Each case is sent twice, after the same prompt with no option."""
    rng = random.Random(0)
    logprobs = {"return_logprob": True, "logprob_start_len": 20}
    shared = [
        {"cache_salt": "a"},
        {"cache_salt": ""},
        {"session_id": "s"},
        {"lora_path": "north"},
        {"lora_path": "south", "cache_salt": "a"},
    ]
    named = [
        {"model": f"{MODEL}:north"},
        {"model": f"{MODEL}:south", "lora_path": "north"},
        {"model": "north"},
    ]
    routes = {
        "/generate": [
            *shared,
            *(logprobs | {"logprob_start_len": start} for start in (0, 20, -1)),
            {"logprob_start_len": 0},
            {"sampling_params": {"max_new_tokens": 2, "n": 2}},
        ],
        "/v1/completions": [*shared, *named, {"echo": True, "logprobs": 1}, {"echo": True, "logprobs": 0}],
        CHAT: [*shared, *named, {"logprobs": True}, {"n": 2}],
        "/v1/messages": [*shared[:1], *named[:1], {"extra_key": "k"}],
        "/v1/responses": [*shared[:1], *named[:1]],
    }
    steps = []
    for path, options in routes.items():
        for option in options:
            body = plain(path, words(rng, 24))
            steps += [request(path, body), *[request(path, body | option, json.dumps(option))] * 2]
    ids = [rng.randrange(100, 40_000) for _ in range(150)]
    for given in (ids[:33], ids[:32], ids, ids[:70] + ids[:9], [ids[:40], ids[5:40]]):
        steps.append(request("/generate", plain("/generate", None) | {"input_ids": given}))
    steps += [{"kind": "reset"}, steps[0]]
    # This comes last, since its events pass for those of the plain line.
    body = plain("/v1/completions", words(rng, 24))
    for option in ({}, {"extra_key": "k"}, {"extra_key": "k"}, {}):
        steps.append(request("/v1/completions", body | option, json.dumps(option)))
    body = plain("/v1/completions", words(rng, 24))
    steps.append(request("/v1/completions", body | {"extra_key": "k"}))
    return [*steps, request("/v1/completions", body, "only the line of an extra_key has it")]


def plain(path, text):
    if path == "/generate":
        return {"text": text, "sampling_params": {"max_new_tokens": 2}}
    if path == "/v1/responses":
        return {"model": MODEL, "input": text, "max_output_tokens": 4}
    prompt = (
        {"prompt": text} if path == "/v1/completions" else {"messages": [{"role": "user", "content": text}]}
    )
    return {"model": MODEL, **prompt, "max_tokens": 2}


# For each server: its page size, its template, and its scenarios.
SERVERS = {
    "plain": (
        1,
        None,
        {"lines": cache_lines(), "chats": of_vllm("chats", "other-apis"), "lists": of_vllm("batches")},
    ),
    "tools": (
        16,
        "tools.jinja",
        {
            "lines": cache_lines(),
            "rules": odd(),
            "tools": of_vllm("tools", "tools-message-shapes", "other-apis-tools"),
            "chats": of_vllm("chats", "text-forms", "block-edges", "eviction"),
        },
    ),
    "parts": (1, "parts.jinja", {"rules": odd(), "tools": of_vllm("parts-tools", "parts-message-shapes")}),
}


def single_answers(engine):
    """What the other routes say, as the status and the body of each."""
    calls = [(path, None) for path in ("/v1/models", "/ready", "/version", "/v1/loads", "/get_load")]
    calls += [(path, None) for path in ("/server_info", "/model_info", "/kv_event_sources", "/metrics")]
    for path in ("/generate", "/v1/completions", CHAT, "/v1/messages", "/v1/responses"):
        body = plain(path, "When is high tide at pier 12?")
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        calls += [(path, body), (path, body), (path, streamed)]
    calls += [("/tokenize", {"prompt": "pier 12"}), (CHAT, {"messages": []}), ("/health", None)]
    calls += [(CHAT, plain(CHAT, "Hello") | {"model": name}) for name in ("other", f"{MODEL}:other")]
    for path, body in calls:
        answer = send(engine, body, path)
        yield {"path": path, "body": body, "status": answer.status, "answer": answer.body.decode()}


def write(name, lines):
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (SGLANG_FOLDER / f"{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    print(name, len(lines), flush=True)


def record(server, page_size, template, scenarios):
    meta = {"kind": "meta", "model": MODEL, "page_size": page_size}
    meta["flags"] = f"{FLAGS} --page-size {page_size}"
    if template:
        meta |= {"chat_template": template, "flags": f"{meta['flags']} --chat-template {template}"}
    if "lines" in scenarios:
        meta |= {"lora_adapters": ["north", "south"], "flags": f"{meta['flags']} {ADAPTERS}"}
    for name, steps in scenarios.items():
        if sys.argv[1:] and f"{name}-page-{page_size}" not in sys.argv:
            continue
        live = server.replay(meta, [{"kind": "reset"}, *steps])
        meta["sglang_version"] = send(server.engine, path="/server_info").json["version"]
        meta["probes"] = {
            probe: send(server.engine, {"model": MODEL, **query}, "/tokenize").json.get("tokens")
            for probe, query in model_for(meta).probes().items()
        }
        write(f"{name}-page-{page_size}", [meta, *live])
        if not template and name == "lines":
            write("answers", list(single_answers(server.engine)))


if __name__ == "__main__":
    with RecordedSglang() as server:
        for each in SERVERS.values():
            record(server, *each)
