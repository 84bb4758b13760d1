"""Follows the config file's endpoint list while the router runs."""

import asyncio
from pathlib import Path

from extproc.config.file import ConfigSource, load_config, read_bytes
from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet
from extproc.errors import ConfigError
from extproc.logs import fields, log
from extproc.metrics import Metrics

_POLL_SECONDS = 0.25


async def follow(source: ConfigSource, running: Config, endpoint_set: EndpointSet, metrics: Metrics) -> None:
    # Polling the content also sees a ConfigMap's swapped link and an editor's rename.
    applied: bytes | str = source.data
    seen = applied
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        before, seen = seen, await asyncio.to_thread(_content_or_error, source.path)
        # A file that is being written may be valid and yet lack half its list, so it must hold still.
        if seen == applied or seen != before:
            continue
        applied = seen
        try:
            if isinstance(seen, str):
                raise ConfigError(seen)
            config = await asyncio.to_thread(load_config, source.path, source.flags, seen)
        except ConfigError as error:
            metrics.reloads.labels("failed").inc()
            log.error(f"the config file is broken, so the endpoints stay as they are: {error}")
            continue
        endpoint_set.set_listed(config.endpoints)
        metrics.reloads.labels("ok").inc()
        log.info("reloaded the endpoint list", extra=fields(endpoints=len(config.endpoints)))
        if others := [key for key, value in config if key != "endpoints" and value != getattr(running, key)]:
            log.warning("these settings change only at a restart", extra=fields(keys=",".join(others)))


def _content_or_error(path: Path) -> bytes | str:
    try:
        return read_bytes(path)
    except ConfigError as error:
        return str(error)
