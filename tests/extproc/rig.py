"""The router's parts as the service puts them together, with no port and no engine that is polled."""

import json
import time

from extproc.assembly import Assembly
from extproc.config.schema import Config
from extproc.discovery.endpoint_set import EndpointSet
from extproc.fleet.fleet import Fleet
from extproc.fleet.health.signals import State
from extproc.metrics import Metrics
from extproc.pipeline.request import Caller, Head, Upload
from extproc.proxy.body_budget import BodyBudget
from scorer import Candidates

SHIPPED_ENVOY = Caller(fallbacks=2, hold_seconds=60, is_shipped_envoy=True)


class Rig:
    def __init__(self, model, specs, **settings):
        """An endpoint with no target is never polled, and is called at its address."""
        self.config = Config.model_validate(
            {"models": "tiny", "endpoints": [], "deadline_seconds": 60, **settings}
        )
        self.fleet = fleet = Fleet(self.config, {"tiny": model})
        self.sync(specs)
        self.budget = BodyBudget(self.config.max_body_bytes)
        self.metrics = Metrics(fleet, EndpointSet(self.config, fleet.sync), [], lambda: 0)
        self.parts = Assembly(self.config, fleet, self.metrics, self.budget)
        self.grants = 0

    def sync(self, specs):
        self.fleet.sync(specs)
        self.endpoints = list(self.fleet.endpoints.values())
        for endpoint in self.endpoints:
            endpoint.checked(State.HEALTHY)

    async def close(self):
        self.parts.close()
        await self.fleet.close()

    async def route(self, body, path="/v1/completions", headers=None, caller=SHIPPED_ENVOY, **upload):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head, ends_at = Head(path, headers or {}, "POST", len(data), True, caller), []

        async def grant():
            self.grants += not ends_at
            ends_at.append(time.monotonic() + caller.hold_seconds)
            return ends_at[0]

        return await self.parts.steering.route(Upload(head, data, time.monotonic(), **upload), grant)

    def load(self, endpoint, tokens=1):
        router, now = self.fleet.router, time.monotonic()
        return router.book(router.decide(None, Candidates(endpoint.holders), now, tokens), now)

    def metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"prefixroute_{name}", labels)
