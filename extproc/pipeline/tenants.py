"""Tells a request's tenant and priority, for the queue."""

from extproc.config.schema import Config
from extproc.fleet.fleet import Fleet
from extproc.pipeline.request import Head

# These are llm-d's headers, each with its older name.
_TENANT_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_OBJECTIVE_HEADERS = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
# Priorities are strict, and each has a line of its own, so their number must be bounded.
_MOST_PRIORITY = 100


class Tenants:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._config = config.queue
        self._fleet = fleet
        named = config.queue.tenant_header
        self._tenant_headers = (named,) if named else _TENANT_HEADERS
        self._listed = None if named else frozenset(config.tenants)
        self.headers = frozenset((*self._tenant_headers, *_OBJECTIVE_HEADERS, fleet.engine.priority_header))
        """The headers that `Head.headers` must have."""

    def tenant_of(self, head: Head) -> str:
        """A client could make up a tenant for each request. So the config must name it, or its header."""
        tenant = _first(head, self._tenant_headers)
        return tenant if self._listed is None or tenant in self._listed else ""

    def priority_of(self, head: Head, in_body: object) -> int:
        """Higher goes first. A source that the config does not trust counts for nothing."""
        config = self._config
        if config.objectives and (objective := _first(head, _OBJECTIVE_HEADERS)) in config.objectives:
            return config.objectives[objective]
        if config.trust_priority:
            engine = self._fleet.engine
            priority = engine.priority(
                head.headers.get(engine.priority_header), in_body if type(in_body) is int else None
            )
            return min(max(priority, -_MOST_PRIORITY), _MOST_PRIORITY)
        return 0


def _first(head: Head, names: tuple[str, ...]) -> str:
    for name in names:
        if name in head.headers:
            return head.headers[name]
    return ""
