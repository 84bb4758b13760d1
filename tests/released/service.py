"""A running router behind a release's own Envoy bootstrap: its metrics, routes, headers and health names."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from fleetsim.stack import Envoy, RouterProcess, free_port
from tests.e2e.clients import CHAT, chat, predicted, send, text
from tests.released.compare import RECORD, shape
from tests.stack import Stack
from tests.waiting import eventually

# Each is a config and the flags of `envoy-config`. Only the first engine is listed, so a request reaches the
# second only if Envoy has taken the router's list over xDS.
_CONFIG = {"models": ["tiny"], "endpoints": ["127.0.0.1:8001"]}
BOOTSTRAPS = {
    "envoy-default.yaml": (_CONFIG, []),
    "envoy-verbose.yaml": (
        _CONFIG | {"response_headers": True},
        ["--access-log", "--envoy-admin=127.0.0.1:9901"],
    ),
}
_HEALTH_SERVICES = ["liveness", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor"]
# The values of these labels depend on the run.
_OPEN_LABELS = {"endpoint", "version", "python"}
# The docs name these fields of `/explain`, and none of `/compare`.
_EXPLAINED = {
    "prompt_tokens",
    "picked",
    "why",
    "token_ids",
    "endpoints",
    "address",
    "cached_tokens",
    "score",
    "cost",
}


@dataclass
class Pool:
    engines: list
    router: RouterProcess
    envoys: dict[str, Envoy]


def write_bootstraps():
    for name, (config, flags) in BOOTSTRAPS.items():
        argv = [sys.executable, "-m", "extproc", "envoy-config", "--config=/dev/stdin", *flags]
        done = subprocess.run(argv, input=json.dumps(config), capture_output=True, text=True, check=True)
        (RECORD / name).write_text(done.stdout)


@contextmanager
def started():
    """Start today's router, and an Envoy on each recorded bootstrap. Only their ports are changed."""
    with Stack() as stack:
        engines = stack.start_fakes(2)
        router = stack.start_router(engines, response_headers=True, audit_share=1)
        pool = Pool(engines, router, {})
        for name in BOOTSTRAPS:
            pool.envoys[name] = stack.start_envoy_with(_on_our_ports((RECORD / name).read_text(), pool))
        yield pool


def _on_our_ports(bootstrap, pool):
    addresses = {
        "8001": pool.engines[0].address,
        "8080": f":{free_port()}",
        "9002": pool.router.settings["grpc"],
        "9901": f":{free_port()}",
    }
    return yaml.safe_load(
        re.sub(r"(?<=port_value: )\d+", lambda port: addresses[port[0]].rpartition(":")[2], bootstrap)
    )


def chat_cached_on(pool, engine):
    """Return a request whose prefix only this engine holds, once the router knows that."""
    body = chat()

    def is_known():
        send(engine, body)
        return predicted(pool.router, engine, body)

    eventually(is_known, what="the engine's events")
    return body


def wait_for_xds(pool, envoy):
    body = chat_cached_on(pool, pool.engines[1])
    eventually(lambda: send(envoy, body).endpoint == pool.engines[1].address, what="Envoy to take the list")


def read(pool):
    router, envoy = pool.router, pool.envoys["envoy-verbose.yaml"]
    wait_for_xds(pool, envoy)
    bodies = [chat_cached_on(pool, engine) for engine in pool.engines]
    answers = [send(envoy, body, headers={"x-request-id": "recorded"}) for body in bodies]
    eventually(lambda: router.metric("audits_total", result="audited"), what="an audit")
    # The achieved hit rate comes from the engines' counters, so it lags by a poll.
    admin = _Port(router.settings["admin"])
    eventually(lambda: send(admin, None, "/status").json["hit_rate"] is not None, what="a hit rate")
    for name in ("engine_waiting_requests", "endpoint_tokenizer_mismatch"):
        eventually(lambda name=name: f"prefixroute_{name}{{" in router.metrics(), what=name)
    line = eventually(lambda: re.search(r'^\{.*"recorded".*\}$', envoy.log(), re.MULTILINE))
    return {
        "metrics": _metrics(router.metrics()),
        "routes": _routes(router, bodies[0]),
        "response_headers": sorted(name for name in answers[0].headers if name.startswith("x-prefixroute-")),
        "access_log": shape(json.loads(line[0])["decision"]),
        "grpc_health": _health(router),
    }


def _metrics(exposition):
    families = {}
    for family in text_string_to_metric_families(exposition):
        names = sorted({name for sample in family.samples for name in sample.labels})
        values = {
            name: sorted({sample.labels[name] for sample in family.samples if name in sample.labels})
            for name in names
            if name not in _OPEN_LABELS
        }
        # A new label would split a series that someone's query expects to be one.
        families[family.name] = {"type": family.type, "labels": ",".join(names), "values": values}
    return families


@dataclass
class _Port:
    address: str


def _routes(router, body):
    admin, metrics = _Port(router.settings["admin"]), _Port(router.settings["metrics"])
    calls = {
        "GET /healthz": send(metrics, None, "/healthz"),
        "GET /readyz": send(metrics, None, "/readyz"),
        "GET /metrics": send(metrics, None, "/metrics"),
        "GET /status": send(admin, None, "/status"),
        "POST /explain, a chat": send(admin, body, f"/explain{CHAT}"),
        "POST /explain?tokens=true": send(admin, {"prompt": text()}, "/explain/v1/completions?tokens=true"),
        "POST /explain, bad JSON": send(admin, b"{", f"/explain{CHAT}"),
        "POST /compare": send(admin, json.dumps([body, chat()]).encode(), f"/compare{CHAT}"),
    }
    facts = {name: {"status": answer.status} for name, answer in calls.items()}
    for name in ("GET /status", "POST /explain, bad JSON"):
        facts[name]["json"] = shape(calls[name].json)
    for name in ("POST /explain, a chat", "POST /explain?tokens=true"):
        facts[name]["json"] = shape(json.loads(calls[name].body, object_hook=_documented_fields))
    return facts


def _documented_fields(fields):
    return {key: value for key, value in fields.items() if key in _EXPLAINED}


def _health(router):
    with grpc.insecure_channel(router.settings["grpc"], [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return {
            name: check(health_pb2.HealthCheckRequest(service=name), timeout=30).status
            for name in _HEALTH_SERVICES
        }
