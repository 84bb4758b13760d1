"""What a gRPC client may rely on, whichever transport serves it."""

import asyncio
import random
from contextlib import asynccontextmanager
from functools import partial

import grpc
import pytest

from extproc.config.schema import Config
from extproc.errors import ConfigError
from extproc.proxy.grpc_port import GrpcPort
from extproc.proxy.server import transports
from extproc.proxy.server.grpc_stream import MessageReader, read_message
from extproc.proxy.server.limits import PortLimits
from tests.extproc.proxy.ports import serve

PIECE = bytes(64_000)
Code = grpc.StatusCode


async def echo(_, stream):
    while (message := await read_message(stream)) is not None:
        await stream.write(message)


@asynccontextmanager
async def calling(transport, *options, max_body_bytes=4 << 20, **methods):
    """Serves those methods. Yields the port, and a function that opens a call to one of them."""
    handlers = {name: grpc.stream_stream_rpc_method_handler(run) for name, run in methods.items()}
    handler = grpc.method_handlers_generic_handler("test", handlers)
    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0), *options]
    async with (
        serve(handler, transport=transport, max_body_bytes=max_body_bytes) as (port, address),
        grpc.aio.insecure_channel(address, options) as channel,
    ):
        yield port, lambda name: channel.stream_stream(f"/test/{name}")()


@pytest.fixture
def calls(transport):
    return partial(calling, transport)


async def test_messages_of_any_size_come_back_whole_on_streams_that_overlap(calls):
    async def converse(seed):
        rng, call = random.Random(seed), open_call("echo")
        for size in rng.sample([0, 1, 16_379, 16_384, 70_000, 300_000, 3 << 20], 7):
            message = rng.randbytes(size)
            await call.write(message)
            assert await call.read() == message
        await call.done_writing()
        return await call.code()

    async with calls(echo=echo) as (_, open_call):
        assert await asyncio.gather(*map(converse, range(4))) == [Code.OK] * 4


async def test_a_message_past_the_limit_or_an_unknown_method_ends_only_its_own_call(calls):
    async def read(_, stream):
        await stream.read()

    async with calls(max_body_bytes=1024, echo=echo, read=read) as (_, open_call):
        kept, large = open_call("echo"), open_call("read")
        await asyncio.gather(large.write(bytes(2 << 20)), return_exceptions=True)
        assert (await large.code(), await open_call("none").code()) == (
            Code.RESOURCE_EXHAUSTED,
            Code.UNIMPLEMENTED,
        )
        await kept.write(b"a")
        assert await kept.read() == b"a"


async def test_a_read_ahead_ends_with_its_call_and_is_not_cancelled_on_grpcio(calls, transport):
    """grpcio never frees what it had allocated for a cancelled read."""
    reads = []

    async def leave(_, stream):
        reader = MessageReader(stream)
        reads.append(reader.read_ahead())
        await stream.write(b"last")
        await asyncio.sleep(0)

    async with calls(leave=leave) as (_, open_call):
        call = open_call("leave")
        assert (await call.read(), await call.code()) == (b"last", Code.OK)
        (read,), _ = await asyncio.wait(reads, timeout=10)
        assert read.cancelled() == (transport == "nghttp2")


async def test_an_abort_gives_its_code_and_words_after_the_messages_before_it(calls):
    async def refuse(_, stream):
        await stream.write(b"first")
        await stream.abort(Code.UNAVAILABLE, "100% gone\n")

    async with calls(refuse=refuse) as (_, open_call):
        call = open_call("refuse")
        assert await call.read() == b"first"
        assert (await call.code(), await call.details()) == (Code.UNAVAILABLE, "100% gone\n")


@pytest.mark.parametrize("writer", ["client", "server"])
async def test_a_side_that_does_not_read_holds_up_the_writer_and_no_other_stream(calls, writer):
    written, may_read, pieces = 0, asyncio.Event(), 200

    async def write(stream):
        nonlocal written
        for _ in range(pieces):
            await stream.write(PIECE)
            written += 1

    async def read(stream):
        await may_read.wait()
        assert [await stream.read() for _ in range(pieces)] == [PIECE] * pieces

    theirs, ours = (read, write) if writer == "client" else (write, read)

    async def method(_, stream):
        await theirs(stream)

    async with calls(echo=echo, method=method) as (_, open_call):
        held, other = open_call("method"), open_call("echo")
        task = asyncio.create_task(ours(held))
        for _ in range(2 * pieces):
            await other.write(b"a")
            assert await other.read() == b"a"
        assert 0 < written < 40
        may_read.set()
        await task
        assert (await held.code(), written) == (Code.OK, pieces)


async def test_a_client_that_leaves_cancels_its_handler_however_often_it_does(calls):
    cancelled = asyncio.Semaphore(0)

    async def wait(_, stream):
        try:
            await stream.write(b"")
            await asyncio.Event().wait()
        finally:
            cancelled.release()

    async def leave():
        call = open_call("wait")
        await call.read()
        call.cancel()
        await cancelled.acquire()

    async with calls(echo=echo, wait=wait) as (_, open_call):
        kept = open_call("echo")
        # By default libnghttp2 closes a connection after 1,000 resets.
        for _ in range(30):
            await asyncio.gather(*(leave() for _ in range(50)))
        await kept.write(b"a")
        assert await kept.read() == b"a"


async def test_a_stopping_port_serves_its_open_streams_for_the_grace_time(calls):
    async with calls(echo=echo) as (port, open_call):
        call = open_call("echo")
        await call.write(b"a")
        await call.read()
        stopped = asyncio.create_task(port.stop(60))
        while await open_call("none").code() is Code.UNIMPLEMENTED:
            pass
        await call.write(b"b")
        assert (await call.read(), stopped.done()) == (b"b", False)
        await call.done_writing()
        await stopped
        assert await call.code() is Code.OK


async def test_an_old_connection_takes_no_new_streams_and_keeps_its_open_ones(calls, monkeypatch):
    async def peer(_, stream):
        await stream.write(stream.peer().encode())

    monkeypatch.setattr(transports, "limits_of", lambda _: PortLimits(1 << 20, connection_seconds=0.5))
    async with calls(echo=echo, peer=peer) as (_, open_call):
        kept, first = open_call("echo"), await open_call("peer").read()
        while await open_call("peer").read() == first:
            await asyncio.sleep(0.05)
        await asyncio.sleep(1.2)
        await kept.write(b"a")
        assert await kept.read() == b"a"


async def test_a_port_in_use_names_its_key(transport):
    async with serve(transport=transport) as (_, address):
        with pytest.raises(ConfigError, match=f"grpc: cannot listen on {address}"):
            GrpcPort(Config(models="tiny", endpoints=[], grpc=address, transport=transport), [])


def test_a_missing_extra_names_the_fix(monkeypatch):
    monkeypatch.setattr(transports, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"install prefixroute\[nghttp2\]"):
        GrpcPort(Config(models="tiny", endpoints=[], transport="nghttp2"), [])
