"""The chart's memory limits, and what a real Envoy does as it nears its own."""

import json
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from fleetsim.stack import Stack
from tests.deploy.test_helm import LEAST, pod_of, render, router_config
from tests.e2e.clients import CHAT, chat, send
from tests.waiting import eventually

MIB, GIB = 1 << 20, 1 << 30


def containers_of(objects):
    pod = pod_of(objects)["spec"]
    return {each["name"]: each for each in pod["containers"] + pod["initContainers"]}


def limit_of(container):
    return int(container["resources"]["limits"]["memory"].removesuffix("Gi")) * GIB


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_index_blocks": 100_000_000},
        {"max_index_blocks": "100_000_000", "queue": False},
        {"queue": {"max_bytes": "4 GiB"}},
        {"max_body_bytes": "1GB"},
        {"models": list("abcdefgh")},
    ],
)
def test_the_routers_limit_holds_every_bound_of_its_config(settings, tmp_path):
    objects = render(LEAST | {"config": {"models": ["tiny"], **settings}})
    config = router_config(objects, tmp_path)
    # These are the largest figures in docs/scaling.md.
    index, process = 220 * config.max_index_blocks, 165e6
    tables = 40e6 + 200e6 + (16 + 64 + 32 + 128 + 128 + 64 + 4) * MIB
    models = len(config.models) * (700 + 64) * MIB
    bodies = 3 * max(64 * MIB, 2 * config.max_body_bytes) + 2 * config.queue.max_bytes
    needed = index + process + tables + models + bodies
    assert needed < limit_of(containers_of(objects)["router"]) < needed + 2 * GIB


@pytest.mark.parametrize(
    ("asked", "size"),
    [("16Gi", 16 * GIB), ("10.5Gi", 10.5 * GIB), ("20000M", 20e9), ("12e9", 12e9), (12 * GIB, 12 * GIB)],
)
def test_a_large_request_raises_the_limit(asked, size):
    resources = {"resources": {"requests": {"memory": asked}}}
    for container in containers_of(render(LEAST | resources | {"envoy": resources})).values():
        assert 2 * size <= limit_of(container) < 2 * size + GIB


def test_a_limit_of_your_own_is_kept():
    values = {"resources": {"limits": {"memory": "2Gi"}}, "envoy": {"resources": {"limits": {"cpu": 2}}}}
    containers = containers_of(render(LEAST | values))
    assert containers["router"]["resources"]["limits"] == {"memory": "2Gi"}
    assert containers["envoy"]["resources"]["limits"] == {"cpu": 2, "memory": "4Gi"}


def test_envoy_refuses_new_requests_near_its_limit_and_then_recovers():
    values = {"envoy": {"resources": {"requests": {"memory": "64Mi"}, "limits": {"memory": "256Mi"}}}}
    arguments = containers_of(render(LEAST | values))["envoy"]["args"]
    overlay = json.loads(arguments[arguments.index("--config-yaml") + 1])["overload_manager"]

    def add_overlay(document):
        ours = document["overload_manager"]
        ours |= overlay | {"resource_monitors": ours["resource_monitors"] + overlay["resource_monitors"]}

    with Stack() as stack:
        envoy = stack.start_envoy(stack.start_router(stack.start_fakes(1)), edit=add_overlay)
        host, port = envoy.address.split(":")
        head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {5 * MIB}\r\n\r\n"
        with ExitStack() as uploads:
            held = 0
            while (answer := send(envoy, chat())).status == 200:
                assert held < 256 * MIB
                upload = uploads.enter_context(socket.create_connection((host, int(port)), timeout=30))
                # Envoy may begin to refuse at this very request.
                with suppress(ConnectionError):
                    upload.sendall(head.encode() + b" " * (4 * MIB))
                held += 4 * MIB
                # Envoy measures its heap ten times a second.
                time.sleep(0.02)
            assert (answer.status, answer.body) == (503, b"envoy overloaded") and held > 128 * MIB
        eventually(lambda: send(envoy, chat()).status == 200)
