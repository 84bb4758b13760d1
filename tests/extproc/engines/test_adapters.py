"""The adapters for SGLang and other engines. SGLang's reads the answers of a real server."""

import json
import re

import pytest

from extproc.engines.adapter import EventSource, RankWork, ServedName
from extproc.engines.calls import EngineCalls, EngineError
from extproc.engines.choice import AdapterChoice
from extproc.engines.others import LlamaCppEngine, TensorRtEngine
from extproc.engines.sglang.engine import SglangEngine
from extproc.engines.vllm.engine import VllmEngine
from tests.recordings import SGLANG_FOLDER, records

ANSWERS = records("answers", SGLANG_FOLDER)
ROUTES = {each["path"]: each["answer"] for each in ANSWERS if each["status"] == 200 and not each["body"]}
TARGET = "10.0.0.1:30000"


class Recorded:
    """Stands in for the HTTP client."""

    def __init__(self, routes):
        self._routes = routes

    async def call(self, target, path, *_):
        answer = self._routes.get(path.partition("?")[0])
        return (404, b"") if answer is None else (200, answer.encode())


def calls(routes):
    return EngineCalls(Recorded(routes))


def sglang(without=(), **info):
    routes = ROUTES | ({"/server_info": json.dumps(info)} if info else {})
    return SglangEngine(calls({path: answer for path, answer in routes.items() if path not in without}))


def usage_in(adapter, answer):
    reader = adapter.usage_reader()
    reader.feed(answer.encode())
    return reader.usage()


async def test_a_real_model_list_tells_the_kind_and_how_to_name_an_adapter():
    choice = AdapterChoice(calls(ROUTES), None)
    names = await choice.first().names(TARGET)
    adapter = choice.for_names(names, choice.first())
    base = names[0].id
    assert adapter.kind == "sglang"
    assert set(map(adapter.request_name, names)) == {base, f"{base}:north", f"{base}:south"}


@pytest.mark.parametrize(
    ("owner", "stated", "kind"),
    [
        (None, None, "vllm"),
        ("vllm-frontend-rs", None, "vllm"),
        ("acme", None, "other"),
        ("acme", "sglang", "sglang"),
        ("sglang", "vllm", "vllm"),
    ],
)
def test_the_config_counts_for_more_than_the_owner(owner, stated, kind):
    choice = AdapterChoice(calls({}), stated)
    assert choice.for_names([ServedName("tiny", owned_by=owner)], choice.first()).kind == kind


async def test_a_real_servers_sockets_and_version():
    adapter, told = sglang(), json.loads(ROUTES["/server_info"])
    flag = json.loads(told["kv_events_config"])
    assert await adapter.event_sources(TARGET) == {0: EventSource(flag["endpoint"], flag["replay_endpoint"])}
    assert (await adapter.version(TARGET), adapter.reports_hits) == (told["version"], True)


async def test_a_release_that_shows_only_the_flag_has_a_socket_for_each_rank():
    flag = {"publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5857"}
    sources = await sglang(kv_events_config=json.dumps(flag), dp_size=2).event_sources(TARGET)
    assert sources[1] == EventSource("tcp://0.0.0.0:5558", "tcp://0.0.0.0:5858")
    assert await sglang(kv_events_config='{"endpoint": "tcp://*:5557"}').event_sources(TARGET) == {}


@pytest.mark.parametrize("flag", ["{", '{"publisher": "zmq", "endpoint": "ipc:///a"}'])
async def test_sockets_that_cannot_be_used_are_an_error(flag):
    with pytest.raises(EngineError, match="cannot use"):
        await sglang(kv_events_config=flag, dp_size=2).event_sources(TARGET)


async def test_the_load_comes_from_either_route():
    (load,) = json.loads(ROUTES["/v1/loads"])["loads"]
    both, only_loads, only_metrics = [
        await sglang(without).metrics(TARGET) for without in ((), ["/metrics"], ["/v1/loads"])
    ]
    for metrics in (both, only_loads, only_metrics):
        assert metrics.reports[0].kv_capacity_tokens == load["max_total_num_tokens"]
    assert both.work == {0: RankWork(load["total_prefill_uncached_tokens"], load["total_received_reqs"])}
    # The two routes count the same work in their own ways.
    assert both.totals.prompt_tokens - both.totals.cached_tokens == load["total_prefill_uncached_tokens"]
    assert (both.block_size, both.totals, only_loads.totals) == (1, only_metrics.totals, None)
    with pytest.raises(EngineError):
        await sglang(["/metrics", "/v1/loads"]).metrics(TARGET)


@pytest.mark.parametrize(
    "path", ["/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
)
def test_the_usage_of_a_repeated_prompt_whole_and_streamed(path):
    _, whole, streamed, *_ = (each["answer"] for each in ANSWERS if each["path"] == path)
    prompt_tokens = 10 if path in ("/generate", "/v1/completions") else 40
    assert usage_in(sglang(), whole) == usage_in(sglang(), streamed) == (prompt_tokens, prompt_tokens - 1)


def test_without_server_info_a_reported_hit_tells_that_no_count_means_none():
    adapter, answers = sglang(["/server_info"]), {each["path"]: each["answer"] for each in ANSWERS[::-1]}
    no_count = re.sub(r'(prompt_tokens_details":)\{.*?\}', r"\1null", answers["/v1/completions"])
    for reports_without_the_flag in ("/generate", "/v1/responses"):
        assert usage_in(adapter, answers[reports_without_the_flag])
    assert usage_in(adapter, no_count) is None
    assert usage_in(adapter, answers["/v1/completions"])
    assert usage_in(adapter, no_count) == (10, 0)


async def test_the_order_of_priorities_follows_the_servers_flag():
    adapter = sglang(schedule_low_priority_values_first=True)
    assert adapter.priority(None, 3) == 3
    await adapter.event_sources(TARGET)
    assert adapter.priority(None, 3) == -3


async def vllm_of(version):
    engine = VllmEngine(calls({"/version": version and json.dumps({"version": version})}))
    await engine.learn_release(TARGET, True)
    return engine


@pytest.mark.parametrize(
    ("version", "pairs"),
    [("0.36.0", True), ("0.36.1", False), ("0.35.0", False), ("dev", True), (None, True)],
)
async def test_vllm_pairs_unless_the_versions_are_known_to_differ(version, pairs):
    one, other = await vllm_of("0.36.0"), await vllm_of(version)
    assert one.accepts(other) == other.accepts(one) == pairs
    assert not other.accepts(sglang()) and not sglang().accepts(other)


async def test_the_version_is_asked_again_after_a_restart():
    routes = {"/version": '{"version": "0.35.0"}'}
    engine = VllmEngine(calls(routes))
    assert await engine.learn_release(TARGET, False)
    routes["/version"] = '{"version": "0.36.0"}'
    assert not await engine.learn_release(TARGET, False)
    assert await engine.learn_release(TARGET, True)
    assert engine.release == "0.36.0"


async def test_the_load_of_llama_cpp():
    text = "llamacpp:n_decode_total 77\nllamacpp:requests_processing 2\nllamacpp:requests_deferred 3\n"
    metrics = await LlamaCppEngine(calls({"/metrics": text})).metrics(TARGET)
    assert (metrics.reports[0].running, metrics.reports[0].waiting, metrics.progress) == (2, 3, {0: 77})


async def test_the_load_of_tensorrt_llm():
    values = {"num_requests_running": 2, "kv_cache_max_blocks": 100, "kv_cache_tokens_per_block": 32}
    text = "".join(f'trtllm_{name}{{model_name="m"}} {value}\n' for name, value in values.items())
    (report,) = (await TensorRtEngine(calls({"/prometheus/metrics": text})).metrics(TARGET)).reports.values()
    assert (report.running, report.waiting, report.kv_capacity_tokens) == (2, 0, 3200)
