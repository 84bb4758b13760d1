"""A gRPC port in the test's own process."""

from contextlib import asynccontextmanager

from extproc.config.schema import Config
from extproc.proxy.grpc_port import GrpcPort
from fleetsim.stack import free_port


@asynccontextmanager
async def serve(*handlers, **settings):
    settings = {"models": "tiny", "endpoints": [], "grpc": f"127.0.0.1:{free_port()}"} | settings
    port = GrpcPort(Config.model_validate(settings), list(handlers))
    await port.start()
    try:
        yield port, settings["grpc"]
    finally:
        await port.stop(0)
