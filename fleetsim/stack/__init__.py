"""Starts real Envoy, routers and fake vLLM servers as child processes."""

from fleetsim.stack.processes import (
    MODEL,
    Envoy,
    Fake,
    Process,
    RouterProcess,
    Stack,
    envoy_binary,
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
