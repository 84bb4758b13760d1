"""Follows the config file and the key file while the router runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from extproc.config.event_ports import check_event_ports
from extproc.config.file import ConfigSource, api_keys, read_bytes
from extproc.config.schema import Config
from extproc.errors import ConfigError
from extproc.fleet.fleet import Fleet, load_models
from extproc.logs import fields, log
from extproc.metrics import Metrics
from extproc.threads import in_thread

_T = TypeVar("_T")
_POLL_SECONDS = 0.25
_RELOADED = {
    **dict.fromkeys(
        ("endpoints", "models", "rewrites", "shadow", "ejection", "api_key", "api_key_file"), True
    ),
    "send_token_ids": True,
    "queue": {"enabled", "max_wait_seconds", "max_requests", "max_bytes", "overflow"},
}


async def changes(read: Callable[[], _T], applied: _T) -> AsyncIterator[_T | str]:
    """Gives each new result of `read`, or the message of its error.

    Polling the content also sees an editor's rename, and the swapped link of a ConfigMap or a Secret.
    """
    given: _T | str = applied
    seen = given
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        before = seen
        try:
            seen = await asyncio.to_thread(read)
        except ConfigError as error:
            seen = str(error)
        # A file that is being written may be valid and yet lack half its list, so it must hold still.
        if seen == before and seen != given:
            yield (given := seen)


async def follow(
    source: ConfigSource, running: Config, apply: Callable[[Config], None], fleet: Fleet, metrics: Metrics
) -> None:
    """`apply` takes all that reloads, but for the keys and the models."""
    loaded, key_file = running.models, running.api_key_file

    def read() -> tuple[bytes, bytes | None]:
        with suppress(ConfigError):  # `api_keys` reports it, if the config still names this file.
            return source.read(), read_bytes(Path(key_file)) if key_file else None
        return source.read(), None

    async def reload(seen: tuple[bytes, object] | str) -> None:
        nonlocal loaded, key_file
        kept = "the settings stay as they are"
        try:
            if isinstance(seen, str):
                raise ConfigError(seen)
            config = await in_thread(_load, source, seen[0], running)
            key_file = config.api_key_file
            fleet.connections.set_keys(await in_thread(api_keys, config))
            # A tokenizer takes seconds to load, and a switch must not wait for that.
            apply(config)
            if config.models != loaded:
                kept = "the models stay as they are"
                fleet.set_models(await in_thread(load_models, config, list(fleet.models.values())))
                loaded = config.models
        # Whatever a file provokes, the router must go on.
        except Exception as error:
            metrics.reloads.labels("failed").inc()
            is_expected = isinstance(error, ConfigError)
            cause = error if is_expected else "it could not be loaded"
            fleet.reload_error = f"the config file is broken, so {kept}: {cause}"
            log.error(fleet.reload_error, exc_info=not is_expected)
            return
        fleet.reload_error = None
        metrics.reloads.labels("ok").inc()
        log.info("reloaded the config", extra=fields(endpoints=len(config.endpoints), shadow=config.shadow))
        if others := needing_a_restart(running, config):
            log.warning("these settings change only at a restart", extra=fields(keys=",".join(others)))

    # The key file may have changed since the start, so it is always read once more.
    applied: tuple[bytes, bytes | None] = source.data, None
    reloading: asyncio.Task[None] | None = None
    async with asyncio.TaskGroup() as tasks:
        async for seen in changes(read, applied):
            # A load that hangs must not keep out the file that repairs it.
            if reloading:
                reloading.cancel()
            reloading = tasks.create_task(reload(seen))


def _load(source: ConfigSource, data: bytes, running: Config) -> Config:
    config = source.load(data)
    for warning in check_event_ports(config):
        log.warning(warning)
    # The router's own ports stay as they are until a restart.
    check_event_ports(running.model_copy(update={"endpoints": config.endpoints}))
    return config


def needing_a_restart(running: Config, config: Config) -> list[str]:
    before, after = (each.model_dump(exclude=_RELOADED) for each in (running, config))  # type: ignore[arg-type]
    return [key for key in after if after[key] != before[key]]
