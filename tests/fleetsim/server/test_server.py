import asyncio
import contextlib
import hashlib
import random
import sys
from functools import partial

import aiohttp
import msgspec
import openai
import pytest
import zmq
import zmq.asyncio

from fleetsim.server import FakeSettings, fake_server
from fleetsim.tiny_model import words
from tests import waiting

TEXT = words(random.Random(1), 100)
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            return await stack.enter_async_context(fake_server(FakeSettings(**settings)))

        yield start


@pytest.fixture
def open_socket():
    context = zmq.asyncio.Context()
    sockets = []

    def open_socket(kind):
        sockets.append(context.socket(kind))
        if kind == zmq.SUB:
            sockets[-1].subscribe(b"")
        return sockets[-1]

    yield open_socket
    context.destroy(linger=0)


async def call(fake, path, body=None, method="POST", **options):
    async with aiohttp.request(method, f"http://{fake.address}{path}", json=body, **options) as response:
        is_json = response.content_type == "application/json"
        return response, await (response.json() if is_json else response.text())


async def complete(fake, prompt, headers=None, **body):
    _, reply = await call(
        fake, "/v1/completions", {"prompt": prompt, "max_tokens": 1, **body}, headers=headers
    )
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


until = partial(waiting.until, seconds=20)


async def subscribe(fake, open_socket):
    socket = open_socket(zmq.SUB)
    socket.connect(fake.events_address)
    await until(lambda: fake.stats()["subscribed"])
    return socket


async def next_batch(socket):
    topic, sequence, payload = await asyncio.wait_for(socket.recv_multipart(), 20)
    return topic, int.from_bytes(sequence, "big"), *msgspec.msgpack.decode(payload)[1:]


def client_of(fake):
    return openai.AsyncOpenAI(base_url=f"http://{fake.address}/v1", api_key="none", max_retries=0)


async def test_a_chat_is_the_same_streamed_and_its_answer_is_cached_for_the_next_turn(start):
    async with client_of(await start()) as client:
        first = await client.chat.completions.create(model="tiny", messages=CHAT, max_tokens=50)
        answer = first.choices[0].message.content
        assert (first.usage.completion_tokens, first.usage.prompt_tokens_details.cached_tokens) == (50, 0)

        stream = await client.chat.completions.create(
            model="tiny", messages=CHAT, max_tokens=50, stream=True, stream_options={"include_usage": True}
        )
        *chunks, last = [chunk async for chunk in stream]
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 50 + ["length"]
        assert last.usage.prompt_tokens_details.cached_tokens == (first.usage.prompt_tokens - 1) // 16 * 16

        messages = [*CHAT, {"role": "assistant", "content": answer}, {"role": "user", "content": "why"}]
        second = await client.chat.completions.create(model="tiny", messages=messages)
        assert second.usage.prompt_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 16 * 16


async def test_the_other_apis_report_usage_their_own_way(start):
    fake = await start()
    async with client_of(fake) as client:
        chat = await client.chat.completions.create(model="tiny", messages=CHAT)
        length = chat.usage.prompt_tokens
        hit = (length - 1) // 16 * 16
        response = await client.responses.create(model="tiny", input=TEXT)
        assert response.output_text == chat.choices[0].message.content
        events = [
            event async for event in await client.responses.create(model="tiny", input=TEXT, stream=True)
        ]
        assert events[-1].response.usage.input_tokens_details.cached_tokens == hit
        assert len((await client.embeddings.create(model="tiny", input=["a", "b"])).data) == 2
    _, message = await call(fake, "/v1/messages", {"model": "tiny", "messages": CHAT, "max_tokens": 2})
    assert (message["usage"]["input_tokens"], message["usage"]["cache_read_input_tokens"]) == (
        length - hit,
        hit,
    )
    assert (await call(fake, "/tokenize", {"messages": CHAT}))[1]["count"] == length


async def test_salts_and_adapters_separate_caches_and_aliases_do_not(start):
    fake = await start(aliases=("small",), adapters=("north",))
    prompt = list(range(40))
    variants = [{}, {"model": "north"}, {"cache_salt": "north"}, {"model": "small"}, {"model": "north"}]
    assert [await complete(fake, prompt, **variant) for variant in variants] == [0, 0, 0, 32, 32]
    assert await complete(fake, prompt, prompt_logprobs=0) == 0
    assert await complete(fake, [[7] * 40, [7] * 20]) == 16
    _, models = await call(fake, "/v1/models", method="GET")
    assert {card["id"]: card["parent"] for card in models["data"]} == {
        "tiny": None,
        "small": None,
        "north": "tiny",
    }


@pytest.mark.parametrize(
    ("path", "body", "key", "status"),
    [
        ("/v1/completions", b'{"prompt": "hello"}', "right", 200),
        ("/v1/completions", b'{"prompt": "hello"}', "wrong", 401),
        ("/v1/completions", b'{"prompt": "hello", "model": "absent"}', "right", 404),
        ("/v1/completions", b'{"prompt": "hello", "max_tokens": 100}', "right", 400),
        ("/v1/completions", b'{"prompt": 5}', "right", 400),
        ("/v1/chat/completions", b"\xff{", "right", 400),
        ("/elsewhere", b"x", "wrong", 404),
    ],
)
async def test_every_answer_says_who_got_which_bytes(start, path, body, key, status):
    fake = await start(api_key="right", max_model_len=64)
    response, _ = await call(fake, path, data=body, headers={"authorization": f"Bearer {key}"})
    assert response.status == status
    assert response.headers["x-fake-endpoint"] == fake.address
    assert response.headers["x-fake-body-sha256"] == hashlib.sha256(body).hexdigest()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_aborts_its_request(start, stream):
    fake = await start(step_s=0.01)
    body = {"prompt": TEXT, "max_tokens": 50_000, "stream": stream}
    request = asyncio.create_task(call(fake, "/v1/completions", body))
    await until(lambda: fake.stats()["running"] == 1)
    _, metrics = await call(fake, "/metrics", method="GET")
    assert 'vllm:num_requests_running{engine="0",model_name="tiny"} 1.0' in metrics
    assert (await call(fake, "/reset_prefix_cache"))[1] == {"success": False}
    request.cancel()
    await until(lambda: fake.stats()["running"] == 0)
    assert (await call(fake, "/reset_prefix_cache"))[1] == {"success": True}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("vllm", ("generation_tokens_total", "iteration_tokens_total_count", "request_success_total")),
        ("sglang", ("generation_tokens_total", "cuda_graph_passes_total", "num_requests_total")),
    ],
)
async def test_metrics_count_output_tokens_steps_and_finished_requests(start, kind, names):
    fake = await start(kind=kind)
    await call(fake, "/v1/completions", {"prompt": TEXT, "max_tokens": 7})
    lines = (await call(fake, "/metrics", method="GET"))[1].splitlines()
    series = [[line for line in lines if line.startswith(f"{kind}:{name}{{")] for name in names]
    assert [sum(float(line.split()[-1]) for line in each) for each in series] == [7, 7, 1]


async def test_events_have_vllms_fields(start, open_socket):
    fake = await start(num_blocks=4, topic="kv", adapters=("north",))
    socket = await subscribe(fake, open_socket)
    await complete(fake, list(range(33)), model="north", cache_salt="team")
    topic, sequence, [stored], rank = await next_batch(socket)
    hashes = stored.pop("block_hashes")
    assert (topic, sequence, rank) == (b"kv", 0, 0)
    assert stored == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": list(range(32)),
        "block_size": 16,
        "lora_id": 1,
        "medium": "GPU",
        "lora_name": "north",
        "extra_keys": [["north", "team"], ["north"]],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    await complete(fake, [5] * 33)
    _, _, [*removed, _], _ = await next_batch(socket)
    assert [(e["type"], *e["block_hashes"]) for e in removed] == [("BlockRemoved", h) for h in hashes[::-1]]


async def test_old_events_are_arrays_and_go_to_a_subscriber_that_binds(start, open_socket):
    socket = open_socket(zmq.SUB)
    port = socket.bind_to_random_port("tcp://127.0.0.1")
    fake = await start(array_events=True, byte_hashes=True, events_connect=f"tcp://127.0.0.1:{port}")
    batch = asyncio.create_task(next_batch(socket))
    await until(lambda: fake.stats()["subscribed"])
    await complete(fake, [5] * 17)
    _, _, [[kind, [block_hash], parent, tokens, size, *_]], _ = await batch
    assert (kind, len(block_hash), parent, tokens, size) == ("BlockStored", 32, None, [5] * 16, 16)


@pytest.mark.parametrize("old", [False, True])
async def test_dropped_batches_can_be_replayed_while_the_buffer_has_them(start, open_socket, old):
    fake = await start(replay_batches=2, old_replay_framing=old, topic="kv", event_delay_s=0.01)
    socket = await subscribe(fake, open_socket)
    await call(fake, "/fake/drop_events?batches=2")
    for token in range(3):
        await complete(fake, [token] * 17)
    assert (await next_batch(socket))[1] == 2
    dealer = open_socket(zmq.DEALER)
    dealer.connect(fake.replay_address)
    await dealer.send_multipart([b"", bytes(8)])
    replies = [await asyncio.wait_for(dealer.recv_multipart(), 20) for _ in range(3)]
    assert [frames[-2][-1] for frames in replies] == [1, 2, 255]
    assert replies[0][:-2] == ([b""] if old else [b"", b"kv"])


async def test_each_rank_has_its_own_cache_and_ports(start):
    fake = await start(ranks=2)
    hits = [await complete(fake, [5] * 17, {"X-data-parallel-rank": rank}) for rank in "101"]
    assert hits == [0, 0, 16]
    _, sources = await call(fake, "/kv_event_sources", method="GET")
    assert sources["1"]["endpoint"] == f"tcp://127.0.0.1:{fake.events_port + 1}"
    assert sources["1"]["replay_endpoint"] == f"tcp://127.0.0.1:{fake.replay_port + 1}"


async def test_a_restart_keeps_the_ports_and_loses_the_cache(start, open_socket):
    fake = await start()
    addresses = (fake.address, fake.events_address, fake.replay_address)
    await complete(fake, [5] * 17)
    await fake.stop()
    await fake.start()
    assert (fake.address, fake.events_address, fake.replay_address) == addresses
    socket = await subscribe(fake, open_socket)
    assert await complete(fake, [5] * 17) == 0
    assert (await next_batch(socket))[1] == 0


async def test_runs_as_a_process_until_terminated():
    flags = ["--model", "big", "--adapter", "north", "--no-replay", "--max-model-len", "99"]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "fleetsim.server", *flags, stdout=asyncio.subprocess.PIPE
    )
    try:
        address = (await process.stdout.readline()).split()[1].decode()
        async with aiohttp.request("GET", f"http://{address}/v1/models") as response:
            cards = (await response.json())["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("big", 99), ("north", None)]
    finally:
        process.terminate()
        assert await process.wait() == 0
