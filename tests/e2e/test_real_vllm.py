"""Two real vLLM servers on the CPU, behind Envoy. Opt in with PREFIXROUTE_TEST_VLLM, the `vllm` program."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from fleetsim.stack import Fake, Stack, fetch, free_port
from tests.e2e.clients import CHAT, predicted, send, text
from tests.waiting import eventually

VLLM = os.environ.get("PREFIXROUTE_TEST_VLLM")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [
    pytest.mark.skipif(not VLLM, reason="set PREFIXROUTE_TEST_VLLM to a vllm program that runs on the CPU"),
    pytest.mark.timeout(1200),
]


def start_vllm(stack, block_size):
    """Its events go over a Unix socket, since `tcp://*` would listen beyond this machine."""
    port = free_port()
    events = {
        "enable_kv_cache_events": True,
        "endpoint": f"ipc://{stack.folder}/events-{port}",
        "replay_endpoint": f"tcp://127.0.0.1:{free_port()}",
    }
    environment = (
        f"VLLM_TARGET_DEVICE=cpu VLLM_HOST_IP=127.0.0.1 VLLM_PORT={free_port(20)} GLOO_SOCKET_IFNAME=lo "
        "VLLM_NO_USAGE_STATS=1 VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 "
        "VLLM_ENABLE_V1_MULTIPROCESSING=0"
    )
    flags = (
        f"--host 127.0.0.1 --port {port} --block-size {block_size} --enable-prefix-caching "
        "--enable-prompt-tokens-details --enforce-eager --dtype bfloat16 --max-model-len 2048 "
        "--max-num-seqs 8 --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.1"
    )
    argv = ["env", *environment.split(), VLLM, "serve", MODEL, *flags.split()]
    engine = stack.spawn(Fake, "vllm", [*argv, "--kv-events-config", json.dumps(events)], "")
    engine.address = f"127.0.0.1:{port}"
    return engine


def is_up(engine):
    assert engine.exit_code() is None, engine.log()[-3000:]
    with suppress(OSError):
        fetch(f"http://{engine.address}/health")
        return True


@pytest.fixture(scope="module")
def pool():
    with Stack() as stack:
        engines = [start_vllm(stack, block_size) for block_size in (32, 64)]
        try:
            eventually(lambda: all(map(is_up, engines)), seconds=600)
            router = stack.start_router(engines, models=[MODEL], response_headers=True, audit_share=1)
            yield engines, router, stack.start_envoy(router)
        finally:
            for engine in engines:
                with suppress(psutil.NoSuchProcess):
                    for child in psutil.Process(engine.pid).children(recursive=True):
                        child.kill()


def test_doctor_passes(pool):
    _, router, _ = pool
    argv = [sys.executable, "-m", "extproc", "doctor", "--config", router.config_path]
    doctor = subprocess.run(argv, capture_output=True, text=True)
    print(doctor.stdout)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr


def test_each_turn_follows_its_prefix_and_is_predicted_exactly(pool):
    engines, router, envoy = pool
    for engine in engines * 2:
        messages = [{"role": "system", "content": text(150)}, {"role": "user", "content": "Say hello."}]
        body = {"model": MODEL, "messages": messages, "max_tokens": 4}
        answer = send(engine, body)
        for _ in range(3):
            announced = answer.json["usage"]["prompt_tokens"] - 64
            eventually(lambda: predicted(router, engine, body, CHAT) >= announced)  # noqa: B023
            reply = answer.json["choices"][0]["message"]["content"]
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": text(40)}]
            answer = send(envoy, body)
            assert answer.headers["x-prefixroute-endpoint"] == engine.address
            assert int(answer.headers["x-prefixroute-cached-tokens"]) == answer.cached_tokens > 0
    eventually(lambda: router.metric("audits_total", result="audited") == 12)
    for kind in ("prompt", "cached"):
        actual = router.metric(f"audit_actual_{kind}_tokens_total")
        assert router.metric(f"audit_predicted_{kind}_tokens_total") == actual
