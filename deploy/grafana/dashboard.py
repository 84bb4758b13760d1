"""The Grafana dashboard. `python -m deploy.generate` writes it to dashboards/prefixroute.json.

Each router replica counts its own requests, so the panels sum those series. All replicas hear the same events
and read the same engine counters, so for those the panels take the largest.
"""

import json
import warnings
from string import ascii_uppercase

# The SDK warns that this format is old, but older versions of Grafana cannot read the new one.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.models import common as options
    from grafana_foundation_sdk.models import dashboard as kinds

_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
_CHOSEN = 'model=~"$model", endpoint=~"$endpoint"'
_STEP, _WHOLE_RANGE = "$__rate_interval", "$__range"

_HIT_RATES = {
    "Now": ("expected_tokens", "prompt_tokens"),
    "Possible": ("best_expected_tokens", "prompt_tokens"),
    "Audited": ("audit_actual_cached_tokens", "audit_actual_prompt_tokens"),
}

Panel = stat.Panel | timeseries.Panel


def _rate(counter: str, window: str = _STEP, only: str = "") -> str:
    return f"rate(prefixroute_{counter}_total{{{_CHOSEN}{only and ', ' + only}}}[{window}])"


def _gauge(name: str) -> str:
    return f"prefixroute_{name}{{{_CHOSEN}}}"


def _ratio(part: str, whole: str, matching: str = "") -> str:
    # With no traffic this is a gap, where a plain division would give NaN.
    return f"{part} / {matching}({whole} > 0)"


def _hit_rate(kind: str, window: str, by: str = "") -> str:
    cached, prompt = (f"sum{by}({_rate(counter, window)})" for counter in _HIT_RATES[kind])
    return _ratio(cached, prompt)


def _quantiles(histogram: str, labels: str = "") -> dict[str, str]:
    buckets = f"sum by (le) (rate({histogram}_bucket{labels}[{_STEP}]))"
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 90, 99)}


def _number(title: str, description: str, unit: str, query: str) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(f"{description} Over the whole time range.")
        .unit(unit)
        .decimals(1)
        .span(4)
        .height(4)
        .datasource(_SOURCE)
        .color_mode(options.BigValueColorMode.NONE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )


def _graph(
    title: str, description: str, unit: str, queries: dict[str, str], width: int = 8
) -> timeseries.Panel:
    """The keys of `queries` are the legends."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .span(width)
        .height(8)
        .datasource(_SOURCE)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(
            common.VizTooltipOptions()
            .mode(options.TooltipDisplayMode.MULTI)
            .sort(options.SortOrder.DESCENDING)
        )
    )
    for name, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(name).expr(query).legend_format(legend).range())
    return panel


def _verdict() -> list[Panel]:
    scored = _rate("requests", _WHOLE_RANGE, 'outcome="scored"')
    unscored = _rate("requests", only='outcome!="scored"')
    by_reason = _ratio(f"sum by (outcome) ({unscored})", f"sum({_rate('requests')})", "on () group_left () ")
    sent = _rate("estimated_tokens", only='basis="sent"')
    estimated = _ratio(f"sum({sent})", f"sum({_rate('prompt_tokens')})")
    return [
        _number(
            "Hit rate now, predicted",
            "The share of prompt tokens that were cached where the requests went, by the router's index.",
            "percentunit",
            _hit_rate("Now", _WHOLE_RANGE),
        ),
        _number(
            "Hit rate possible",
            "The hit rate if each request had gone to its longest match. In shadow mode the difference from "
            "now is on offer. Otherwise the router gave it up to avoid busy endpoints.",
            "percentunit",
            _hit_rate("Possible", _WHOLE_RANGE),
        ),
        _number(
            "Hit rate now, audited",
            "The share of prompt tokens that the engines reported as cached. It comes from a sample of "
            "responses, or behind a gateway from the engines' counters.",
            "percentunit",
            _hit_rate("Audited", _WHOLE_RANGE),
        ),
        _number(
            "Prefill tokens saved",
            "Prompt tokens that were predicted to be cached, and so were not computed again.",
            "short",
            f"sum(increase(prefixroute_expected_tokens_total{{{_CHOSEN}}}[{_WHOLE_RANGE}]))",
        ),
        _number(
            "Not scored",
            "The share of requests that were routed without token ids.",
            "percentunit",
            "1 - " + _ratio(f"sum({scored})", f"sum({_rate('requests', _WHOLE_RANGE)})"),
        ),
        _number(
            "Time in shadow mode",
            "The share of the time in which the router only watched, and the proxy routed by itself.",
            "percentunit",
            f"avg(avg_over_time(prefixroute_shadow[{_WHOLE_RANGE}]))",
        ),
        _graph(
            "Token hit rate",
            "Cached over prompt tokens. Audited is a sample, so it is noisy, but should follow now. "
            "Estimated is for endpoints that send no events.",
            "percentunit",
            {kind: _hit_rate(kind, _STEP) for kind in _HIT_RATES} | {"Estimated": estimated},
            width=15,
        ).max(1),
        _graph(
            "Not scored, by reason",
            "The share of all requests that were routed without token ids, for each reason.",
            "percentunit",
            {"{{outcome}}": by_reason},
            width=9,
        ).no_value("No unscored requests"),
    ]


def _misses() -> list[Panel]:
    def uncached_by(label: str, only: str = "") -> dict[str, str]:
        tokens = f'rate(prefixroute_uncached_tokens_total{{model=~"$model"{only}}}[{_STEP}])'
        return {f"{{{{{label}}}}}": f"sum by ({label}) ({tokens})"}

    return [
        _graph(
            "Uncached tokens, by cause",
            "Tokens a second that the engines had to compute. `prefixroute misses` lists the worst prefixes.",
            "short",
            uncached_by("cause"),
            width=12,
        ),
        _graph(
            "Avoidable uncached tokens, by tenant",
            "Tokens a second that were evicted, cached elsewhere, or after a difference in a known prompt. "
            "Tenants that the config does not name count as `other`.",
            "short",
            uncached_by("tenant", ', cause!="never_seen"'),
            width=12,
        ),
    ]


def _clients() -> list[Panel]:
    def envoy(counter: str, only: str = "") -> str:
        listener = 'envoy_http_conn_manager_prefix="inference"'
        return f"rate(envoy_http_{counter}{{{listener}{only and ', ' + only}}}[{_STEP}])"

    def status_share(status_class: int) -> str:
        responses = envoy("downstream_rq_xx", f'envoy_response_code_class="{status_class}"')
        return _ratio(f"sum({responses})", f"sum({envoy('downstream_rq_xx')})")

    retries = 'envoy_cluster_upstream_rq_retry{envoy_cluster_name=~"engines.*"}'
    not_scraped = "Envoy's stats are not scraped"
    return [
        _graph(
            "TTFT in the engines",
            "Time to first token, from vLLM's own metrics. Time in the router's queue comes on top.",
            "s",
            _quantiles("vllm:time_to_first_token_seconds", '{model_name=~"$model"}'),
        ).no_value("The engines are not scraped"),
        _graph(
            "Errors that clients got",
            "The share of the shipped Envoy's responses, after retries and with its own refusals.",
            "percentunit",
            {"5xx": status_share(5), "4xx": status_share(4)},
        ).no_value(not_scraped),
        _graph(
            "What Envoy did by itself",
            "Tries that it repeated on another engine, and requests that went on without the router.",
            "reqps",
            {
                "retries": f"sum(rate({retries}[{_STEP}]))",
                "without the router": f"sum({envoy('ext_proc_failure_mode_allowed')})",
            },
        ).no_value(not_scraped),
    ]


def _latency() -> list[Panel]:
    return [
        _graph(
            "Decision latency",
            "The time from a request's whole body to its pick, for all models and endpoints. It includes "
            "tokenizing and waiting for a busy router, but not time in the queue.",
            "s",
            _quantiles("prefixroute_decision_seconds"),
            width=12,
        ),
        _graph(
            "Tokenizer latency",
            "Parsing the body, rendering the chat template and tokenizing. For all endpoints.",
            "s",
            _quantiles("prefixroute_tokenize_seconds", '{model=~"$model"}'),
            width=12,
        ),
    ]


def _queue() -> list[Panel]:
    # A quantile of no requests is NaN, and here that means a wait of zero.
    nobody_waited = f"0 * sum(rate(prefixroute_queue_wait_seconds_count[{_STEP}]))"
    waits = _quantiles("prefixroute_queue_wait_seconds")
    return [
        _graph(
            "Waiting requests",
            "Requests that wait in the router, for all models, and in the chosen engines' own queues.",
            "short",
            {
                "in the router": "sum(prefixroute_queue_requests)",
                "in the engines": f"sum(max by (endpoint) ({_gauge('engine_waiting_requests')}))",
            },
            width=6,
        ),
        _graph(
            "Time in the queue",
            "How long the router held a request. Requests that it did not hold are left out.",
            "s",
            {rank: f"{query} >= 0 or {nobody_waited}" for rank, query in waits.items()},
            width=6,
        ),
        _graph(
            "Saturation",
            "The share of a model's engines that have no room for an uncached request.",
            "percentunit",
            {"{{model}}": 'max by (model) (prefixroute_saturation{model=~"$model"})'},
            width=6,
        ).max(1),
        _graph(
            "Queue exits",
            "Why held requests left the queue. In a pool that keeps up, the reason is `room`.",
            "reqps",
            {"{{reason}}": f"sum by (reason) (rate(prefixroute_queue_exits_total[{_STEP}]))"},
            width=6,
        ),
    ]


def _endpoints() -> list[Panel]:
    def per_endpoint(title: str, description: str, unit: str, combine: str, series: str) -> Panel:
        return _graph(title, description, unit, {"{{endpoint}}": f"{combine} by (endpoint) ({series})"})

    return [
        per_endpoint("Requests", "Requests routed there, scored or not.", "reqps", "sum", _rate("requests")),
        per_endpoint(
            "In flight", "Requests sent there that have not ended.", "short", "sum",
            _gauge("in_flight_requests"),
        ),
        per_endpoint(
            "Queued prefill tokens", "Uncached tokens sent there and not yet computed.", "short", "sum",
            _gauge("queued_tokens"),
        ),
        _graph(
            "Predicted hit rate, by endpoint",
            "An endpoint that stays at zero while it gets requests is probably blind.",
            "percentunit",
            {"{{endpoint}}": _hit_rate("Now", _STEP, " by (endpoint) ")},
        ).max(1),
        per_endpoint(
            "Index size", "The endpoint's blocks in the index. It levels off when the KV cache is full.",
            "short", "max", _gauge("index_blocks"),
        ),
        _graph(
            "Endpoints in trouble",
            "How many are down, ejected, blind (no KV events), drifting (audits differ from predictions) "
            "or tokenize differently from the router.",
            "short",
            {
                "down": f"sum(1 - min by (endpoint) ({_gauge('endpoint_up')}))",
                **{
                    state.replace("_", " "): f"sum(max by (endpoint) ({_gauge('endpoint_' + state)}))"
                    for state in ("ejected", "blind", "drifting", "tokenizer_mismatch")
                },
            },
        ).decimals(0),
    ]  # fmt: skip


def _shared_by(label: str, counter: str) -> dict[str, str]:
    """Splits by a label a count that every replica has, such as an engine's events."""
    return {f"{{{{{label}}}}}": f"sum by ({label}) (max by (endpoint, {label}) ({_rate(counter)}))"}


def _responses() -> list[Panel]:
    failed = _rate("engine_responses", only='status="5xx"')
    checks = f"sum({_rate('pick_checks')})"
    not_followed = _rate("pick_checks", only='result="not_followed"')
    return [
        _graph(
            "Responses",
            "Responses whose status the router saw, after any retry. Behind a gateway it usually sees none.",
            "reqps",
            {"{{status}}": f"sum by (status) ({_rate('responses')})"},
        ).no_value("The router sees no responses"),
        _graph(
            "Responses, by the engines' count",
            "Read from each engine's /metrics. It includes the tries that Envoy repeated elsewhere.",
            "reqps",
            _shared_by("status", "engine_responses"),
        ),
        _graph(
            "Server errors, by endpoint",
            "5xx responses, by the engine's count.",
            "reqps",
            {"{{endpoint}}": f"max by (endpoint) ({failed})"},
        ),
        _graph(
            "Ejections",
            "How often an endpoint was taken out of use, by reason. It returns by itself once it answers.",
            "ops",
            _shared_by("reason", "ejections"),
        ),
        _graph(
            "Picks not followed",
            "The share of sampled requests whose blocks turned up on another endpoint than the picked one.",
            "percentunit",
            {"not followed": _ratio(f"sum({not_followed})", checks)},
        ).max(1),
        _graph(
            "Request bodies in the router",
            "Bytes of bodies that each replica holds or has asked for. Past its budget it routes by load.",
            "bytes",
            {"{{instance}}": "max by (instance) (prefixroute_body_bytes)"},
        ),
    ]


def _events() -> list[Panel]:
    return [
        _graph("Events", "KV events received, by type.", "ops", _shared_by("type", "events"), width=6),
        _graph(
            "Event lag",
            "The age of the last batch when it arrived. Includes the difference between the two clocks.",
            "s",
            {"{{endpoint}}": f"max by (endpoint) ({_gauge('event_lag_seconds')})"},
            width=6,
        ),
        _graph(
            "Event gaps",
            "Gaps in the sequence numbers. A replayed gap costs nothing. After a lost one, the router "
            "forgets that endpoint's blocks.",
            "ops",
            _shared_by("outcome", "event_gaps"),
            width=6,
        ),
        _graph(
            "Index resets",
            "Times that an endpoint's blocks were forgotten, by reason.",
            "ops",
            _shared_by("reason", "index_resets"),
            width=6,
        ),
    ]


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(kinds.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(kinds.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(kinds.VariableOption(text="All", value="$__all"))
    )


def render() -> str:
    board = (
        dashboard.Dashboard("prefixroute")
        .uid("prefixroute")
        .description("Whether requests reach the vLLM server that holds their prefix, and at what cost.")
        .tags(["prefixroute", "vllm"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(kinds.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
        .with_variable(_variable("model", "prefixroute_endpoint_up"))
        .with_variable(_variable("endpoint", 'prefixroute_endpoint_up{model=~"$model"}'))
    )
    rows = {
        "Is cache routing working?": _verdict(),
        "Why requests miss": _misses(),
        "What clients see": _clients(),
        "Latency": _latency(),
        "Queue": _queue(),
        "Endpoints": _endpoints(),
        "Responses and faults": _responses(),
        "KV events": _events(),
    }
    for row, (title, panels) in enumerate(rows.items(), 1):
        board.with_row(dashboard.Row(title).id(100 * row))
        for number, panel in enumerate(panels, 100 * row + 1):
            board.with_panel(panel.id(number))
    built = board.build()
    for variable in built.templating.list_val or ():
        # The SDK gives every variable these, which only interval variables have.
        variable.auto = variable.auto_count = variable.auto_min = None
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
