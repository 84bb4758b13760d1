"""Starts the sources that feed a roster."""

from collections.abc import Coroutine
from typing import Any

from extproc.config import Config
from extproc.errors import ConfigError
from extproc.roster import Roster


async def open_sources(config: Config, roster: Roster) -> list[Coroutine[Any, Any, None]]:
    """Each runs until it is cancelled."""
    if not (config.discovery and config.discovery.kubernetes):
        return [roster.run()]
    try:
        from extproc.kubernetes import open_watch
    except ModuleNotFoundError:
        raise ConfigError("discovery.kubernetes needs an extra; install prefixroute[kubernetes]") from None
    watch = await open_watch(config.discovery.kubernetes, roster.set_pods, roster.count_kubernetes_error)
    return [roster.run(), watch]
