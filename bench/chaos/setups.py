"""The three setups that are compared: Envoy alone, and Envoy with the router in each body mode."""

import time
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

from extproc.proxy.names import LIVE_LIST_KEY
from fleetsim.stack import Envoy, Fake, RouterProcess, Stack, fetch, free_port, full_duplex

_LIST_SECONDS = 30
# The log has a file of its own, because on stdout Envoy's warnings can land in the middle of its lines.
_ACCESS_LOG = "upstreams.log"


class Setup(StrEnum):
    ALONE = "alone"
    """The shipped Envoy without the ext_proc filter: least request, with health checks and retries."""
    BUFFERED = "buffered"
    """The shipped Envoy."""
    FULL_DUPLEX = "full-duplex"
    """The shipped Envoy with the body mode that gateways use."""


def start(
    stack: Stack, setup: Setup, fakes: list[Fake], **settings: Any
) -> tuple[Envoy, RouterProcess | None]:
    """Start Envoy in front of the engines. `settings` are the router's config keys."""
    router = stack.start_router(fakes, **settings)
    admin = f"127.0.0.1:{free_port()}"
    envoy = stack.start_envoy(router, edit=partial(_edit, setup, stack.folder / _ACCESS_LOG), admin=admin)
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


def upstreams(stack: Stack) -> dict[str, str]:
    """The engine that Envoy sent each request to, by the request's id."""
    time.sleep(0.3)  # Envoy flushes its access log ten times a second.
    lines = (line.partition(" ") for line in (stack.folder / _ACCESS_LOG).read_text().splitlines())
    return {request_id: upstream for request_id, _, upstream in lines}


def _edit(setup: Setup, access_log: Path, bootstrap: dict[str, Any]) -> None:
    listener = bootstrap["static_resources"]["listeners"][0]
    manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
    logger = {
        "@type": "type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog",
        "path": str(access_log),
        "log_format": {"text_format_source": {"inline_string": "%REQ(X-REQUEST-ID)% %UPSTREAM_HOST%\n"}},
    }
    manager["access_log"] = [{"name": "envoy.access_loggers.file", "typed_config": logger}]
    filters = manager["http_filters"]
    if setup is Setup.ALONE:
        del filters[:-1]
    elif setup is Setup.FULL_DUPLEX:
        full_duplex(bootstrap)
