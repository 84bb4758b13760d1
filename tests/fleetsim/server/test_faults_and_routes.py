import asyncio
import base64
import contextlib

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fleetsim.server import FakeSettings, FakeVllm
from tests import waiting

PROMPT = {"prompt": list(range(100)), "max_tokens": 2}
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 60_000, "stream": True}


class Server:
    def __init__(self, fake, session):
        self.fake, self.session = fake, session

    async def post(self, path, body=None):
        async with self.session.post(path, json=body) as response:
            return response.status, await response.json()

    async def open_stream(self, **body):
        return await self.session.post("/v1/completions", json=ENDLESS | body)

    async def samples(self, name=None):
        async with self.session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return [sample for family in families for sample in family.samples if name in (None, sample.name)]

    async def by_label(self, name, label):
        return {sample.labels[label]: sample.value for sample in await self.samples(name) if sample.value}

    async def until(self, name, count):
        await waiting.until(lambda: self.fake.stats()[name] == count, seconds=20)

    def openai(self):
        return openai.AsyncOpenAI(base_url=f"http://{self.fake.address}/v1", api_key="none", max_retries=0)


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            fake = await stack.enter_async_context(FakeVllm(FakeSettings(events=False, **settings)))
            return Server(
                fake, await stack.enter_async_context(aiohttp.ClientSession(f"http://{fake.address}"))
            )

        yield start


async def test_a_failing_engine_stays_healthy_and_counts_every_status_but_401(start):
    server = await start()
    for status in (500, 503, 401):
        await server.post(f"/fake/fault?kind=status&status={status}")
        assert (await server.post("/v1/completions", PROMPT))[0] == status
        assert (await server.session.get("/health")).status == 200
    await server.post("/fake/fault?kind=none")
    assert (await server.post("/v1/completions", PROMPT))[0] == 200
    assert (await server.post("/fake/fault?kind=sick"))[0] == 400

    labels = {"handler": "/v1/completions", "method": "POST"}
    assert [(sample.labels, sample.value) for sample in await server.samples("http_requests_total")] == [
        ({**labels, "status": "5xx"}, 2),
        ({**labels, "status": "2xx"}, 1),
    ]
    assert await server.by_label("vllm:request_success_total", "finished_reason") == {"length": 1}


async def test_a_hung_core_sends_headers_moves_no_counter_and_goes_on_afterwards(start):
    server = await start(step_s=0.01)
    running = await server.open_stream()
    await running.content.readline()
    await server.post("/fake/fault?kind=hung")
    before = [sample for sample in await server.samples() if sample.name.startswith("vllm:")]

    running.close()
    new = await server.open_stream(max_tokens=2)
    assert new.status == 200
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(new.content.readany(), 0.2)
    assert [sample for sample in await server.samples() if sample.name.startswith("vllm:")] == before

    await server.post("/fake/fault?kind=none")
    assert (await new.read()).endswith(b"[DONE]\n\n")
    await server.until("running", 0)


async def test_sleep_aborts_open_requests_empties_the_cache_and_holds_new_requests(start):
    server = await start(step_s=0.01)
    await server.post("/v1/completions", PROMPT)
    running = await server.open_stream()
    await running.content.readline()
    await server.post("/sleep")
    assert b'"finish_reason":"abort"' in await running.read()
    assert await server.by_label("vllm:engine_sleep_state", "sleep_state") == {"weights_offloaded": 1}

    held = asyncio.create_task(server.post("/v1/completions", PROMPT))
    assert not (await asyncio.wait([held], timeout=0.2))[0]
    await server.post("/wake_up")
    assert (await held)[1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert await server.by_label("vllm:engine_sleep_state", "sleep_state") == {"awake": 1}


async def test_a_paused_engine_refuses_a_stream_inside_a_200(start):
    server = await start()
    await server.post("/pause")
    assert (await server.post("/v1/completions", PROMPT))[0] == 503
    stream = await server.open_stream()
    assert (stream.status, (await stream.read())[:15]) == (200, b'data: {"error":')
    await server.post("/resume")
    assert (await server.post("/v1/completions", PROMPT))[0] == 200


async def test_a_full_queue_refuses_until_a_request_leaves(start):
    server = await start(max_num_queued_reqs=2, max_running=1, step_s=0.01)
    streams = [await server.open_stream() for _ in range(3)]
    assert [stream.status for stream in streams] == [200, 200, 503]
    assert await server.by_label("vllm:admission_rejections_total", "reason") == {"max_num_queued_reqs": 1}
    streams[1].close()
    await server.until("waiting", 0)
    assert (await server.open_stream()).status == 200


async def test_an_adapter_is_listed_after_its_first_use_and_waits_for_a_slot(start):
    server = await start(adapters=("a", "b"), adapters_on_demand=True, max_loras=1, step_s=0.01)

    async def listed():
        return [card["id"] for card in (await (await server.session.get("/v1/models")).json())["data"]]

    async def in_use():
        newest = max(await server.samples("vllm:lora_requests_info"), key=lambda sample: sample.value)
        return newest.labels["running_lora_adapters"]

    assert await listed() == ["tiny"]
    first = await server.open_stream(model="a")
    assert (await listed(), await in_use()) == (["tiny", "a"], "a")
    second = await server.open_stream(model="b", max_tokens=2)
    await server.until("waiting", 1)
    assert await in_use() == "a,b"
    for model in ("a", "tiny"):
        assert (await server.post("/v1/completions", {**PROMPT, "model": model}))[0] == 200
    first.close()
    assert (await second.read()).endswith(b"[DONE]\n\n")
    assert (server.fake.stats()["waited_for_slot"], await in_use()) == (1, "")


async def test_a_stored_response_is_continued_retrieved_and_cancelled(start):
    server = await start(responses_store=True, step_s=0.001)
    async with server.openai() as client:
        create = client.responses.create
        first = await create(model="tiny", input="why " * 50, extra_body={"request_id": "mine"})
        assert (await client.responses.retrieve("mine")).output_text == first.output_text
        second = await create(model="tiny", input="how", previous_response_id=first.id)
        assert second.usage.input_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 16 * 16
        with pytest.raises(openai.BadRequestError):
            await client.responses.cancel(second.id)

        unstored = await create(model="tiny", input="how", store=False)
        with pytest.raises(openai.NotFoundError):
            await create(model="tiny", input="how", previous_response_id=unstored.id)

        slow = await create(model="tiny", input="how", background=True, max_output_tokens=60_000)
        await server.until("running", 1)
        assert (slow.status, (await client.responses.cancel(slow.id)).status) == ("queued", "cancelled")
        await server.until("running", 0)


async def test_audio_arrives_as_an_upload_or_over_a_websocket(start):
    server = await start()
    async with server.openai() as client:
        transcribe = client.audio.transcriptions.create
        assert (await transcribe(model="tiny", file=("a.wav", bytes(500)))).text == "500 bytes of audio"
        with pytest.raises(openai.NotFoundError):
            await transcribe(model="other", file=("a.wav", bytes(500)))
    async with server.session.ws_connect("/v1/realtime") as socket:
        assert (await socket.receive_json())["type"] == "session.created"
        await socket.send_json({"type": "session.update", "model": "tiny"})
        await socket.send_json(
            {"type": "input_audio_buffer.append", "audio": base64.b64encode(b"ab").decode()}
        )
        await socket.send_json({"type": "input_audio_buffer.commit", "final": True})
        assert (await socket.receive_json())["delta"] == "2 bytes of audio"


async def test_the_render_routes_need_their_setting(start):
    chat = {"messages": [{"role": "user", "content": "why"}]}
    assert (await (await start()).post("/v1/chat/completions/render", chat))[0] == 403
    server = await start(enable_scale_out=True)
    tokens = (await server.post("/tokenize", chat))[1]["tokens"]
    assert (await server.post("/v1/chat/completions/render", chat))[1]["token_ids"] == tokens
    rendered = (await server.post("/v1/completions/render", {"prompt": [[1, 2], [3]]}))[1]
    assert [each["token_ids"] for each in rendered] == [[1, 2], [3]]


async def test_the_queue_limit_can_be_lowered_at_run_time(start):
    server = await start(step_s=0.01)
    await server.post("/fake/fault?kind=full")
    streams = [await server.open_stream() for _ in range(2)]
    await server.post("/fake/fault?kind=none")
    assert [stream.status for stream in (*streams, await server.open_stream())] == [200, 503, 200]


async def test_a_header_shortens_the_prompt_that_is_read(start):
    server = await start()
    short = (await server.post("/v1/completions", {"prompt": "why why"}))[1]
    headers = {"x-fake-prompt-characters": "7"}
    long = await server.session.post("/v1/completions", json={"prompt": "why " * 1000}, headers=headers)
    assert (await long.json())["usage"]["prompt_tokens"] == short["usage"]["prompt_tokens"]
