"""Tells a request's tenant, session, priority and deadlines, for the queue."""

import math
import re
from collections.abc import Mapping
from hashlib import blake2b

from extproc.config.schema import Config, Deadlines
from extproc.fleet.fleet import Fleet
from extproc.pipeline.request import Head

# These are llm-d's headers, each with its older name.
_TENANT_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_OBJECTIVE_HEADERS = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
_TARGET_HEADERS = ("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms")
_TTL_HEADER = "x-llm-d-inference-ttl"
# Those that llm-d reads, in its order, and then Dynamo's and vLLM's.
_SESSION_HEADERS = (
    *("x-claude-code-session-id", "x-session-affinity", "session-id", "session_id"),
    *("x-dynamo-session-id", "x-session-id"),
)
# Claude Code's subagents share its session id, but each has a conversation of its own.
_AGENT_HEADER, _FINAL_HEADER = "x-claude-code-agent-id", "x-dynamo-session-final"
# A time to live is one of Go's durations, such as `1m30s`.
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?)({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"(?:{_PART.pattern}){{1,6}}")
_NO_DEADLINES = Deadlines()
# Priorities are strict, and each has a line of its own, so their number must be bounded.
_MOST_PRIORITY = 100


class Tenants:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._config = config.queue
        self._fleet = fleet
        named = config.queue.tenant_header
        self._tenant_headers = (named,) if named else _TENANT_HEADERS
        self._listed = None if named else frozenset((*config.tenants, *config.queue.tenant_weights))
        self._trusts_targets = config.queue.trust_priority or config.trust_clients
        own = (*_OBJECTIVE_HEADERS, *_TARGET_HEADERS, _TTL_HEADER, fleet.engine.priority_header)
        self.headers = frozenset(
            (*self._tenant_headers, *own, *_SESSION_HEADERS, _AGENT_HEADER, _FINAL_HEADER)
        )
        """The headers that `Head.headers` must have."""

    def tenant_of(self, head: Head) -> str:
        """A client could make up a tenant for each request. So the config must name it, or its header."""
        tenant = _first(head, self._tenant_headers)
        return tenant if self._listed is None or tenant in self._listed else ""

    def session_of(
        self, head: Head, fields: Mapping[str, object], model: str | None
    ) -> tuple[bytes | None, bool]:
        """A hash of the session and its tenant, also an unlisted one, and whether the request ends it.

        An agent sends one id to all its models, and each has a cache of its own for it.
        """
        named = next(filter(None, map(head.headers.get, _SESSION_HEADERS)), fields.get("session_id"))
        # With `session_params`, a client of SGLang's opens and closes sessions of another kind.
        if not named or not isinstance(named, str) or fields.get("session_params"):
            return None, False
        parts = _first(head, self._tenant_headers), head.headers.get(_AGENT_HEADER, ""), named, model
        ends = head.headers.get(_FINAL_HEADER, "").lower() == "true"
        return blake2b(ascii(parts).encode(), digest_size=16).digest(), ends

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

    def deadlines_of(self, head: Head) -> tuple[float, float]:
        """The TTFT target and the time to live, in seconds. A header that cannot be read sets neither.

        A target moves a request ahead, as a priority does. A time to live cannot, so it needs no trust.
        """
        named = self._config.deadlines
        defaults = named.get(_first(head, _OBJECTIVE_HEADERS), _NO_DEADLINES) if named else _NO_DEADLINES
        target = defaults.ttft_seconds or math.inf
        ttl = math.inf if defaults.ttl_seconds is None else defaults.ttl_seconds
        if self._trusts_targets and (text := _first(head, _TARGET_HEADERS)):
            target = _seconds(text + "ms") or target
        if text := head.headers.get(_TTL_HEADER, ""):
            ttl = min(ttl, _seconds(text) or ttl)
        return target, ttl


def _seconds(duration: str) -> float:
    """0 for a text that is no duration."""
    parts = _PART.findall(duration) if _DURATION.fullmatch(duration) else ()
    return sum([float(number) * _UNIT_SECONDS[unit] for number, unit in parts], 0.0)


def _first(head: Head, names: tuple[str, ...]) -> str:
    for name in names:
        if name in head.headers:
            return head.headers[name]
    return ""
