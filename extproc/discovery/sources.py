"""Starts the sources that feed an `EndpointSet`."""

from collections.abc import Callable, Coroutine
from typing import Any

from extproc.config.schema import Config, Rewrites
from extproc.discovery.endpoint_set import EndpointSet
from extproc.errors import ConfigError


async def open_sources(
    config: Config, endpoint_set: EndpointSet, set_rewrites: Callable[[Rewrites], None]
) -> list[Coroutine[Any, Any, None]]:
    """Returns coroutines that each run until they are cancelled."""
    if not (config.discovery and config.discovery.kubernetes):
        return [endpoint_set.run()]
    try:
        from extproc.discovery.kubernetes.watch import open_watch
    except ModuleNotFoundError:
        raise ConfigError("discovery.kubernetes needs an extra; install prefixroute[kubernetes]") from None
    watch = await open_watch(
        config.discovery.kubernetes,
        endpoint_set.set_pods,
        endpoint_set.count_kubernetes_error,
        needs_roles=config.disaggregation is not None,
        publish_rewrites=set_rewrites,
    )
    return [endpoint_set.run(), watch]
