"""When the router steps aside, and what its gRPC health then says."""

import asyncio

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from extproc.config.schema import Config
from extproc.proxy.grpc_port import GrpcPort
from extproc.proxy.names import EXT_PROC_SERVICE
from extproc.proxy.server.backlog import Backlog
from fleetsim.stack import free_port

# name: (each stream's wait and the time at which it was taken, whether the router steps aside)
CASES = {
    "keeping up": ([(0.2, step / 100) for step in range(100)], False),
    "one stall": ([(0.8, step / 1000) for step in range(100)], False),
    "a small burst on a slow CPU": ([(0.8, step / 20) for step in range(20)], False),
    "two stalls far apart": ([(0.8, 0), (0.8, 5)], False),
    "swamped": ([(0.3, step / 100) for step in range(100)], True),
}


@pytest.mark.parametrize(("waits", "steps_aside"), CASES.values(), ids=CASES)
async def test_only_lasting_long_waits_pause_ext_proc_and_the_pod_stays_ready(transport, waits, steps_aside):
    config = Config(models="tiny", endpoints=[], grpc=f"127.0.0.1:{free_port()}", transport=transport)
    backlog = Backlog(config)
    port = GrpcPort(config, [backlog], backlog.address)
    await port.start()
    await port.set_ready(True)
    pauses = []

    async def set_paused(is_paused):
        pauses.append(is_paused)
        await port.set_paused(any(pauses))

    stepping = asyncio.create_task(backlog.step_aside_when_swamped(set_paused))
    for waited, now in waits:
        backlog.note_wait(waited, now)
    await asyncio.sleep(0.01)
    async with grpc.aio.insecure_channel(config.grpc) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        answers = [
            await check(health_pb2.HealthCheckRequest(service=name))
            for name in (EXT_PROC_SERVICE, "readiness")
        ]
    stepping.cancel()
    await backlog.close()
    await port.stop(0)
    assert [each.status == health_pb2.HealthCheckResponse.SERVING for each in answers] == [
        not steps_aside,
        True,
    ]
