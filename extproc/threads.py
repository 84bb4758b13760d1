"""Loads files and tokenizers off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from extproc.errors import ConfigError
from scorer.prompts import ModelError
from scorer.prompts.tokenizer.files import in_background

_T = TypeVar("_T")
# This is longer than the hub may take to serve a few tokenizers.
_LOAD_SECONDS = 300


async def in_thread(call: Callable[..., _T], *arguments: Any) -> _T:
    """Unlike with `asyncio.to_thread`, a call that never returns holds up neither later ones nor the exit."""

    def run() -> _T:
        try:
            return call(*arguments)
        except (ConfigError, ModelError) as error:
            raise ConfigError(str(error)) from None
        # A panic in the tokenizer's Rust code is no `Exception`.
        except BaseException as error:
            raise ConfigError(f"loading it raised {error!r:.200}") from None

    try:
        return await asyncio.wait_for(asyncio.wrap_future(in_background(run)), _LOAD_SECONDS)
    except TimeoutError:
        raise ConfigError(
            f"it did not load in {_LOAD_SECONDS} s; check its tokenizers and templates"
        ) from None
