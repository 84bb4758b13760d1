"""Real vLLM servers on the CPU. Opt in with PREFIXROUTE_TEST_VLLM, the path of the `vllm` program."""

import subprocess
import sys

import pytest

from fleetsim.stack import Stack
from tests.e2e.clients import CHAT, predicted, send, text
from tests.e2e.real_vllm import MODEL, VLLM, RecordedServer, running, server_of
from tests.recordings import SCENARIOS, predictions, records
from tests.waiting import eventually

pytestmark = [
    pytest.mark.skipif(not VLLM, reason="set PREFIXROUTE_TEST_VLLM to a vllm program that runs on the CPU"),
    pytest.mark.timeout(1200),
]


@pytest.fixture(scope="module")
def pool():
    flags = (
        "--enable-prefix-caching --enable-prompt-tokens-details --enforce-eager --dtype bfloat16 "
        "--max-model-len 2048 --max-num-seqs 8 --block-size"
    )
    with Stack() as stack, running(stack, [f"{MODEL} {flags} {size}" for size in (32, 64)]) as engines:
        router = stack.start_router(engines, models=[MODEL], response_headers=True, audit_share=1)
        yield engines, router, stack.start_envoy(router)


@pytest.fixture(scope="module")
def recorded_server():
    with RecordedServer() as server:
        yield server


# The scenarios that were recorded with the same flags run one after another, on one server.
@pytest.mark.parametrize("scenario", sorted(SCENARIOS, key=lambda name: server_of(records(name)[0])))
def test_a_recording_is_what_vllm_does(recorded_server, scenario):
    meta, *recorded = records(scenario)
    live = recorded_server.replay(meta, recorded)

    before, now = ([step for step in steps if step["kind"] != "event"] for steps in (recorded, live))
    # Output is cached too. It differs with the CPU, when sampled, and with weights that were made up.
    is_same_output, compared = True, 0
    for old, new in zip(before, now, strict=True):
        assert new.get("status") == old.get("status"), old.get("note")
        assert new.get("prompt_token_ids") == old.get("prompt_token_ids"), old.get("note")
        if is_same_output and old["kind"] == "request":
            assert new["cached_tokens"] == old["cached_tokens"], old.get("note")
            compared += 1
        is_same_output &= _cached_output(new, meta) == _cached_output(old, meta)

    predicted, actual = predictions(meta, live)
    assert predicted == actual
    print(f"{scenario}: {len(now)} steps, {len(actual)} predicted, {compared} compared with the recording")


def _cached_output(step, meta):
    """Return the output tokens that fill a block. The last one is never cached, as it is never computed."""
    output, prompt = step.get("output_token_ids", []), step.get("prompt_token_ids", [])
    length = len(prompt) + len(output) - 1
    return output[: max(length - length % meta["block_size"] - len(prompt), 0)]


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
