"""The client for engines, against servers that answer in every way that HTTP allows, and in others."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from extproc.engines.calls import MAX_ANSWER_BYTES, EngineError, HttpClient
from fleetsim.stack import free_port

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@asynccontextmanager
async def serving(*answers):
    """Each connection gets these answers in turn, and is then closed. With None it hangs."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        try:
            for answer in answers:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(answer) if answer is not None else await reader.read()
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        writer.close()

    client = HttpClient()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        target = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield (lambda seconds=30, body=None: client.call(target, "/", {}, body, seconds)), connections
        await client.close()


@pytest.mark.parametrize(
    "answer",
    [
        OK,
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK,
    ],
)
async def test_each_framing_is_read(answer):
    async with serving(answer) as (call, _):
        assert [await call(), await call()] == [(200, b"ok")] * 2


async def test_a_connection_is_kept_and_one_that_closes_unanswered_is_replaced():
    async with serving(OK, OK, b"") as (call, connections):
        assert [await call() for _ in range(4)] == [(200, b"ok")] * 4
        assert len(connections) == 2


async def test_a_post_whose_connection_is_cut_is_not_sent_again():
    async with serving(OK, b"") as (call, connections):
        await call()
        with pytest.raises(EngineError) as caught:
            await call(body=b"{}")
        assert (caught.value.was_sent, len(connections)) == (True, 1)


async def test_a_refused_connection_has_sent_nothing():
    client = HttpClient()
    with pytest.raises(EngineError, match="cannot be reached") as caught:
        await client.call(f"127.0.0.1:{free_port()}", "/", {}, b"{}", 30)
    await client.close()
    assert not caught.value.was_sent


async def test_no_redirect_is_followed_and_no_proxy_used(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    async with serving(b"HTTP/1.1 307 Moved\r\nLocation: /b\r\nContent-Length: 0\r\n\r\n", OK) as (call, _):
        assert await call() == (307, b"")


@pytest.mark.parametrize("answer", [OK[:-1], OK[:20], b"\xff\0\0 not HTTP"])
async def test_a_broken_answer_is_an_error(answer):
    async with serving(answer) as (call, _):
        with pytest.raises(EngineError):
            await call()


async def test_an_answer_has_a_bound():
    async with serving(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(MAX_ANSWER_BYTES + 1)) as (call, _):
        with pytest.raises(EngineError, match="longer"):
            await call()


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_call_that_was_given_up_leaves_no_answer_for_the_next(is_cancelled):
    async with serving(OK, None) as (call, connections):
        await call()
        with pytest.raises(TimeoutError if is_cancelled else EngineError):
            await (asyncio.wait_for(call(), 0.05) if is_cancelled else call(0.05))
        assert (await call(), len(connections)) == ((200, b"ok"), 2)
