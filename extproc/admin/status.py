"""The answer of `/status`: the endpoints, the tenants, the queue, and all that is wrong."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from itertools import accumulate
from typing import Any

from extproc.fleet.counters import SCORED
from extproc.fleet.draining import removal_rows
from extproc.fleet.endpoint import Endpoint
from extproc.fleet.fleet import Fleet
from extproc.fleet.tenant_counts import TTFT_BUCKETS, Row, merged

_REFUSAL_SECONDS = 10
_REFUSALS = {
    "no_endpoint": "Requests get 503, since no endpoint can take them.",
    "prefill_failed": "Requests get 503, since their prefill fails.",
    "overloaded": "Requests get 429, since the engines are saturated.",
}
_NO_TIME = {
    "envoy": "Envoy's bootstrap gives no time to hold requests; run `prefixroute envoy-config` again",
    "gateway": "the gateway gives no time to hold requests; set queue.proxy_hold_seconds",
}


def status(fleet: Fleet) -> dict[str, Any]:
    now = time.monotonic()
    removal = removal_rows(fleet, now)
    rows = [_endpoint_row(fleet, each, now) | removal[each] for each in fleet.endpoints.values()]
    tenants = merged(fleet.tenants.minutes, by=lambda labels: labels[:2])
    if fleet.queue.limits.longest_wait_s and not fleet.is_shadow:
        queue_off = _NO_TIME.get(fleet.proxy_without_time)
    else:
        queue_off = "shadow mode holds no request" if fleet.is_shadow else "the config turns it off"
    return {
        "endpoints": rows,
        "problems": _problems(fleet, rows, now),
        "shadow": fleet.is_shadow,
        **_hit_rates(fleet.endpoints.values()),
        "evicted_waiting_tokens": sum(each.counters.evicted_tokens for each in fleet.endpoints.values()),
        "queue": {"requests": len(fleet.queue), "saturation": fleet.saturation(""), "off": queue_off},
        "tenants": [_tenant_row(fleet, *labels, row=row) for labels, row in sorted(tenants.items())],
    }


def _problems(fleet: Fleet, rows: list[dict[str, Any]], now: float) -> list[str]:
    refused = (reason for reason, at in fleet.tenants.refused_at.items() if now - at < _REFUSAL_SECONDS)
    problems = [
        *(f"No endpoint of {name} is up and in service." for name, up in fleet.serving().items() if not up),
        *map(_REFUSALS.get, refused),
        *(f"The name {each}." for each in fleet.catalog.unserved_targets()),
        fleet.reload_error,
        fleet.is_queue_disarmed and f"The queue is off: {_NO_TIME['envoy']}.",
        fleet.pick_checks.are_ignored
        and "Requests are not going where we pick. Compare the proxy with `prefixroute envoy-config`.",
    ]
    for endpoint, row in zip(fleet.endpoints.values(), rows, strict=True):
        # What else was known of an engine that is down no longer matters.
        if row["health"] != "up":
            problems.append(
                endpoint.state in (row["health"], "starting") and f"{endpoint.address}: {row['health']}"
            )
        else:
            found = (", ".join(row["problems"]), endpoint.rank_set.problem)
            problems += (f"{endpoint.address}: {each}" for each in found if each)
    return [each for each in problems if isinstance(each, str)]


def _endpoint_row(fleet: Fleet, endpoint: Endpoint, now: float) -> dict[str, Any]:
    counters, totals = endpoint.counters, endpoint.totals
    report = fleet.router.last_report(endpoint.holders[0], now)
    states = [fleet.router.loads.holders[holder.slot] for holder in endpoint.holders]
    speed, traffic = states[0].speed, states[0].traffic
    has_exact_peer = endpoint.model and fleet.catalog.readers_of(endpoint.model.name)
    problems = {
        f"ejected: {endpoint.ejection}": bool(endpoint.ejection),
        f"answers {endpoint.key_refusal} to the router; add its key to api_key": endpoint.key_refusal,
        "picks not followed": fleet.pick_checks.is_ignored_for(endpoint),
        "blind": endpoint.is_blind,
        "drifting": endpoint.audits.is_drifting,
        "starts new requests while it reports others as waiting": any(
            each.intake.waiting.is_stuck for each in states
        ),
        "its gauge of KV use is stuck": any(each.intake.kv_use.is_stuck for each in states),
        # Beside engines that have our ids, it is a canary.
        "tokenizer mismatch": endpoint.tokenizer_differs and not (endpoint.own_version and has_exact_peer),
        "unknown model": endpoint.model is None and endpoint.names is not None,
    }
    return {
        "address": endpoint.address,
        "health": endpoint.availability,
        "ejected": endpoint.ejection,
        "responses": totals.responses
        if totals and not any(counters.responses.values())
        else counters.responses,
        "drain": bool(endpoint.spec.drain),
        "models": [name.id for name in endpoint.names or ()],
        "ranks": len(endpoint.ranks),
        "events_connected": all(rank.stream.is_connected for rank in endpoint.ranks.values()),
        "engine": endpoint.engine.kind,
        "role": endpoint.spec.role,
        "version": endpoint.version and endpoint.version.label,
        "estimated": any(map(fleet.router.is_estimated, endpoint.holders)),
        "block_size": max(holder.block_size for holder in endpoint.holders) or None,
        "blocks": sum(holder.blocks for holder in endpoint.holders),
        "in_flight": sum(map(fleet.router.running, endpoint.holders)),
        "requests": sum(counters.requests.values()),
        "scored_requests": counters.requests[SCORED],
        **_hit_rates([endpoint]),
        "weight": endpoint.spec.weight,
        "kv_tokens": report.kv_capacity_tokens if report else None,
        "is_speed_measured": speed.is_measured,
        "prefill_rate": round(1 / speed.per_token),
        "doubling_position": round(speed.per_token / speed.per_attended),
        "step_seconds": speed.per_step,
        "context_seconds": speed.per_context,
        "usual_output_tokens": round(traffic.usual_output_tokens),
        "protected_seconds": traffic.pauses.protected_seconds,
        "seconds_per_loaded_token": traffic.per_loaded if states[0].tiered_tokens else None,
        "holds_back_sessions": any(
            fleet.router.loads.cache_full >> each.slot & 1 for each in endpoint.holders
        ),
        "open_requests": int(endpoint.open_requests),
        "problems": [name for name, holds in problems.items() if holds],
    }


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _hit_rates(endpoints: Collection[Endpoint]) -> dict[str, float | None]:
    """`hit_rate` is the one that the engines achieved. Only until they have told is it the predicted one."""
    prompt = sum(each.counters.prompt_tokens for each in endpoints)
    tokens = sum((each.audits.tokens for each in endpoints), Counter[str]())
    # An audit may come before the first poll of the counters does.
    source = "achieved" if tokens["achieved_prompt"] else "actual"
    achieved = _share(tokens[f"{source}_cached"], tokens[f"{source}_prompt"])
    predicted = _share(sum(each.counters.predicted_tokens for each in endpoints), prompt)
    estimated = sum(each.counters.estimated_tokens["sent"] for each in endpoints)
    return {
        "hit_rate": predicted if achieved is None else achieved,
        "audited_hit_rate": achieved,
        "predicted_hit_rate": predicted,
        "estimated_hit_rate": _share(estimated, prompt) or None,
        "possible_hit_rate": _share(sum(each.counters.best_expected_tokens for each in endpoints), prompt),
        "prompt_tokens": prompt,
        "engine_prompt_tokens": tokens["achieved_prompt"],
    }


def _tenant_row(fleet: Fleet, model: str, tenant: str, *_: str, row: Row) -> dict[str, Any]:
    """Parts a tenant's mean TTFT into our queue, its misses on the fastest engine, and the rest."""
    counts = list(accumulate(row[position] for position in range(len(TTFT_BUCKETS))))
    by_label = {name: value for name, value in row.items() if isinstance(name, tuple)}
    by_endpoint = {address: value for (kind, address), value in by_label.items() if kind == "endpoint"}
    states = (
        fleet.router.loads.holders[each.slot] for each in fleet.catalog.endpoint_of if each.model == model
    )
    fastest = min((each.prefill_factor.value for each in states), default=1)
    in_engines = sum(by_endpoint.values())
    misses = min(row["prefill_seconds"] * fastest, in_engines)
    parts = {"queue": row["ttft_seconds"] - in_engines, "cache": misses, "engine": in_engines - misses}

    def quantile(share: float) -> float | None:
        at = bisect_left(counts, share * counts[-1])
        low, high, below = (0, *TTFT_BUCKETS)[at], min(TTFT_BUCKETS[at], TTFT_BUCKETS[-2]), (0, *counts)[at]
        return low + (high - low) * (share * counts[-1] - below) / row[at] if row[at] else None

    return {
        "model": model,
        "tenant": tenant,
        "requests": int(row["requests"]),
        "refused": int(sum(value for (kind, _), value in by_label.items() if kind == "refused")),
        "hit_rate": _share(row["cached_tokens"], row["prompt_tokens"]),
        "ttft_p50_seconds": quantile(0.5),
        "ttft_p90_seconds": quantile(0.9),
        **{f"{name}_seconds": _share(seconds, counts[-1]) for name, seconds in parts.items()},
        "mostly": max(parts, key=parts.__getitem__) if counts[-1] else None,
        "slowest_endpoint": max(by_endpoint, key=by_endpoint.__getitem__, default=None),
    }
