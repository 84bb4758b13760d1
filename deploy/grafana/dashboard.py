"""The Grafana dashboard. `python -m deploy.generate` writes it to dashboards/prefixroute.json.

With several router replicas, each counts its own requests, so those series are summed. All hear the same
events, so those series take the largest.
"""

import json
import warnings
from string import ascii_uppercase

# The SDK urges its v2 format, which older Grafanas cannot read.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.models import common as options
    from grafana_foundation_sdk.models import dashboard as kinds

_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
_CHOSEN = 'model=~"$model", endpoint=~"$endpoint"'
_STEP, _WHOLE_RANGE = "$__rate_interval", "$__range"

_HIT_RATES = {
    "Predicted": ("cached_tokens", "prompt_tokens"),
    "Audited": ("audit_actual_cached_tokens", "audit_actual_prompt_tokens"),
    "Best possible": ("best_cached_tokens", "prompt_tokens"),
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
    buckets = f"sum by (le) (rate(prefixroute_{histogram}_bucket{labels}[{_STEP}]))"
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 90, 99)}


def _number(title: str, description: str, unit: str, query: str, width: int = 5) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(f"{description} Over the whole time range.")
        .unit(unit)
        .decimals(1)
        .span(width)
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
    """`queries` are by legend."""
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
    return [
        _number(
            "Predicted hit rate",
            "The share of prompt tokens that the index found on the picked endpoint.",
            "percentunit",
            _hit_rate("Predicted", _WHOLE_RANGE),
        ),
        _number(
            "Audited hit rate",
            "The share of prompt tokens that vLLM reported as cached, in a sample of responses. "
            "Needs --enable-prompt-tokens-details.",
            "percentunit",
            _hit_rate("Audited", _WHOLE_RANGE),
        ),
        _number(
            "Best possible hit rate",
            "Had each request gone to its longest match. What predicted lacks of this was traded for load.",
            "percentunit",
            _hit_rate("Best possible", _WHOLE_RANGE),
        ),
        _number(
            "Prefill tokens saved",
            "Prompt tokens that were predicted to be cached, and so were not computed again.",
            "short",
            f"sum(increase(prefixroute_cached_tokens_total{{{_CHOSEN}}}[{_WHOLE_RANGE}]))",
        ),
        _number(
            "Not scored",
            "The share of requests that were routed by load alone.",
            "percentunit",
            "1 - " + _ratio(f"sum({scored})", f"sum({_rate('requests', _WHOLE_RANGE)})"),
            width=4,
        ),
        _graph(
            "Token hit rate",
            "Cached over prompt tokens. Audited is a sample, so it is noisy, but should follow predicted.",
            "percentunit",
            {kind: _hit_rate(kind, _STEP) for kind in _HIT_RATES},
            width=15,
        ).max(1),
        _graph(
            "Not scored, by reason",
            "The share of all requests that were routed by load alone, for each reason.",
            "percentunit",
            {"{{outcome}}": by_reason},
            width=9,
        ).no_value("No unscored requests"),
    ]


def _latency() -> list[Panel]:
    return [
        _graph(
            "Decision latency",
            "From the whole request body to the answer to Envoy, tokenizing included. "
            "For all models and endpoints.",
            "s",
            _quantiles("decision_seconds"),
            width=12,
        ),
        _graph(
            "Tokenizer latency",
            "Parsing the body, rendering the chat template and tokenizing. For all endpoints.",
            "s",
            _quantiles("tokenize_seconds", '{model=~"$model"}'),
            width=12,
        ),
    ]


def _endpoints() -> list[Panel]:
    def per_endpoint(title: str, description: str, unit: str, combine: str, series: str) -> Panel:
        return _graph(title, description, unit, {"{{endpoint}}": f"{combine} by (endpoint) ({series})"})

    return [
        per_endpoint("Requests", "Requests routed there, scored or not.", "reqps", "sum", _rate("requests")),
        per_endpoint(
            "In flight", "Requests booked there that have not ended.", "short", "sum",
            _gauge("in_flight_requests"),
        ),
        per_endpoint(
            "Queued prefill tokens", "Prompt tokens booked there and not yet computed.", "short", "sum",
            _gauge("queued_tokens"),
        ),
        _graph(
            "Predicted hit rate, by endpoint",
            "An endpoint that stays at zero while it gets requests is probably blind.",
            "percentunit",
            {"{{endpoint}}": _hit_rate("Predicted", _STEP, " by (endpoint) ")},
        ).max(1),
        per_endpoint(
            "Index size", "Blocks that the index knows it to hold. Levels off when its cache is full.",
            "short", "max", _gauge("index_blocks"),
        ),
        _graph(
            "Endpoints in trouble",
            "How many are down, blind (no KV events), drifting (audits differ) or tokenize otherwise.",
            "short",
            {
                "down": f"sum(1 - min by (endpoint) ({_gauge('endpoint_up')}))",
                **{
                    state.replace("_", " "): f"sum(max by (endpoint) ({_gauge('endpoint_' + state)}))"
                    for state in ("blind", "drifting", "tokenizer_mismatch")
                },
            },
        ).decimals(0),
    ]  # fmt: skip


def _events() -> list[Panel]:
    def by(label: str, counter: str) -> dict[str, str]:
        return {f"{{{{{label}}}}}": f"sum by ({label}) (max by (endpoint, {label}) ({_rate(counter)}))"}

    return [
        _graph("Events", "KV events received, by type.", "ops", by("type", "events"), width=6),
        _graph(
            "Event lag",
            "The age of the last batch when it arrived. Includes the difference between the two clocks.",
            "s",
            {"{{endpoint}}": f"max by (endpoint) ({_gauge('event_lag_seconds')})"},
            width=6,
        ),
        _graph(
            "Event gaps",
            "Gaps in the sequence numbers. Replayed ones cost nothing; a lost one empties that index.",
            "ops",
            by("outcome", "event_gaps"),
            width=6,
        ),
        _graph(
            "Index resets",
            "Times that an endpoint's blocks were forgotten, by reason.",
            "ops",
            by("reason", "index_resets"),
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
        "Latency": _latency(),
        "Endpoints": _endpoints(),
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
