"""Drives vLLM's own KVCacheManager through more layouts, and records its hits and events. No model runs.

    VLLM_VENV/bin/python tests/data/cache-layouts/record.py FOLDER [SEED [REQUESTS]]

Requests run one at a time, with chunked prefill, salts, output and a cache that is small enough to evict.
"""

import base64
import gzip
import json
import math
import random
import sys
from pathlib import Path

import msgspec
import torch
import vllm
from vllm import SamplingParams
from vllm.distributed.kv_events import KVEventBatch
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.request import Request

HEADS = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}


def full(size):
    return specs.FullAttentionSpec(block_size=size, **HEADS)


def window(size, tokens):
    return specs.SlidingWindowSpec(block_size=size, sliding_window=tokens, **HEADS)


def mamba(size, **more):
    return specs.MambaSpec(
        block_size=size, shapes=((1, 1),), dtypes=(torch.float16,), mamba_cache_mode="align", **more
    )


def mamba2(size):
    """Its kernel saves a state in the middle of a chunk, so a prefill need not stop for that."""
    return mamba(size, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1)


# Each has its groups, the blocks in its pool, and what differs from vLLM's defaults.
LAYOUTS = {
    "small-windows": ([window(4, 40), window(4, 40), full(16)], 500, {}),
    "small-windows-dense": ([window(4, 40), full(16)], 500, {"retention": None}),
    "small-windows-periodic": ([window(4, 40), full(16)], 400, {"retention": 64}),
    "three-window-sizes": ([full(32), window(8, 16), window(2, 4), window(4, 16)], 450, {}),
    "large-window": ([full(8), window(32, 40)], 200, {}),
    "two-full-sizes": ([full(8), full(32)], 250, {}),
    "full-and-mamba": ([full(16), mamba(16), mamba(16)], 120, {}),
    "only-window": ([window(8, 40)], 120, {}),
    "only-window-dense": ([window(8, 40)], 200, {"retention": None}),
    "only-window-periodic": ([window(8, 16)], 120, {"retention": 64}),
    "only-mamba": ([mamba(32)], 24, {}),
    "window-and-mamba": ([window(16, 40), mamba(16)], 100, {}),
    "dropped-block": ([full(16)], 100, {"eagle": True}),
    "dropped-block-window": ([window(16, 40), full(16)], 160, {"eagle": True}),
    "dropped-block-mamba": ([full(16), mamba(16)], 120, {"eagle": True}),
    "lookahead": ([full(8)], 200, {"lookahead": 2}),
    "lookahead-window": ([window(4, 40), full(16)], 400, {"lookahead": 1}),
    "uneven-window": ([window(2, 40), full(32)], 1500, {}),
    "small-window-and-mamba": ([window(8, 40), mamba(32)], 200, {}),
    "small-window-and-mamba2": ([window(8, 40), mamba2(32)], 200, {}),
    "window-and-small-mamba": ([window(32, 40), mamba(8)], 200, {}),
    "only-window-rare-checkpoints": ([window(8, 24)], 200, {"retention": 128}),
}


def twin(groups, length, salt=None, **options):
    """One prompt of this length, on an empty cache."""
    return groups, options, (list(range(length)), [0], salt)


# The two runs of a pair send the same events. A second prompt, of the given length, then hits differently.
TWINS = {
    "window-edge": (80, twin([window(8, 16)], 65), twin([window(8, 16)], 64)),
    "mamba-edge": (110, twin([mamba2(32)], 97, chunk=128), twin([mamba2(32)], 96, chunk=128)),
    "window-and-mamba-edge": (
        110,
        twin([window(32, 40), mamba2(32)], 97, chunk=128),
        twin([window(32, 40), mamba2(32)], 96, chunk=128),
    ),
    "checkpoint-place": (
        41,
        twin([window(8, 16)], 81, retention=40),
        twin([window(8, 16)], 81, retention=48),
    ),
    "first-checkpoint": (
        97,
        twin([window(8, 16)], 97, chunk=97),
        twin([window(8, 16)], 200, retention=64, aborts=True),
    ),
    "window-salt": (80, twin([window(8, 16)], 65), twin([window(8, 16)], 65, "a")),
    "mamba-salt": (80, twin([mamba(32)], 65), twin([mamba(32)], 65, "a")),
}


def traffic(rng, count, salts):
    """Conversations that grow, branch and repeat."""
    seen = [[rng.randrange(100) for _ in range(100)]]
    for _ in range(count):
        stem = rng.choice(seen[-5:])
        prompt = stem[: rng.choice([len(stem), len(stem), len(stem), rng.randrange(len(stem)), 70])][:400]
        prompt += [rng.randrange(100) for _ in range(rng.choice([0, 20, 45, 150]) + rng.randrange(1, 9))]
        output = [rng.randrange(100) for _ in range(rng.choice([2, 20, 40]))]
        seen += prompt, prompt + output
        yield prompt, output, rng.choice([None] * 5 + salts)


def run(groups, blocks, options, requests):
    sizes = [group.block_size for group in groups]
    alignment, unit = math.lcm(*sizes), math.gcd(*sizes)
    eagle, lookahead = options.get("eagle", False), options.get("lookahead", 0)
    config = specs.KVCacheConfig(
        num_blocks=blocks,
        kv_cache_tensors=[],
        kv_cache_groups=[specs.KVCacheGroupSpec([f"layer{at}"], each) for at, each in enumerate(groups)],
        prefix_cache_retention_interval=options.get("retention", 0),
    )
    manager = KVCacheManager(
        config,
        4096,
        alignment,
        unit,
        use_eagle=eagle,
        num_hash_lookahead_tokens=lookahead,
        enable_kv_cache_events=True,
    )
    hasher = get_request_block_hasher(unit, sha256, lookahead)
    has_mamba = any(isinstance(group, specs.MambaSpec) for group in groups)
    saves_inside = any(getattr(group, "num_prefill_checkpoint_blocks", 0) for group in groups)
    for number, (prompt, output, salt) in enumerate(requests):
        request = Request(
            str(number), prompt, SamplingParams(max_tokens=99), None, cache_salt=salt, block_hasher=hasher
        )
        hit, cached, request.shared_prefix_boundary = manager.get_computed_blocks(request)
        yield {"kind": "request", "prompt_token_ids": prompt, "cache_salt": salt, "cached_tokens": cached}
        while output:
            start = request.num_computed_tokens + cached
            end = min(request.num_tokens, start + options.get("chunk", 96))
            if has_mamba:
                # vLLM's scheduler ends a chunk where a Mamba state is to be kept.
                last = (len(prompt) - 1) // alignment * alignment - eagle * alignment
                if end >= len(prompt) and saves_inside:
                    last = 0
                end = min([end, *(at for at in (last, request.shared_prefix_boundary) if start < at)])
            manager.new_step_starts()
            assert manager.allocate_slots(request, end - start, cached, hit) is not None
            request.num_computed_tokens, hit, cached = end, None, 0
            if events := manager.take_events():
                payload = msgspec.msgpack.encode(KVEventBatch(0.0, events, 0))
                yield {"kind": "event", "frames": ["", "", base64.b64encode(payload).decode()]}
            if options.get("aborts"):
                break
            if end == request.num_tokens:
                request.append_output_token_ids(output.pop(0))
        manager.free(request)


def write(folder, scenario, options, steps):
    meta = {"kind": "meta", "scenario": scenario, "vllm_version": vllm.__version__, **options}
    lines = "".join(json.dumps(each) + "\n" for each in (meta, *steps))
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{scenario}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))


def main(folder, seed="0", count="50"):
    register_all_kvcache_specs(None)
    init_none_hash(sha256)
    for name, (groups, blocks, options) in LAYOUTS.items():
        for salts in ([], ["a"]):
            if (salts and not name.startswith(("only-", "small-windows"))) or (salts and options):
                continue
            scenario = f"{name}-salted" if salts else name
            requests = traffic(random.Random(f"{seed}{name}"), int(count), salts)
            write(folder, scenario, options, run(groups, blocks, options, requests))
    for name, (length, *pair) in TWINS.items():
        for number, (groups, options, first) in enumerate(pair, 1):
            steps = run(groups, 100, options, [first, (list(range(length)), [], None)])
            write(Path(folder, "twins"), f"{name}-{number}", options, steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
