"""The floor: the router's gRPC port, with a processor that answers constants and decodes nothing."""

import asyncio
import sys
from pathlib import Path
from typing import Any

import grpc
import uvloop

from extproc.config.file import load_config
from extproc.fleet.fleet import Members
from extproc.pipeline.request import Summary
from extproc.proxy import protocol
from extproc.proxy.grpc_port import GrpcPort
from extproc.proxy.names import EXT_PROC_SERVICE
from extproc.proxy.xds import EndpointDiscovery


async def serve(config_path: Path) -> None:
    config = load_config(config_path)
    targets = [endpoint.address for endpoint in config.endpoints]
    # The last endpoint, so that the benchmark can tell this pick from Envoy's own.
    pick = protocol.destination("request_body", ",".join(targets[:-4:-1]))
    pick += protocol.SCREENED + protocol.decision(Summary(targets[-1], 0, "scored"))
    pass_headers = protocol.go_on("response_headers")

    async def process(_: object, context: Any) -> bytes:
        await context.read()
        await context.write(protocol.AWAIT_BODY)
        await context.read()
        await context.write(pick)
        await context.read()
        return pass_headers

    method = grpc.stream_unary_rpc_method_handler(process)
    # With no endpoint list Envoy would ask again several times a second, at the floor's cost.
    complete = asyncio.Event()
    complete.set()
    discovery = EndpointDiscovery(complete)
    discovery.set_members(Members(targets, frozenset(), frozenset(targets)))
    handler = grpc.method_handlers_generic_handler(EXT_PROC_SERVICE, {"Process": method})
    port = GrpcPort(config, [handler, discovery.handler()])
    await port.start()
    await port.set_ready(True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(Path(sys.argv[1])))
