"""Starts SmolVLM-256M on a CPU vLLM, chats with it about images, and records the requests and raw events.

    VLLM_VENV/bin/python tests/data/image-recording/record.py tests/data/image-recording/smolvlm.jsonl.gz

The weights are dummies and the model is cut to one layer, since only its processor and the cache matter.
"""

import base64
import gzip
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import requests
import zmq
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
URL = "http://127.0.0.1:18000"
FLAGS = [
    *("--load-format", "dummy", "--dtype", "bfloat16", "--enforce-eager", "--max-model-len", "2048"),
    *("--block-size", "32", "--num-gpu-blocks-override", "160", "--kv-cache-memory-bytes", "268435456"),
    *("--gpu-memory-utilization", "0.1", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"),
    *("--enable-prefix-caching", "--enable-prompt-tokens-details", "--skip-mm-profiling"),
    *("--limit-mm-per-prompt", '{"image": 4}', "--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}'),
    "--hf-overrides",
    '{"text_config": {"num_hidden_layers": 1}, "vision_config": {"num_hidden_layers": 1}}',
]
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
SYSTEM = {"role": "system", "content": "You describe pictures for people who cannot see them. " * 7}
LONG = "Say what is in the picture, where it may have been taken, and what the weather was like. " * 4


def image(colour, width=32, height=32, **more):
    file = io.BytesIO()
    Image.new("RGB", (width, height), colour).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}, **more}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def steps():
    """Each step is a list of requests that are open together, as (name, messages, more of the body)."""
    red, green, blue, wide = image("red"), image("green"), image("blue"), image("white", 64, 24)
    answer = {"role": "assistant", "content": "It is one colour from edge to edge."}
    first = [SYSTEM, user(red, LONG)]
    second = [*first, answer, user("And this one?", wide, LONG)]
    pair = [[SYSTEM, user("Look. ", each, LONG)] for each in (image("black"), image("grey"))]
    named = [SYSTEM, user(image("pink", uuid="picture-1"), LONG)]
    alone = [
        ("first sight", first, {}),
        ("repeated", first, {}),
        ("another question", [SYSTEM, user(red, "Is it a flag?")], {}),
        ("next turn", [*first, answer, user(LONG)], {}),
        ("changed image", [SYSTEM, user(green, LONG)], {}),
        ("changed image, repeated", [SYSTEM, user(green, LONG)], {}),
        ("second image", second, {}),
        ("second image, next turn", [*second, answer, user("Why?")], {}),
        ("known image after other text", [user("Here it is again. ", red, LONG)], {}),
        ("known image under a salt", first, {"cache_salt": "tenant"}),
        ("known image under a salt, repeated", first, {"cache_salt": "tenant"}),
        ("adjacent images", [user(blue, image("navy", 24, 64), LONG)], {}),
        ("adjacent images, repeated", [user(blue, image("navy", 24, 64), LONG)], {}),
        ("adjacent images, one alone", [user(blue, LONG)], {}),
        ("last block never filled", [user(image("teal"))], {"max_tokens": 1}),
        ("last block never filled, then a question", [user(image("teal"), LONG)], {}),
        ("last block never filled, question repeated", [user(image("teal"), LONG)], {}),
        ("uuid", named, {}),
        ("uuid, repeated", named, {}),
    ]
    return [
        *([each] for each in alone),
        [("two open requests", messages, {}) for messages in pair],
        *([("one of the two, repeated", messages, {})] for messages in reversed(pair)),
        [("first image, much later", first, {})],
    ]


def send(number, name, messages, more):
    body = {"model": MODEL, "messages": messages, "max_tokens": 4, "ignore_eos": True} | more
    session_id = f"request-{number}"
    answer = requests.post(
        f"{URL}/v1/chat/completions",
        json=body | {"return_token_ids": True},
        headers={"X-Session-ID": session_id},
        timeout=600,
    )
    answer.raise_for_status()
    return {
        "kind": "request",
        "name": name,
        "body": body,
        "session_id": session_id,
        "prompt_token_ids": answer.json()["prompt_token_ids"],
        "cached_tokens": answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"],
    }


def record(socket):
    yield {"kind": "meta", "model": MODEL, "vllm_version": version("vllm"), "flags": FLAGS}
    for number, step in enumerate(steps()):
        with ThreadPoolExecutor() as pool:
            sent = [pool.submit(send, f"{number}-{at}", *each) for at, each in enumerate(step)]
        yield from (each.result() for each in sent)
        while socket.poll(500):
            yield {
                "kind": "event",
                "frames": [base64.b64encode(each).decode() for each in socket.recv_multipart()],
            }
        yield {"kind": "end"}


def wait_until_healthy(server):
    while server.poll() is None:
        try:
            return requests.get(f"{URL}/health", timeout=60).raise_for_status()
        except requests.ConnectionError:
            time.sleep(2)
    sys.exit("vLLM did not start")


def main(path):
    with tempfile.TemporaryDirectory() as folder:
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"ipc://{folder}/events"}
        argv = [
            Path(sys.executable).with_name("vllm"),
            "serve",
            MODEL,
            "--host",
            "127.0.0.1",
            "--port",
            "18000",
        ]
        argv += [*FLAGS, "--kv-events-config", json.dumps(events)]
        with (
            subprocess.Popen(argv, env=os.environ | ENVIRONMENT) as server,
            zmq.Context().socket(zmq.SUB) as socket,
        ):
            try:
                socket.connect(events["endpoint"])
                socket.subscribe(b"")
                wait_until_healthy(server)
                lines = "".join(json.dumps(each) + "\n" for each in record(socket))
            finally:
                server.terminate()
    Path(path).write_bytes(gzip.compress(lines.encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
