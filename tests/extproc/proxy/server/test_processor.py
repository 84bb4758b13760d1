"""grpcio leaks each operation that is cancelled or fails, so a reset must meet none."""

import asyncio
from types import SimpleNamespace

import pytest

from extproc.discovery.endpoint_set import EndpointSpec
from extproc.proxy.messages import ProcessingRequest
from extproc.proxy.names import EXT_PROC_SERVICE
from extproc.proxy.protocol import BUFFERED, NOTHING
from extproc.proxy.server import processor
from extproc.proxy.server.backlog import Backlog
from extproc.proxy.server.grpc_stream import OpenStreams
from tests.extproc.proxy.test_exchange import STATUS, body, headers
from tests.extproc.rig import Rig
from tests.waiting import until

CALL = SimpleNamespace(
    method=f"/{EXT_PROC_SERVICE}/Process", invocation_metadata=(("x-envoy-internal", "true"),)
)


class Stream:
    """A request whose response is under way. Its last read ends with `end`."""

    def __init__(self):
        first = headers()
        first.MergeFrom(ProcessingRequest(protocol_config={"request_body_mode": BUFFERED}))
        self.messages = [each.SerializeToString() for each in (first, body(), STATUS)]
        self.end = None

    async def read(self):
        if self.messages:
            return self.messages.pop(0)
        self.end = asyncio.get_running_loop().create_future()
        return await self.end

    async def write(self, message):
        pass


@pytest.fixture
async def begin(tiny_model, monkeypatch):
    monkeypatch.setattr(processor, "_RESET_SECONDS", 3600)
    rig = Rig(tiny_model, [EndpointSpec("engine:1", None)], audit_share=0)
    backlog = Backlog(rig.config)
    served = processor.Processor(rig.config, rig.parts.steering, rig.metrics, OpenStreams(), backlog)

    async def begin():
        stream = Stream()
        task = asyncio.create_task(served.service(CALL).stream_unary(None, stream))
        await until(lambda: stream.end)
        return stream, task, rig.endpoints[0]

    yield begin
    await backlog.close()
    await rig.close()


async def reset(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_stream_that_the_proxy_closes_gets_its_status_at_once(begin):
    stream, task, _ = await begin()
    stream.end.set_result(None)
    assert await task is NOTHING


async def test_after_one_reset_no_read_is_cancelled_and_no_status_meets_a_reset(begin):
    await reset((await begin())[1])

    stream, task, endpoint = await begin()
    await reset(task)
    assert (stream.end.cancelled(), endpoint.open_requests) == (False, 0)
    stream.end.set_result(None)

    stream, task, endpoint = await begin()
    stream.end.set_result(None)
    await until(lambda: endpoint.open_requests == 0)
    await reset(task)
