"""Starts real Envoy, routers and fake vLLM servers as child processes."""

from extproc.children import envoy_binary
from fleetsim.stack.processes import (
    MODEL,
    Envoy,
    Fake,
    Process,
    RouterProcess,
    Stack,
    fetch,
    free_port,
    full_duplex,
    plain_envoy,
)

__all__ = [
    "MODEL",
    "Envoy",
    "Fake",
    "Process",
    "RouterProcess",
    "Stack",
    "envoy_binary",
    "fetch",
    "free_port",
    "full_duplex",
    "plain_envoy",
]
