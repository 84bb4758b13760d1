"""Direct mode between two real vLLM servers on the CPU, with the NIXL connector. docs/disaggregation.md has
the command. NIXL listens on every interface, so run it in a network namespace that has only loopback.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from fleetsim.stack import Stack, fetch, free_port
from tests.e2e.clients import begin, send, text
from tests.e2e.real_vllm import MODEL, VLLM, running
from tests.waiting import eventually

pytestmark = [
    pytest.mark.one_transport,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        not (VLLM and os.environ.get("PREFIXROUTE_TEST_NIXL")),
        reason="set PREFIXROUTE_TEST_VLLM, and PREFIXROUTE_TEST_NIXL to the folder that has nixl",
    ),
]
_TRANSFER = {
    "kv_connector": "NixlConnector",
    "kv_buffer_device": "cpu",
    "kv_load_failure_policy": "recompute",
}


def pulled_tokens(engine):
    metrics = fetch(f"http://{engine.address}/metrics").decode()
    return float(re.search(r"^vllm:external_prefix_cache_hits_total\S* (\S+)", metrics, re.MULTILINE)[1])


def test_a_real_decoder_pulls_the_prompt_and_outlives_its_prefiller():
    arguments = (
        f"{MODEL} --dtype float32 --enforce-eager --max-model-len 2048 --max-num-seqs 16 --block-size 32 "
        f"--enable-prompt-tokens-details --kv-transfer-config "
    )
    transfers = [
        json.dumps(_TRANSFER | {"kv_role": role}, separators=(",", ":"))
        for role in ("kv_producer", "kv_consumer")
    ]
    with Stack() as stack, ExitStack() as servers:
        # A server dies with the thread that started it, so the threads stay until the end.
        threads = servers.enter_context(ThreadPoolExecutor(2))
        starts = [running(stack, [arguments + each], _environment()) for each in transfers]
        (prefiller,), (decoder,) = threads.map(servers.enter_context, starts)
        router = stack.start_router(
            [
                {"address": prefiller.address, "events": prefiller.events, "role": "prefill"},
                {"address": decoder.address, "events": decoder.events, "role": "decode"},
            ],
            models=[MODEL],
            disaggregation="direct",
            prefill_seconds=300,
            deadline_seconds=20,
            response_headers=True,
            audit_share=1,
            ejection=False,
            queue={"enabled": False},
        )
        envoy = stack.start_envoy(router)
        eventually(lambda: "x-prefixroute-reason" in send(envoy, path="/v1/models").headers)
        messages = [{"role": "user", "content": text(300)}]
        body = {"model": MODEL, "messages": messages, "max_tokens": 4, "temperature": 0}
        alone = send(prefiller, body).json
        # The decoder is busy and the prefiller is warm, so the split pays.
        for _ in range(12):
            busy = {"model": MODEL, "prompt": "1", "max_tokens": 300, "ignore_eos": True}
            servers.enter_context(closing(begin(envoy, busy, "/v1/completions")))
        eventually(lambda: router.explain(body)["split"]["prefiller"])

        answer = send(envoy, body)
        assert answer.headers["x-prefixroute-prefiller"] == prefiller.address, router.log()
        assert answer.json["choices"][0]["message"] == alone["choices"][0]["message"]
        assert answer.cached_tokens == int(answer.headers["x-prefixroute-cached-tokens"]) > 0
        eventually(lambda: pulled_tokens(decoder) >= alone["usage"]["prompt_tokens"] - 1)
        assert "failed" not in "".join(re.findall(r".*NIXL.*", decoder.log())).lower()

        for child in psutil.Process(prefiller.pid).children(recursive=True):
            child.kill()
        prefiller.kill()
        assert send(envoy, body | {"messages": [{"role": "user", "content": text(100)}]}).status == 200


def _environment():
    return (
        f"PYTHONPATH={os.environ['PREFIXROUTE_TEST_NIXL']} UCX_TLS=tcp,self UCX_NET_DEVICES=lo "
        f"VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1 VLLM_NIXL_SIDE_CHANNEL_PORT={free_port()}"
    )
