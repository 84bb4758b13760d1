"""Envoy's priority levels, by which one router decides and the others stand by."""

from collections.abc import Sequence
from typing import Any

_ONE_HEALTHY_HOST_IS_ENOUGH = 1_000_000
"""Envoy spills traffic to the next level when the healthy share of a level, times this percentage, is low."""


def by_priority(assignment: dict[str, Any], has_lease: bool) -> dict[str, Any]:
    """Gives each member of a cluster a level of its own, in order. Envoy uses the first healthy level."""
    members: Sequence[dict[str, Any]] = assignment["endpoints"][0]["lb_endpoints"]
    if has_lease and len(members) > 1:
        # Only the holder of the Lease passes the health check. The last router serves while none holds it.
        unchecked = {"health_check_config": {"disable_active_health_check": True}}
        members = [*members[:-1], {"endpoint": members[-1]["endpoint"] | unchecked}]
    return assignment | {
        "endpoints": [{"priority": level, "lb_endpoints": [each]} for level, each in enumerate(members)],
        "policy": {"overprovisioning_factor": _ONE_HEALTHY_HOST_IS_ENOUGH},
    }
