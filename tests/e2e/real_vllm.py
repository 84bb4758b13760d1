"""Starts real vLLM servers on the CPU, and sends them the recorded requests again."""

import base64
import json
import os
import time
from contextlib import ExitStack
from functools import partial

import msgspec
import zmq

from bench.real_vllm import MODEL, serving
from fleetsim.stack import Stack
from tests.e2e.clients import send
from tests.recordings import FOLDER, write_tokenizer
from tests.waiting import eventually

VLLM = os.environ.get("PREFIXROUTE_TEST_VLLM")
_MODEL_WIDTH = 576
running = partial(serving, VLLM)


def server_of(meta):
    """Return the arguments and the environment with which a scenario was recorded."""
    flags = meta["flags"].replace("--kv-events-config (zmq, topic, replay endpoint)", "")
    flags = flags.replace("--chat-template ", f"--chat-template {FOLDER}/")
    # Most CPUs only emulate bfloat16, many times more slowly. The type does not change what is cached.
    flags = flags.replace("--dtype bfloat16", "--dtype float32")
    return f"{meta['model']} {flags}", " ".join(map("=".join, meta.get("env", {}).items()))


class RecordedServer(ExitStack):
    """Keeps one vLLM running, and replaces it when a scenario needs other flags."""

    _server = None

    def replay(self, meta, steps):
        """Send a scenario's requests, and return a new recording of them, in the same format."""
        if self._server != server_of(meta):
            self._restart(meta)
        self._reset()
        started = time.time()
        timed = [(time.time(), self._send(step)) for step in steps if step["kind"] != "event"]
        while self._events.poll(2000):
            frames = self._events.recv_multipart()
            # A batch is stamped in the step that made it, so it sorts before the next request.
            if (stamp := msgspec.msgpack.decode(frames[2])[0]) > started:
                timed.append((stamp, {"kind": "event", "frames": [*map(base64.b64encode, frames)]}))
        return [step for _, step in sorted(timed, key=lambda each: each[0])]

    def _restart(self, meta):
        self.close()
        self._server = None
        stack = self.enter_context(Stack())
        if "tokenizer_adds_first_token" in meta:
            write_tokenizer(stack.folder / "bos-tokenizer", MODEL, meta["tokenizer_adds_first_token"])
        if "sliding_window" in meta:
            _write_hybrid_model(stack.folder / meta["model"], meta["sliding_window"])
        for name in meta.get("lora_adapters", ()):
            write_adapter(stack.folder / "adapters" / name)
        arguments, environment = server_of(meta)
        (self._engine,) = self.enter_context(running(stack, [arguments], environment))
        self._events = self.enter_context(zmq.Context.instance().socket(zmq.SUB))
        self._events.rcvhwm = 0
        self._events.subscribe(b"")
        self._events.connect(self._engine.events)
        probe = {"kind": "request", "path": "/v1/completions", "body": {"prompt": [1] * 99, "max_tokens": 1}}
        eventually(lambda: self._reset() and self._post(probe) and self._events.poll(1000), what="events")
        self._server = server_of(meta)

    def _post(self, step, suffix=""):
        return send(self._engine, step["body"], step["path"] + suffix, step.get("headers"))

    def _reset(self):
        reply = send(self._engine, b"", "/reset_prefix_cache").json
        assert reply["success"]
        return {"kind": "reset", "reply": reply}

    def _send(self, step):
        if step["kind"] == "reset":
            return self._reset()
        answer = self._post(step)
        if answer.status != 200:
            return {"kind": "rejected", "status": answer.status}
        live, usage = {key: step[key] for key in ("path", "body")} | {"kind": "request"}, answer.json["usage"]
        if "choices" not in answer.json:
            details = usage.get("input_tokens_details") or {}
            cached = details.get("cached_tokens", usage.get("cache_read_input_tokens") or 0)
            ids = self._post(step, "/render").json["token_ids"]
            return live | {"prompt_token_ids": ids, "cached_tokens": cached}
        choices = answer.json["choices"]
        ids = answer.json.get("prompt_token_ids") or choices[0]["prompt_token_ids"]
        if isinstance(step.get("prompt_token_ids", [0])[0], list):
            ids = [choice["prompt_token_ids"] for choice in choices]
        return live | {
            "prompt_token_ids": ids,
            "output_token_ids": choices[0]["token_ids"],
            "cached_tokens": (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0),
        }


def _write_hybrid_model(folder, window):
    """Write the config of a model with one layer of each kind. vLLM makes up its weights."""
    config = {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": window,
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "vocab_size": 49152,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))


def write_adapter(folder):
    """Write a LoRA adapter of zeros. It changes no output, and still has blocks of its own."""
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    size = 8 * _MODEL_WIDTH * 4
    header = {
        f"base_model.model.model.layers.0.self_attn.o_proj.lora_{name}.weight": {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [at * size, (at + 1) * size],
        }
        for at, (name, shape) in enumerate({"A": [8, _MODEL_WIDTH], "B": [_MODEL_WIDTH, 8]}.items())
    }
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + bytes(2 * size)
    )
