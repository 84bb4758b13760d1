"""The pod's preStop hook: lets Envoy finish its requests, while the router still picks for them.

Envoy drops every request on SIGTERM, and its image has no shell, so this runs in the router's container.
Its arguments are Envoy's admin address, the router's metrics address, the seconds for which to go on taking
new requests, and the most seconds to wait for open ones after that.
"""

import sys
import time
import urllib.request
from contextlib import suppress

admin, router = sys.argv[1:3]
delay_seconds, drain_seconds = map(float, sys.argv[3:])
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(method: str, path: str) -> str:
    with opener.open(urllib.request.Request(f"http://{admin}{path}", method=method), timeout=5) as answer:
        return str(answer.read().decode())


def open_requests() -> int:
    return int(call("GET", "/stats?filter=^http.inference.downstream_rq_active$").rpartition(":")[2])


# The hook also runs when the liveness probe has failed, and Envoy must then go on serving. The kubelet kills
# the container, and this hook with it, while we wait here for the frozen router.
with suppress(OSError):
    opener.open(f"http://{router}/healthz", timeout=8).close()
# Envoy still takes connections, and closes each after its next response, so clients move to other pods.
call("POST", "/drain_listeners?graceful&skip_exit")
time.sleep(delay_seconds)
until = time.monotonic() + drain_seconds
while open_requests() and time.monotonic() < until:
    time.sleep(0.2)
# Envoy must quit now: an idle connection could still bring a request, which the later SIGTERM would cut.
call("POST", "/quitquitquit")
