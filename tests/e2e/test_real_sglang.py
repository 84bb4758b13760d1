"""A real SGLang on the CPU. Opt in with PREFIXROUTE_TEST_SGLANG, the path of a Python that has it.

The pool also needs PREFIXROUTE_TEST_VLLM. Run these tests in a network namespace that has only loopback.
"""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from fleetsim.stack import Stack
from tests.e2e import real_sglang, real_vllm
from tests.e2e.clients import CHAT, predicted, send, text
from tests.e2e.real_vllm import MODEL
from tests.recordings import FOLDER
from tests.waiting import eventually

pytestmark = [
    pytest.mark.skipif(
        not (real_sglang.SGLANG and real_vllm.VLLM),
        reason="set PREFIXROUTE_TEST_SGLANG and PREFIXROUTE_TEST_VLLM to engines that run on the CPU",
    ),
    pytest.mark.timeout(1800),
    pytest.mark.one_transport,
]
TEMPLATE = str(FOLDER / "tools.jinja")
TOOLS = [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "tide"}}]
# One layer of made-up weights computes many times faster than the model, and is cached by the same rules.
ONE_LAYER = '{"num_hidden_layers":1}'
SHARED_FLAGS = f"--load-format dummy --dtype float32 --chat-template {TEMPLATE}"
VLLM_FLAGS = (
    f"{MODEL} {SHARED_FLAGS} --hf-overrides {ONE_LAYER} --max-model-len 1024 --max-num-seqs 4 "
    "--block-size 32 --enable-prompt-tokens-details --enforce-eager "
    "--enable-auto-tool-choice --tool-call-parser hermes"
)
SGLANG_FLAGS = (
    f"--model-path {MODEL} {SHARED_FLAGS} --json-model-override-args '{ONE_LAYER}' "
    "--context-length 1024 --max-total-tokens 4096"
)


@pytest.fixture(scope="module")
def pool():
    with (
        Stack() as stack,
        real_vllm.running(stack, [VLLM_FLAGS]) as (vllm,),
        real_sglang.running(stack, SGLANG_FLAGS) as sglang,
    ):
        # The endpoints are bare addresses: the router finds each one's kind and its sockets.
        router = stack.start_router(
            [sglang, vllm],
            models=[{"name": MODEL, "chat_template": TEMPLATE}],
            response_headers=True,
            audit_share=1,
            deadline_seconds=20,
        )
        eventually(lambda: all(row["events_connected"] for row in router.status().values()))
        envoy = stack.start_envoy(router)
        eventually(lambda: "x-prefixroute-reason" in send(envoy, {"model": MODEL, "messages": []}).headers)
        yield SimpleNamespace(sglang=sglang, vllm=vllm, router=router, envoy=envoy)


def test_each_engine_is_told_by_its_model_list(pool):
    status = pool.router.status()
    assert [status[engine.address]["engine"] for engine in (pool.sglang, pool.vllm)] == ["sglang", "vllm"]


def test_doctor_passes(pool):
    argv = [sys.executable, "-m", "extproc", "doctor", "--config", pool.router.config_path]
    doctor = subprocess.run(argv, capture_output=True, text=True)
    print(doctor.stdout)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr


def follow(pool, engine, body, path=CHAT):
    """Send through Envoy, and expect this engine. Returns the answer and the predicted cached tokens."""
    explanation = pool.router.explain(body, path)
    answer = send(pool.envoy, body, path)
    assert answer.status == 200, answer.body
    assert answer.headers["x-prefixroute-endpoint"] == engine.address, (dict(answer.headers), explanation)
    return answer, int(answer.headers["x-prefixroute-cached-tokens"])


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_each_turn_follows_its_prefix_on_its_own_engines_tokens(pool, kind):
    engine, page = getattr(pool, kind), 1 if kind == "sglang" else 32
    # The engines join text parts differently and print the tools differently, from the first block on.
    parts = [{"type": "text", "text": text(count)} for count in (3, 100)]
    messages = [{"role": "system", "content": parts}, {"role": "user", "content": "Say hello."}]
    body = {"model": MODEL, "messages": messages, "tools": TOOLS, "max_tokens": 1, "cache_salt": "tenant"}
    audits = pool.router.metric("audits_total", result="audited")
    answer = send(engine, body)
    for _ in range(3):
        whole = (answer.json["usage"]["prompt_tokens"] - 1) // page * page
        eventually(lambda: predicted(pool.router, engine, body) == whole)  # noqa: B023
        messages += [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": text(20)}]
        answer, claimed = follow(pool, engine, body)
        assert claimed == answer.cached_tokens >= whole
    assert predicted(pool.router, engine, body | {"cache_salt": "other"}) == 0
    eventually(lambda: pool.router.metric("audits_total", result="audited") == audits + 3)
    for count in ("prompt", "cached"):
        actual = pool.router.metric(f"audit_actual_{count}_tokens_total")
        assert pool.router.metric(f"audit_predicted_{count}_tokens_total") == actual


def test_generate_goes_to_sglang_and_a_flush_is_heard(pool):
    body = {"text": text(40), "sampling_params": {"max_new_tokens": 1}}
    whole = follow(pool, pool.sglang, body, "/generate")[0].json["meta_info"]["prompt_tokens"] - 1
    eventually(lambda: predicted(pool.router, pool.sglang, body, "/generate") == whole)
    answer, claimed = follow(pool, pool.sglang, body, "/generate")
    assert claimed == answer.json["meta_info"]["cached_tokens"] == whole
    eventually(lambda: send(pool.sglang, b"", "/flush_cache").status == 200)
    eventually(lambda: predicted(pool.router, pool.sglang, body, "/generate") == 0)


def test_a_chat_that_only_vllm_takes_goes_there(pool):
    messages = [{"role": "narrator", "content": "SGLang has no such role."}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 1}
    assert send(pool.sglang, body).status == 400
    for _ in range(3):
        follow(pool, pool.vllm, body)
