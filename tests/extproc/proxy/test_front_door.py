"""`paths` and WebSockets, through real Envoy. The engine here answers every path, and notes what it saw."""

import asyncio
import json
import socket
import threading

import aiohttp
import pytest
from aiohttp import web

from extproc import addresses
from extproc.config.file import load_config
from extproc.errors import ConfigError
from extproc.pipeline.paths import INFERENCE_PATHS
from extproc.proxy.bootstrap import EnvoyOptions, bootstrap
from fleetsim.stack import free_port
from tests.e2e.clients import chat, ext_proc_of, send
from tests.stack import Stack
from tests.tools import ROOT
from tests.waiting import eventually

UPGRADE = {
    "connection": "Upgrade",
    "upgrade": "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


class AnswersEverything:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.seen = []

    async def handle(self, request):
        if "x-test" in request.headers:
            self.seen.append(request.raw_path)
        if request.path == "/v1/realtime" and "upgrade" in request.headers:
            websocket = web.WebSocketResponse()
            await websocket.prepare(request)
            async for message in websocket:
                await websocket.send_str(message.data.upper())
            return websocket
        return web.json_response({"data": [{"id": "tiny"}], "bytes": len(await request.read())})

    async def start(self):
        runner = web.ServerRunner(web.Server(self.handle))
        await runner.setup()
        await web.TCPSite(runner, *addresses.split(self.address)).start()
        return runner


@pytest.fixture(scope="module")
def engine():
    engine, loop = AnswersEverything(), asyncio.new_event_loop()
    runner = loop.run_until_complete(engine.start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield engine
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="module")
def stack(engine):
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="module")
def router(stack, engine):
    return stack.start_router([{"address": engine.address}])


@pytest.fixture(scope="module")
def envoy(stack, router):
    return stack.start_envoy(router)


def envoy_with(stack, router, paths):
    config = load_config(router.config_path, {"paths": paths})
    return stack.start_envoy_with(bootstrap(config, EnvoyOptions(f"127.0.0.1:{free_port()}")))


def reached(engine, envoy, path, body=None, headers=None):
    """The status, and the paths that the engine saw."""
    engine.seen.clear()
    return send(envoy, body, path, {"x-test": "1"} | (headers or {})).status, list(engine.seen)


@pytest.mark.parametrize(
    "path",
    [
        *(path for path in INFERENCE_PATHS if "*" not in path and path != "/health"),
        "/v1/chat/completions?api-version=1&next=/../metrics",
        "/v1/completions/",
        "/v1/responses/resp_01ab/cancel",
    ],
)
def test_an_inference_api_is_let_through(engine, envoy, path):
    assert reached(engine, envoy, path, chat()) == (200, [path])


@pytest.mark.parametrize("path", ["/v1/models", "/v1/responses/resp_01ab?stream=true"])
def test_a_get_of_models_or_of_a_stored_response_is_let_through(envoy, path):
    assert send(envoy, None, path).status == 200


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/invocations", "/metrics", "/kv_event_sources", "/sleep", "/reset_prefix_cache", "/tokenize"),
        *("/v1/load_lora_adapter", "/v1/chat/completions/render", "/v1/responses/render", "/v1/modelsx"),
        *("/METRICS", "/V1/chat/completions", "//metrics", "/metrics?/v1/models", "/metrics/v1/models"),
        *("/v1/../metrics", "/v1/responses/../../sleep", "/v1/responses/%2e%2e/%2E%2E/sleep"),
        *("/v1/responses/..%2f..%2fsleep", "/v1/responses/x%2F..%2F..%2F..%2Fsleep", "/v1%2fmodels"),
        *("/v1/responses/..%5c..%5csleep", "/v1/responses/..\\..\\sleep", "/v1/responses/..;/..;/sleep"),
        *("/v1/responses/%252e%252e/sleep", "/v1//responses/../../../sleep", "/v1/responses/%72ender"),
        "http://engine/metrics",
    ],
)
def test_any_other_path_gets_404_however_it_is_spelt(engine, envoy, path):
    for body, headers in ((None, None), (chat(), None), (None, UPGRADE)):
        assert reached(engine, envoy, path, body, headers) == (404, [])


def test_the_engine_gets_the_path_that_was_matched(engine, envoy):
    assert reached(engine, envoy, "/sleep/../v1//completions", chat()) == (200, ["/v1/completions"])


def test_a_refusal_is_an_openai_error_and_costs_the_router_nothing(envoy, router):
    before = router.metric("requests_total")
    refused = send(envoy, chat(), "/invocations")
    assert refused.headers.get_all("content-type") == ["application/json"]
    assert refused.json["error"]["code"] == "path_not_served"
    send(envoy, chat())
    assert router.metric("requests_total") == before + 1


def test_a_list_opens_its_entries_alone(stack, router, engine):
    long = "/" + "/".join(["segment"] * 30)
    envoy = envoy_with(stack, router, ["/v1/completions", "/a.b/*/c", "/files/**", long])
    for path in ("/v1/completions", "/a.b/1/c", "/files/1/2", long):
        assert reached(engine, envoy, path, chat()) == (200, [path])
    for path in ("/v1/chat/completions", "/v1/completions/render", "/axb/1/c", "/a.b/1/2/c", "/files"):
        assert reached(engine, envoy, path, chat()) == (404, [])


def test_a_list_can_add_to_the_inference_apis(stack, router, engine):
    envoy = envoy_with(stack, router, ["inference", "/tokenize", "/v1/responses/render"])
    paths = ("/v1/completions", "/tokenize", "/v1/responses/render", "/detokenize")
    assert [reached(engine, envoy, path, chat())[0] for path in paths] == [200, 200, 200, 404]


def test_an_open_door_passes_every_path_as_it_was_written(stack, router, engine):
    assert reached(engine, envoy_with(stack, router, "all"), "/a//../metrics") == (200, ["/a//../metrics"])


async def test_a_websocket_carries_messages_both_ways(envoy):
    async with aiohttp.ClientSession() as client, client.ws_connect(f"{envoy.url}/v1/realtime") as websocket:
        for word in ("one", "two"):
            await websocket.send_str(word)
            assert await websocket.receive_str(timeout=30) == word.upper()


def test_an_upgrade_header_alone_does_not_get_a_request_past_the_router(envoy, router):
    before = router.metric("requests_total")
    assert send(envoy, chat(), headers={"upgrade": "websocket"}).status == 200
    assert router.metric("requests_total") == before + 1


def test_an_upgrade_that_the_engine_declines_opens_no_tunnel(engine, envoy):
    engine.seen.clear()
    headers = "".join(f"{name}: {value}\r\n" for name, value in UPGRADE.items())
    first = f"GET /v1/completions HTTP/1.1\r\nhost: a\r\nx-test: 1\r\n{headers}\r\n"
    with socket.create_connection(addresses.split(envoy.address), 30) as connection:
        connection.sendall(f"{first}GET /metrics HTTP/1.1\r\nhost: a\r\nx-test: 1\r\n\r\n".encode())
        while connection.recv(65536):
            pass
    assert engine.seen == ["/v1/completions"]


def test_behind_another_proxy_the_router_itself_refuses_other_paths(stack, router, engine):
    def as_a_gateway(document):
        manager, ext_proc = ext_proc_of(document)
        del ext_proc["grpc_service"]["initial_metadata"]
        routes = manager["route_config"]["virtual_hosts"][0]["routes"]
        routes[:] = [each for each in routes if "direct_response" not in each]

    gateway = stack.start_envoy(router, edit=as_a_gateway)
    eventually(lambda: reached(engine, gateway, "/invocations", chat()) == (404, []))
    for path in ("/sleep", "/team/v1/load_lora_adapter", "/v1/responses/render", "/sleep?/v1/models"):
        assert reached(engine, gateway, path, chat()) == (404, [])
    for path in ("/v1/completions", "/team/a/v1/completions?x=1"):
        assert reached(engine, gateway, path, chat()) == (200, [path])


def test_a_chat_may_come_as_http_1_0(envoy):
    body = json.dumps(chat()).encode()
    with socket.create_connection(addresses.split(envoy.address), 30) as connection:
        connection.sendall(
            b"POST /v1/chat/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )
        answer = connection.makefile("rb").read()
    assert answer.split()[1] == b"200" and answer.endswith(b'"bytes": %d}' % len(body))


@pytest.mark.parametrize(
    "paths", ["inferense", "v1/models", "/a, /b", "/v1/*s", "/a/../b", "/a//b", "/a?b", []]
)
def test_a_bad_entry_stops_start_up(paths):
    with pytest.raises(ConfigError, match="paths"):
        load_config(None, {"models": "tiny", "endpoints": "127.0.0.1:1", "paths": paths})


def test_the_docs_list_every_inference_path():
    page = (ROOT / "docs/envoy.md").read_text()
    assert [path for path in INFERENCE_PATHS if f"`{path}`" not in page] == []
