"""Loads files and tokenizers off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from extproc.errors import ConfigError
from scorer.prompts import ModelError

_T = TypeVar("_T")
# This is longer than the hub may take to serve a few tokenizers.
_LOAD_SECONDS = 300


async def in_thread(call: Callable[..., _T], *arguments: Any) -> _T:
    """Unlike with `asyncio.to_thread`, a call that never returns holds up neither later ones nor the exit."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call(*arguments))
        except (ConfigError, ModelError) as error:
            outcome.set_exception(ConfigError(str(error)))
        # A panic in the tokenizer's Rust code is no `Exception`.
        except BaseException as error:
            outcome.set_exception(ConfigError(f"loading it raised {error!r:.200}"))

    threading.Thread(target=run, name="load", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), _LOAD_SECONDS)
    except TimeoutError:
        raise ConfigError(
            f"it did not load in {_LOAD_SECONDS} s; check its tokenizers and templates"
        ) from None
