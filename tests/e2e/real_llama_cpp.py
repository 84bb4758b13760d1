"""Starts real llama.cpp servers, with random weights behind the tiny model's tokenizer."""

import json
import os
import struct
from pathlib import Path

import numpy as np

from fleetsim.stack import MODEL, Fake, free_port

LLAMA_SERVER = os.environ.get("PREFIXROUTE_TEST_LLAMA_SERVER")
_WIDTH, _HIDDEN = 64, 128
_UINT32, _INT32, _FLOAT32, _STRING, _ARRAY = 4, 5, 6, 8, 9
_NORMAL_TOKEN, _CONTROL_TOKEN = 1, 3
_ALIGNMENT = 32


def start_servers(stack, count, flags):
    weights = stack.folder / "tiny.gguf"
    _write_gguf(weights, stack.tokenizer)
    servers = []
    for _ in range(count):
        port = free_port()
        argv = [Path(LLAMA_SERVER).absolute(), "-m", weights, "--alias", MODEL, "--threads", 1]
        argv += ["--host", "127.0.0.1", "--port", port, *flags.split()]
        servers.append(stack.spawn(Fake, "llama", argv, f"http://127.0.0.1:{port}/health"))
        servers[-1].address = f"127.0.0.1:{port}"
    return [server.wait_ready() for server in servers]


def _write_gguf(path, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    vocab, specials = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    settings = {
        "general.architecture": "llama",
        "llama.context_length": 32768,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _HIDDEN,
        "llama.block_count": 1,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.chat_template": config["chat_template"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(vocab),
        "tokenizer.ggml.token_type": [
            _CONTROL_TOKEN if each in specials else _NORMAL_TOKEN for each in vocab
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": vocab[config["pad_token"]],
        "tokenizer.ggml.eos_token_id": vocab[config["eos_token"]],
    }
    tensors = _tensors(vocab)
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings))
    head += b"".join(_string(key) + _typed(value) for key, value in settings.items())
    data = b""
    for name, tensor in tensors.items():
        shape = struct.pack(f"<I{tensor.ndim}Q", tensor.ndim, *reversed(tensor.shape))
        head += _string(f"{name}.weight") + shape + struct.pack("<IQ", 0, len(data))
        data += tensor.astype("<f4").tobytes()
    path.write_bytes(head + bytes(-len(head) % _ALIGNMENT) + data)


def _tensors(vocab):
    normal = np.random.default_rng(0).standard_normal
    # Only the starts of words can win, so that an answer is always valid text.
    is_word = np.array([token[0] == "Ġ" and len(token) > 3 for token in vocab])
    tensors = {
        "token_embd": normal((len(vocab), _WIDTH)),
        "output": normal((len(vocab), _WIDTH)) * is_word[:, None],
        "blk.0.ffn_gate": normal((_HIDDEN, _WIDTH)) / 10,
        "blk.0.ffn_up": normal((_HIDDEN, _WIDTH)) / 10,
        "blk.0.ffn_down": normal((_WIDTH, _HIDDEN)) / 10,
    }
    tensors |= {f"blk.0.attn_{name}": normal((_WIDTH, _WIDTH)) / 10 for name in ("q", "k", "v", "output")}
    return tensors | dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(_WIDTH))


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _typed(value):
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, float):
        return struct.pack("<If", _FLOAT32, value)
    if isinstance(value, int):
        return struct.pack("<II", _UINT32, value)
    if isinstance(value[0], str):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    return struct.pack(f"<IIQ{len(value)}i", _ARRAY, _INT32, len(value), *value)
