"""Follows the config file while the router runs."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from extproc.config.file import ConfigSource, load_config, read_bytes
from extproc.config.schema import Config
from extproc.errors import ConfigError
from extproc.fleet.fleet import Fleet, load_models
from extproc.logs import fields, log
from extproc.metrics import Metrics

_POLL_SECONDS = 0.25
_RELOADED = {
    **dict.fromkeys(("endpoints", "models", "shadow", "ejection"), True),
    "queue": {"enabled", "max_wait_seconds", "max_requests", "max_bytes", "overflow"},
}


async def follow(
    source: ConfigSource, running: Config, apply: Callable[[Config], None], fleet: Fleet, metrics: Metrics
) -> None:
    """`apply` takes all that reloads, but for the models."""
    # Polling the content also sees a ConfigMap's swapped link and an editor's rename.
    applied: bytes | str = source.data
    seen = applied
    loaded = running.models
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        before, seen = seen, await asyncio.to_thread(_content_or_error, source.path)
        # A file that is being written may be valid and yet lack half its list, so it must hold still.
        if seen == applied or seen != before:
            continue
        applied = seen
        kept = "the settings stay as they are"
        try:
            if isinstance(seen, str):
                raise ConfigError(seen)
            config = await asyncio.to_thread(load_config, source.path, source.flags, seen)
            # A tokenizer takes seconds to load, and a switch must not wait for that.
            apply(config)
            if config.models != loaded:
                kept = "the models stay as they are"
                fleet.set_models(await asyncio.to_thread(load_models, config, list(fleet.models.values())))
                loaded = config.models
        except ConfigError as error:
            metrics.reloads.labels("failed").inc()
            log.error(f"the config file is broken, so {kept}: {error}")
            continue
        metrics.reloads.labels("ok").inc()
        log.info("reloaded the config", extra=fields(endpoints=len(config.endpoints), shadow=config.shadow))
        if others := _needing_a_restart(running, config):
            log.warning("these settings change only at a restart", extra=fields(keys=",".join(others)))


def _needing_a_restart(running: Config, config: Config) -> list[str]:
    before, after = (each.model_dump(exclude=_RELOADED) for each in (running, config))  # type: ignore[arg-type]
    return [key for key in after if after[key] != before[key]]


def _content_or_error(path: Path) -> bytes | str:
    try:
        return read_bytes(path)
    except ConfigError as error:
        return str(error)
