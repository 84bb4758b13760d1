"""PromQL for the dashboard. Each query follows those of its variables that the metric has labels for.

Each router replica counts its own requests, so those series are summed. All replicas hear the same events and
read the same engine counters, so for those the largest stands for all.
"""

POOL = 'namespace=~"$namespace", job=~"$job"'
MODEL = f'{POOL}, model=~"$model"'
ENDPOINT = f'{MODEL}, endpoint=~"$endpoint"'
# The chart scrapes Envoy under the router's job. Elsewhere it has a job of its own.
_ENVOY = 'namespace=~"$namespace", job=~"$job|envoy.*"'

NOW, STEP, BAR = "2m", "$__rate_interval", "$__interval"
POOL_FAULTS = 'reason=~"no_endpoint|overloaded|prefill_failed"'
ROUTERS = f"prefixroute_build_info{{{POOL}}}"


def series(name: str, *matchers: str) -> str:
    return f"prefixroute_{name}{{{', '.join(matchers)}}}"


def rate(counter: str, *matchers: str, window: str = STEP) -> str:
    return f"rate({series(f'{counter}_total', *matchers)}[{window}])"


def count(counter: str, *matchers: str, window: str = BAR) -> str:
    """How much a counter rose. Unlike increase(), it is exact, and keeps the first sample of a new series."""
    now = series(f"{counter}_total", *matchers)
    new_or_reset = f"{now} and on (instance) {ROUTERS} offset {window}"
    return f"({now} - {now} offset {window} >= 0 or {new_or_reset} or round(increase({now}[{window}])))"


def of_engines(values: str, by: str = "") -> str:
    """Sums a count that every replica has, such as an engine's own."""
    kept = ", ".join(dict.fromkeys(filter(None, ("namespace", "endpoint", by))))
    return f"sum by ({by}) (max by ({kept}) ({values}))"


def ratio(part: str, whole: str) -> str:
    # With no traffic this is a gap, where a plain division would give NaN.
    return f"({part}) / (({whole}) > 0)"


def quantile(rank: float, histogram: str, matchers: str, by: str = "", window: str = STEP) -> str:
    buckets = f"sum by (le{by and ', ' + by}) (rate({histogram}_bucket{{{matchers}}}[{window}]))"
    return f"histogram_quantile({rank}, {buckets}) >= 0"


def percentiles(histogram: str, matchers: str) -> dict[str, str]:
    return {f"p{rank}": quantile(rank / 100, histogram, matchers) for rank in (50, 90, 99)}


def envoy(counter: str, *matchers: str, window: str = STEP) -> str:
    chosen = ", ".join((_ENVOY, 'envoy_http_conn_manager_prefix="inference"', *matchers))
    return f"sum(rate(envoy_http_{counter}{{{chosen}}}[{window}]))"


def envoy_retries() -> str:
    return f'sum(rate(envoy_cluster_upstream_rq_retry{{{_ENVOY}, envoy_cluster_name=~"engines.*"}}[{STEP}]))'


def achieved_hit_rate(by: str = "", window: str = STEP) -> str:
    tokens = (rate(f"engine_{kind}_tokens", ENDPOINT, window=window) for kind in ("cached", "prompt"))
    return ratio(*(of_engines(each, by) for each in tokens))


def predicted_hit_rate(window: str = STEP) -> str:
    tokens = (rate(each, ENDPOINT, window=window) for each in ("predicted_cached_tokens", "prompt_tokens"))
    return ratio(*(f"sum({each})" for each in tokens))


def possible_hit_rate() -> str:
    """Only events prove a match, so where the router estimates, its prediction stands in."""
    best, predicted = (rate(each, ENDPOINT) for each in ("best_expected_tokens", "predicted_cached_tokens"))
    return ratio(f"sum({best} > {predicted} or {predicted})", f"sum({rate('prompt_tokens', ENDPOINT)})")


def _routed(window: str) -> str:
    # In shadow mode the router learns the endpoint of only some requests, so it prefers the tenants' count.
    of_models = f"sum({rate('tenant_requests', MODEL, window=window)})"
    chosen, every = (f"count({series('endpoint_up', each)})" for each in (ENDPOINT, MODEL))
    return f"({of_models} unless {chosen} < {every} or sum({rate('requests', ENDPOINT, window=window)}))"


def _refused(window: str, *matchers: str) -> str:
    return f"(sum({rate('tenant_refused_requests', MODEL, *matchers, window=window)}) or vector(0))"


def requests(window: str = STEP) -> str:
    """Requests a second. While no router is up, Envoy's count stands in."""
    own = f"({_routed(window)} + {_refused(window)}) and on () {ROUTERS}"
    return f"{own} or {envoy('downstream_rq_total', window=window)}"


def errors(window: str = STEP) -> str:
    """Failed requests a second, as the error objective counts them. The alerts' file explains how."""
    failed = 'status="5xx"'
    seen, seen_failed = (
        f"sum({rate('responses', ENDPOINT, *only, window=window)})" for only in ((), (failed,))
    )
    by_engines = of_engines(rate("engine_responses", ENDPOINT, failed, window=window))
    answered = f"({seen_failed} and 2 * {seen} >= {_routed(window)} or {by_engines} or vector(0))"
    own = f"({answered} + {_refused(window, POOL_FAULTS)}) and on () {ROUTERS}"
    by_envoy = envoy("downstream_rq_xx", 'envoy_response_code_class="5"', window=window)
    return f"{own} or {by_envoy}"


def while_serving(query: str) -> str:
    """A rate outlives its cause by a window. This ends it at once when no engine or router is left."""
    return f"({query}) and on () sum({series('serving_endpoints', MODEL)}) > 0"


def share_up(up: str, listed: str) -> str:
    """The share that is up, with both counts as labels for the legend."""
    up, listed = (f"(count({each}) or vector(0))" for each in (up, listed))
    named = f'count_values("up", {up}) * on () group_left (listed) count_values("listed", {listed})'
    return f"{named} * on () group_left () ({up} / clamp_min({listed}, 1))"


def or_unknown(query: str, **labels: str) -> str:
    """A panel that shows names would be blank with no series. This one has the value -1, and these labels."""
    unknown = "vector(-1)"
    for label, text in labels.items():
        unknown = any_of(label, {text: unknown})
    return f"{query} or on () {unknown}"


def any_of(label: str, conditions: dict[str, str]) -> str:
    """One series for each condition that holds, with its key under `label`."""
    return " or ".join(
        f'label_replace({condition}, "{label}", "{text}", "", "")' for text, condition in conditions.items()
    )
