"""Takes out of a request what only the operator may choose: its priority, its rank and any KV transfer.

An engine or a sidecar dials whatever host a request names. The shipped Envoy has guards of its own, for the
requests that the router does not read.
"""

import re

from msgspec import Raw

from extproc.config.schema import Config
from extproc.engines.body import Changes, Members, edited, is_object, members
from extproc.pipeline.request import Refused
from scorer.prompts.apis.body import has_too_many_keys

PREFILLER_HEADERS = ("x-prefiller-host-port", "x-llm-d-prefiller-host-port")
"""Each release of llm-d's sidecar reads one of these."""
_TRANSFER_HEADERS = (
    *PREFILLER_HEADERS,
    *(
        f"{prefix}{name}"
        for name in ("encoder-hosts-ports", "kv-cache-source-host-port", "data-parallel-host-port")
        for prefix in ("x-", "x-llm-d-")
    ),
    *(f"x-override-bootstrap-{part}" for part in ("host", "port", "room")),
    "x-override-disagg-prefill-dp-rank",
    # With this one, SGLang would unpack a body whose fields we have not seen.
    "x-body-compressed",
)
_RANK_HEADERS = ("x-data-parallel-rank", "x-override-routed-dp-rank")
_PRIORITY_HEADERS = ("x-vllm-priority", "x-override-priority")

TRANSFER_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params", "disagg_prefill_dp_rank", "kv_hints"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
)
_RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")
LOCAL_PARAMS = ("prompt_token_ids", "max_offload_tokens", "max_load_tokens", "kv_load_tiers")
"""These `kv_transfer_params` reach no other engine, and nor do those that start with `lmcache.`."""
# An engine also finds transfer parameters inside these. Anywhere else, as in a tool's schema, they are text.
_CONTAINERS = frozenset(("sampling_params", "extra_args", "vllm_xargs", "parameters"))
_MAX_DEPTH = 2
_MAY_NAME_A_HOST = re.compile(rb"_transfer_params|bootstrap_|kv_hints|\\u00[4-7]|\0")


class Screening:
    def __init__(self, config: Config) -> None:
        self.screens_transfers = config.has_roles or not config.trust_clients
        self._allows_local_params = not config.disaggregation
        kinds = (
            (self.screens_transfers, _TRANSFER_HEADERS, TRANSFER_FIELDS),
            (not config.trust_clients, _RANK_HEADERS, _RANK_FIELDS),
            (not (config.trust_clients or config.queue.trust_priority), _PRIORITY_HEADERS, ("priority",)),
        )
        self.headers = tuple(name for is_on, headers, _ in kinds if is_on for name in headers)
        """The headers that no client may set."""
        self._fields = frozenset(name for is_on, _, fields in kinds if is_on for name in fields)
        self.watched = self._fields | _CONTAINERS if self._fields else frozenset()

    def edits(self, data: bytes, found: Members | None) -> Changes:
        """`found` are the body's members. Raises `Refused` if we cannot take out all that may name a host."""
        if found is None:
            if self._fields and is_object(data) and _MAY_NAME_A_HOST.search(data):
                raise Refused(400, "unreadable_body", "The request body is not valid JSON.")
            return {}
        return _checked(data, self._changes(found, 0))

    def _changes(self, found: Members, depth: int) -> Changes:
        changes: dict[str, object] = {}
        for name in found.keys() & self.watched:
            value = bytes(found[name])
            if name in _CONTAINERS:
                inner = members(value, self.watched) if depth < _MAX_DEPTH else None
                if inner_changes := self._changes(inner or {}, depth + 1):
                    changes[name] = Raw(edited(value, _checked(value, inner_changes)) or b"{}")
            elif (depth == 0 or name in TRANSFER_FIELDS) and not self._is_harmless(name, value):
                changes[name] = None
        return changes

    def _is_harmless(self, name: str, value: bytes) -> bool:
        if name != "kv_transfer_params" or not self._allows_local_params or has_too_many_keys(value):
            return False
        return all(key in LOCAL_PARAMS or key.startswith("lmcache.") for key in members(value) or ())


def _checked(data: bytes, changes: Changes) -> Changes:
    if changes and has_too_many_keys(data):
        raise Refused(400, "unreadable_body", f"The request body may not set {', '.join(sorted(changes))}.")
    return changes
