"""The three setups that are compared: Envoy alone, and Envoy with the router in each body mode."""

import time
from enum import StrEnum
from functools import partial
from typing import Any

from extproc.proxy.names import LIVE_LIST_KEY
from fleetsim.stack import Envoy, Fake, RouterProcess, Stack, fetch, free_port

_LIST_SECONDS = 30


class Setup(StrEnum):
    ALONE = "alone"
    """The shipped Envoy without the ext_proc filter: least request, with health checks and retries."""
    BUFFERED = "buffered"
    """The shipped Envoy."""
    FULL_DUPLEX = "full-duplex"
    """The shipped Envoy with the body mode that gateways use."""


def start(
    stack: Stack, setup: Setup, fakes: list[Fake], access_log: bool = False, **settings: Any
) -> tuple[Envoy, RouterProcess | None]:
    """Start Envoy in front of the engines. `settings` are the router's config keys."""
    router = stack.start_router(fakes, **settings)
    admin = f"127.0.0.1:{free_port()}"
    envoy = stack.start_envoy(router, edit=partial(_edit, setup), admin=admin, access_log=access_log)
    until = time.monotonic() + _LIST_SECONDS
    while LIVE_LIST_KEY.encode() not in fetch(f"http://{admin}/runtime"):
        if time.monotonic() > until:
            raise TimeoutError("Envoy did not get the list of engines from the router")
        time.sleep(0.1)
    if setup is Setup.ALONE:
        # Envoy keeps the list. With the router gone, nothing that it learns can help Envoy.
        router.kill()
        return envoy, None
    return envoy, router


def _edit(setup: Setup, bootstrap: dict[str, Any]) -> None:
    listener = bootstrap["static_resources"]["listeners"][0]
    filters = listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
    (ext_proc,) = (each for each in filters if each["name"] == "envoy.filters.http.ext_proc")
    if setup is Setup.ALONE:
        filters.remove(ext_proc)
    elif setup is Setup.FULL_DUPLEX:
        ext_proc["typed_config"]["allow_mode_override"] = False
        ext_proc["typed_config"]["processing_mode"] = {
            f"{side}_{part}_mode": "FULL_DUPLEX_STREAMED" if part == "body" else "SEND"
            for side in ("request", "response")
            for part in ("header", "body", "trailer")
        }
