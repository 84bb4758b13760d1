"""Follows the config file while the router runs."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from extproc.config.event_ports import check_event_ports
from extproc.config.file import ConfigSource, load_config, read_bytes
from extproc.config.schema import Config
from extproc.errors import ConfigError
from extproc.fleet.fleet import Fleet, load_models
from extproc.logs import fields, log
from extproc.metrics import Metrics

_T = TypeVar("_T")
_POLL_SECONDS = 0.25
# This is longer than the hub may take to serve a few tokenizers.
_LOAD_SECONDS = 300
_RELOADED = {
    **dict.fromkeys(("endpoints", "models", "shadow", "ejection"), True),
    "queue": {"enabled", "max_wait_seconds", "max_requests", "max_bytes", "overflow"},
}


async def follow(
    source: ConfigSource, running: Config, apply: Callable[[Config], None], fleet: Fleet, metrics: Metrics
) -> None:
    """`apply` takes all that reloads, but for the models."""
    loaded = running.models

    async def reload(seen: bytes | str) -> None:
        nonlocal loaded
        kept = "the settings stay as they are"
        try:
            if isinstance(seen, str):
                raise ConfigError(seen)
            config = await _in_thread(_load, source, seen, running)
            # A tokenizer takes seconds to load, and a switch must not wait for that.
            apply(config)
            if config.models != loaded:
                kept = "the models stay as they are"
                fleet.set_models(await _in_thread(load_models, config, list(fleet.models.values())))
                loaded = config.models
        # Whatever a file provokes, the router must go on.
        except Exception as error:
            metrics.reloads.labels("failed").inc()
            is_expected = isinstance(error, ConfigError)
            cause = error if is_expected else "it could not be loaded"
            log.error(f"the config file is broken, so {kept}: {cause}", exc_info=not is_expected)
            return
        metrics.reloads.labels("ok").inc()
        log.info("reloaded the config", extra=fields(endpoints=len(config.endpoints), shadow=config.shadow))
        if others := _needing_a_restart(running, config):
            log.warning("these settings change only at a restart", extra=fields(keys=",".join(others)))

    # Polling the content also sees a ConfigMap's swapped link and an editor's rename.
    applied: bytes | str = source.data
    seen = applied
    reloading: asyncio.Task[None] | None = None
    async with asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(_content_or_error, source.path)
            # A file that is being written may be valid and yet lack half its list, so it must hold still.
            if seen == applied or seen != before:
                continue
            applied = seen
            # A load that hangs must not keep out the file that repairs it.
            if reloading:
                reloading.cancel()
            reloading = tasks.create_task(reload(seen))


def _load(source: ConfigSource, data: bytes, running: Config) -> Config:
    config = load_config(source.path, source.flags, data)
    for warning in check_event_ports(config):
        log.warning(warning)
    # The router's own ports stay as they are until a restart.
    check_event_ports(running.model_copy(update={"endpoints": config.endpoints}))
    return config


async def _in_thread(call: Callable[..., _T], *arguments: Any) -> _T:
    """Unlike with `asyncio.to_thread`, a call that never returns holds up neither later ones nor the exit."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call(*arguments))
        except ConfigError as error:
            outcome.set_exception(error)
        # A panic in the tokenizer's Rust code is no `Exception`.
        except BaseException as error:
            outcome.set_exception(ConfigError(f"loading it raised {error!r:.200}"))

    threading.Thread(target=run, name="reload", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), _LOAD_SECONDS)
    except TimeoutError:
        raise ConfigError(
            f"it did not load in {_LOAD_SECONDS} s; check its tokenizers and templates"
        ) from None


def _needing_a_restart(running: Config, config: Config) -> list[str]:
    before, after = (each.model_dump(exclude=_RELOADED) for each in (running, config))  # type: ignore[arg-type]
    return [key for key in after if after[key] != before[key]]


def _content_or_error(path: Path) -> bytes | str:
    try:
        return read_bytes(path, may_be_pipe=False)
    except ConfigError as error:
        return str(error)
