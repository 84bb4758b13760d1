"""What only a client of plain HTTP/2 can see, or do."""

import asyncio
import gc
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import ngh2

from extproc import addresses
from extproc.proxy.nghttp2 import connection
from extproc.proxy.nghttp2.call import frame
from tests.extproc.proxy.ports import serve
from tests.waiting import until

REQUEST = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"x"), (b":path", b"/test/run")]


@asynccontextmanager
async def connected(run):
    """Yields a client with a call to `run` queued, and the two ends of its socket."""
    handler = grpc.method_handlers_generic_handler("test", {"run": grpc.stream_unary_rpc_method_handler(run)})
    async with serve(handler, transport="nghttp2") as (_, address):
        reader, writer = await asyncio.open_connection(*addresses.split(address))
        client = ngh2.Connection(ngh2.Role.CLIENT)
        client.initiate_connection()
        client.send_request(REQUEST)
        try:
            yield client, reader, writer
        finally:
            writer.close()


async def events_with(kind, client, reader, writer):
    """Returns the events of the first read that brings one of that kind."""
    while True:
        writer.write(client.data_to_send())
        client.receive_data(data := await reader.read(1 << 16))
        assert data
        if kind in map(type, events := client.events()):
            return events


async def test_the_last_message_and_the_status_come_together():
    async def run(_, stream):
        return await stream.read()

    async with connected(run) as (client, *socket):
        client.send_data(1, frame(b"last"))
        *_, data, trailers = await events_with(ngh2.DataReceived, client, *socket)
    assert (data.data, trailers.headers) == (frame(b"last"), ((b"grpc-status", b"0"),))


async def test_the_answers_to_many_messages_of_one_read_leave_together(monkeypatch):
    async def run(_, stream):
        await stream.write(await stream.read())
        await stream.read()

    monkeypatch.setattr(connection, "_GATHER_SECONDS", 3600)
    async with connected(run) as (client, *socket):
        await events_with(ngh2.SettingsAcknowledged, client, *socket)
        (ours,) = (
            each for each in gc.get_objects() if type(each) is connection.Http2Connection and each.calls
        )
        streams = [1, *(client.send_request(REQUEST) for _ in range(20))]
        for stream_id in streams:
            client.send_data(stream_id, frame(b"%d" % stream_id))
        writes = []
        with monkeypatch.context() as patch:
            patch.setattr(ours, "_transport", SimpleNamespace(write=writes.append))
            ours.data_received(client.data_to_send())
            await until(lambda: writes)
        client.receive_data(writes[0])
    answers = {each.stream_id: each.data for each in client.events() if type(each) is ngh2.DataReceived}
    assert answers == {stream_id: frame(b"%d" % stream_id) for stream_id in streams}


async def test_a_peer_that_stops_answering_pings_loses_its_connection_and_calls(monkeypatch):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def run(_, stream):
        try:
            started.set()
            await stream.read()
        finally:
            cancelled.set()

    monkeypatch.setattr(connection, "KEEPALIVE_SECONDS", 3600)
    async with connected(run) as (client, reader, writer):
        writer.write(client.data_to_send())
        await started.wait()
        (ours,) = (
            each for each in gc.get_objects() if type(each) is connection.Http2Connection and each.calls
        )
        for _ in range(3):
            ours._ping()
            await events_with(ngh2.PingReceived, client, reader, writer)
            client.ping()
            await events_with(ngh2.PingAcknowledged, client, reader, writer)
        assert not cancelled.is_set()
        monkeypatch.setattr(connection, "KEEPALIVE_SECONDS", 0.01)
        ours._ping()
        await cancelled.wait()


async def test_a_client_that_speaks_no_http2_is_closed_and_logs_no_error(caplog):
    async with serve(transport="nghttp2") as (_, address):
        reader, writer = await asyncio.open_connection(*addresses.split(address))
        writer.write(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
        assert not (await reader.read()).startswith(b"HTTP")
        writer.close()
    assert caplog.text == ""
