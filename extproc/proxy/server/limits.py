"""The limits of the gRPC port, which hold on both transports."""

from typing import NamedTuple

from extproc.config.schema import Config

MAX_STREAMS = 100_000
WINDOW_BYTES = 256 << 10
"""How much a stream may send ahead of our reading. Those bytes are outside the budget for bodies."""
KEEPALIVE_SECONDS = 30
"""Pings find a proxy that has vanished, whose requests would otherwise count as load for ever."""
_LEASE_CONNECTION_SECONDS = 60


class PortLimits(NamedTuple):
    max_message_bytes: int
    connection_seconds: float | None
    """After this long a connection takes no new streams. Open ones are not cut."""


def limits_of(config: Config) -> PortLimits:
    return PortLimits(
        # There is room past our limit, so that a proxy with a larger one gets our 413 rather than an error.
        min(2 * config.max_body_bytes + (1 << 20), (1 << 31) - 1),
        # A connection through a Service stays with its pod when the Lease moves.
        _LEASE_CONNECTION_SECONDS if config.lease and config.lease.service else None,
    )
