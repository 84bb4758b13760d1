"""Shadow mode, the trace, misses, weights and what reloads, through real Envoy."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fleetsim.stack import fetch
from fleetsim.tiny_model import CHAT_TEMPLATE
from tests.e2e.clients import chat, ext_proc_of, predicted, send, text
from tests.e2e.modes import MODES, full_duplex, start_envoys
from tests.stack import Stack
from tests.waiting import eventually


@pytest.fixture(scope="module")
def pool():
    with Stack() as stack:
        fakes = stack.start_fakes(3, event_delay_s=0.02, num_blocks=20_000)
        trace = stack.folder / "trace.jsonl"
        router = stack.start_router(
            fakes,
            record=str(trace),
            tenants=["bot"],
            queue={"tenant_header": "x-llm-d-inference-fairness-id"},
            max_body_bytes="1MiB",
            score_metadata=True,
        )
        yield SimpleNamespace(
            stack=stack, fakes=fakes, router=router, trace=trace, envoys=start_envoys(stack, router)
        )


def reload(router, result="ok", **changes):
    before = router.metric("config_reloads_total", result=result)
    router.write_config(**changes)
    eventually(lambda: router.metric("config_reloads_total", result=result) > before)


@pytest.fixture
def shadow(pool):
    reload(pool.router, shadow=True)
    yield pool
    reload(pool.router, shadow=False)


def admin(router, path):
    return json.loads(fetch(f"http://{router.settings['admin']}{path}"))


def converse(pool, envoy, turns, tenant="people"):
    """Returns the answers of one chat. Each turn waits until the router has heard of the one before."""
    messages, answers = [], []
    for _ in range(turns):
        messages.append({"role": "user", "content": text(300)})
        body = {"model": "tiny", "messages": messages, "max_tokens": 1}
        answer = send(envoy, body, headers={"x-llm-d-inference-fairness-id": tenant})
        fake = next(each for each in pool.fakes if each.address == answer.endpoint)
        eventually(lambda: predicted(pool.router, fake, body) >= answer.json["usage"]["prompt_tokens"] - 16)  # noqa: B023
        eventually(lambda: pool.router.metric("shadow") == 0 or is_all_located(pool.router))
        messages.append({"role": "assistant", "content": text(20)})
        answers.append(answer)
    return answers


def is_all_located(router):
    return router.metric("requests_total", outcome="scored") == router.metric("tokenize_seconds_count")


def uncached(answers):
    return sum(each.json["usage"]["prompt_tokens"] - each.cached_tokens for each in answers)


@pytest.mark.parametrize("mode", MODES)
def test_shadow_steers_nothing_and_counts_what_really_happened(shadow, mode):
    router, names = (
        shadow.router,
        ("expected_tokens_total", "best_expected_tokens_total", "uncached_tokens_total"),
    )
    before = [router.metric(name) for name in names]
    answers = converse(shadow, shadow.envoys[mode], 10)
    now, possible, missed = (router.metric(name) - each for name, each in zip(names, before, strict=True))
    assert len({each.endpoint for each in answers}) > 1
    assert now == sum(each.cached_tokens for each in answers) < possible
    assert missed == uncached(answers)
    assert admin(router, "/status")["shadow"]
    eventually(lambda: router.metric("in_flight_requests") == 0)


@pytest.mark.parametrize("mode", MODES)
def test_shadow_refuses_nothing(shadow, mode):
    def edit(document):
        if mode == "duplex":
            full_duplex(document)
        for route in ext_proc_of(document)[0]["route_config"]["virtual_hosts"][0]["routes"]:
            route["request_body_buffer_limit"] = 8 << 20

    envoy = shadow.stack.start_envoy(shadow.router, edit=edit)
    assert send(envoy, json.dumps(chat()).encode().ljust(2 << 20)).status == 200
    assert shadow.router.metric("refused_requests_total") == 0


@pytest.mark.parametrize("mode", MODES)
def test_the_trace_has_conversations_and_no_text(pool, mode):
    answers = converse(pool, pool.envoys[mode], 3, tenant=mode)

    def written():
        records = [
            each
            for each in map(json.loads, pool.trace.read_bytes().splitlines())
            if each.get("tenant") == mode
        ]
        return len(records) == 3 and records

    first, *later = records = eventually(written)
    assert [each["input_length"] for each in records] == [
        each.json["usage"]["prompt_tokens"] for each in answers
    ]
    assert all(len(each["hash_ids"]) == -(-each["input_length"] // 512) for each in records)
    assert {(each["version"], each["model"], each["session_id"]) for each in records} == {
        (1, "tiny", first["session_id"])
    }
    assert ("timestamp" in first, "delay" in first) == (True, False)
    assert later[1]["hash_ids"][0] == later[0]["hash_ids"][0] != first["hash_ids"][0]
    for each, answer in zip(later, answers[1:], strict=True):
        assert ("timestamp" in each, each["delay"] >= 0, each["shared_length"]) == (
            False,
            True,
            answer.cached_tokens,
        )
        assert ("delay" in each.get("estimated", [])) is (mode == "duplex")
    assert all(set(each) <= {*first, "delay", "shared_length", "estimated"} for each in records)


def test_misses_add_up_and_name_a_planted_timestamp(pool):
    router, envoy, rules = pool.router, pool.envoys["buffered"], text(1500)
    before = router.metric("uncached_tokens_total")
    answers = converse(pool, envoy, 4)
    assert not [each for each in admin(router, "/misses")["findings"] if each["cause"] != "elsewhere"]
    for second in range(8):
        system = {"role": "system", "content": f"It is 09:15:0{second} in the secret garden. {rules}"}
        body = chat() | {"messages": [system, {"role": "user", "content": text(30)}]}
        headers = {"x-llm-d-inference-fairness-id": "bot", "x-request-id": f"r{second}"}
        answers.append(send(envoy, body, headers=headers))
    assert router.metric("uncached_tokens_total") - before == pytest.approx(uncached(answers), abs=8 * 16)
    misses = admin(router, "/misses")
    (finding,) = (each for each in misses["findings"] if each["cause"] == "diverged")
    assert (finding["tenant"], finding["part"], finding["request_ids"]) == (
        "bot",
        "the system message",
        ["r5", "r6", "r7"],
    )
    assert finding["near_token"] < 32
    assert router.metric("uncached_tokens_total", tenant="bot", cause="diverged") == finding["wasted_tokens"]
    assert "secret" not in json.dumps(misses)
    assert "people" not in router.metrics()


def test_a_burst_on_a_new_prefix_does_not_read_as_no_hits(pool):
    before, start = pool.router.metric("expected_tokens_total"), text(2000)
    with ThreadPoolExecutor(6) as threads:
        answers = list(
            threads.map(lambda _: send(pool.envoys["buffered"], chat(f"{start} {text(9)}")), range(6))
        )
    actual = sum(each.cached_tokens for each in answers)
    assert pool.router.metric("expected_tokens_total") - before == pytest.approx(actual, rel=0.25)


def test_a_canary_gets_its_share_of_traffic_with_a_shared_prompt(pool):
    listed = [{"address": each.address} for each in pool.fakes]
    reload(pool.router, endpoints=[listed[0] | {"weight": 0.2}, *listed[1:]])
    eventually(lambda: pool.router.status()[pool.fakes[0].address]["weight"] == 0.2)
    for start in ("", text(400)):
        served = Counter(
            send(pool.envoys["buffered"], chat(f"{start} {text(40)}")).endpoint for _ in range(110)
        )
        assert 2 <= served[pool.fakes[0].address] <= 14
    assert pool.router.status()[pool.fakes[0].address]["blocks"]
    reload(pool.router, endpoints=listed)


def test_models_and_ejection_reload(pool):
    router, envoy, sick = pool.router, pool.envoys["buffered"], pool.fakes[0]
    models, body = router.settings["models"], chat(f"odd {text()}")
    send(sick, body)
    cached = eventually(lambda: predicted(router, sick, body))
    # If the probes showed a difference, the engines would soon tokenize for us, and the hit would be back.
    template = "{{ 'x' if messages[0].content.startswith('odd ') }}" + CHAT_TEMPLATE
    reload(router, models=[models[0] | {"chat_template": template}])
    assert predicted(router, sick, body) == 0
    reload(router, "failed", models=[models[0] | {"tokenizer": str(pool.stack.folder)}])
    assert "the models stay as they are" in router.log()
    assert any("the models stay as they are" in each for each in admin(router, "/status")["problems"])
    assert router.metric("config_last_reload_successful") == 0
    reload(router, models=models)
    assert router.metric("config_last_reload_successful") == 1
    assert predicted(router, sick, body) == cached

    send(sick, {}, "/fake/fault?kind=status&status=500")
    eventually(lambda: send(envoy, body) and router.metric("endpoint_ejected"))
    reload(router, ejection=False, queue=router.settings["queue"] | {"enabled": False})
    eventually(lambda: send(envoy, body).endpoint == sick.address)
    assert "only at a restart" not in router.log()
    send(sick, {}, "/fake/fault?kind=none")


@pytest.mark.parametrize("is_shadow", [True, False], ids=["shadow", "routing"])
def test_status_and_explain_show_the_speed_once_it_is_learned(is_shadow):
    with Stack() as stack:
        [fake] = stack.start_fakes(1, prefill_rate=2000, step_s=0.02)
        router = stack.start_router([fake], shadow=is_shadow)
        envoy = stack.start_envoy(router)
        assert not router.status()[fake.address]["is_speed_measured"]

        def is_measured():
            assert send(envoy, chat(text(1000), max_tokens=10)).status == 200
            return router.status()[fake.address]["is_speed_measured"]

        eventually(is_measured)
        # A busy machine can only make the engine slower than it was set to be. The guess is 18,800.
        assert 0 < router.status()[fake.address]["prefill_rate"] < 6000
        [row] = router.explain(chat(text(1000)))["endpoints"]
        assert row["is_speed_measured"] and row["predicted_ttft_seconds"] > 0.05
