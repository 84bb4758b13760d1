"""The Grafana dashboard. `python -m deploy.generate` writes it to dashboards/prefixroute.json.

Its first screen answers "is it up, is it fast, is the cache working?". All else is in folded rows.
"""

import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana import queries as q
from deploy.grafana.panels import (
    BLUE,
    GREEN,
    ORANGE,
    RED,
    SOURCE,
    Panel,
    bars,
    dashboard,
    graph,
    kinds,
    names,
    value,
)
from deploy.grafana.queries import ENDPOINT, MODEL, NOW, POOL, ROUTERS, count, rate, ratio, series

_TTFT = "prefixroute_ttft_seconds"
_NO_ENVOY = "Envoy's stats are not scraped"
_NO_TRAFFIC = "No traffic"


def _current_values() -> list[Panel]:
    targets = f"up{{{POOL}}} and on (namespace, job, instance) last_over_time({ROUTERS}[1d])"
    expected = series("endpoint_state", ENDPOINT, 'state!~"draining|starting"')
    faulty = series("endpoint_state", ENDPOINT, 'state=~"down|silent|ejected"')
    listed = f"group by (namespace, endpoint) ({expected} == 1)"
    engines_up = q.share_up(f"{listed} unless on (namespace, endpoint) {faulty} == 1", listed)
    bypass = (q.envoy(each, window=NOW) for each in ("ext_proc_failure_mode_allowed", "downstream_rq_total"))
    up, counts = {0: RED, 0.5: ORANGE, 1: GREEN}, "{{up}} of {{listed}}"
    recent = "Over the last 2 minutes."
    return [
        value(
            "Routers up",
            "Those that answer Prometheus, of those that it scrapes.",
            "percentunit",
            q.share_up(ROUTERS, targets),
            up,
            "Unknown",
            counts,
        ),
        value(
            "Engines up",
            "Those that are healthy and not ejected. Any that start or drain are left out.",
            "percentunit",
            q.or_unknown(f"{engines_up} and on () {ROUTERS}", up="?", listed="?"),
            up,
            "Unknown",
            counts,
        ),
        value("Requests", f"Routed or refused. {recent}", "reqps", q.requests(NOW), {0.001: BLUE}, "Unknown"),
        value(
            "Errors",
            f"Requests that got 5xx, or that the router refused for want of an engine. {recent}",
            "percentunit",
            f"clamp_max({ratio(q.errors(NOW), q.requests(NOW))}, 1)",
            {0: GREEN, 0.001: ORANGE, 0.01: RED},
            _NO_TRAFFIC,
        ),
        value(
            "TTFT p90",
            f"Time to first token, with the router's queue. For all endpoints. {recent}",
            "s",
            q.while_serving(q.quantile(0.9, _TTFT, MODEL, window=NOW)),
            {0: GREEN, 5: ORANGE, 10: RED},
            "No data",
        ),
        value(
            "Hit rate",
            f"Cached over all prompt tokens, by the engines' own count. {recent}",
            "percentunit",
            q.while_serving(q.achieved_hit_rate(window=NOW)),
            {0: ORANGE, 0.25: GREEN},
            "No data",
        ),
        value(
            "Predicted hits",
            f"The hit rate that the router expected. The row on misses explains a gap. {recent}",
            "percentunit",
            q.while_serving(q.predicted_hit_rate(NOW)),
            {0: BLUE},
            "No data",
        ),
        value(
            "Bypass",
            f"Requests that Envoy sent on without the router. It needs Envoy's stats. {recent}",
            "percentunit",
            ratio(*bypass),
            {0: GREEN, 0.001: ORANGE, 0.05: RED},
            "No data",
        ),
    ]


def _trouble() -> list[Panel]:
    def flagged(flag: str) -> str:
        return f"max by (endpoint) ({series(f'endpoint_{flag}', ENDPOINT)} == 1)"

    def over(share: float, counter: str, reasons: str) -> str:
        some = f"sum({rate(counter, POOL, reasons, window=NOW)})"
        return f"sgn({some} > {share} * ({q.requests(NOW)}))"

    def or_none(found: str, label: str, is_known: str) -> str:
        none = f'label_replace(0 * group({is_known}), "{label}", "None", "", "")'
        return q.or_unknown(f"topk(5, {found}) or on () {none}", **{label: "Unknown"})

    faulty = series("endpoint_state", ENDPOINT, 'state=~"down|silent|ejected"')
    flags = {
        "sends no KV events": flagged("blind"),
        "tokenizes differently": flagged("tokenizer_mismatch"),
        "differs from predictions": flagged("drifting"),
    }
    # An endpoint shows only its first trouble, since the later ones often follow from it.
    endpoints = " or on (endpoint) ".join(
        [
            f"2 * max by (endpoint, state) ({faulty} == 1)",
            *(q.any_of("state", {k: v}) for k, v in flags.items()),
        ]
    )
    problems = {
        "No router is up": f"2 * absent({ROUTERS})",
        "A model has no engine": f"2 * group({series('serving_endpoints', MODEL)} == 0)",
        "The router refuses requests": "2 * " + over(0.01, "refused_requests", q.POOL_FAULTS),
        "Token ids were stopped": f"2 * group({series('token_ids_stopped', MODEL)} > 0)",
        "Requests overflow the queue": over(0.01, "queue_exits", 'reason=~"(refused_)?(overdue|full)"'),
        "The config file is broken": f"group({series('config_last_reload_successful', POOL)} == 0)",
        "The router cannot keep up": over(0.01, "unscored_requests", 'reason=~"overloaded|deadline"'),
        "Many requests are not scored": over(
            0.05, "unscored_requests", 'reason!~"no_body|unknown_path|no_tokenizer|overloaded|deadline"'
        ),
        "The proxy ignores picks": f"group({series('picks_not_followed', POOL)} == 1)",
        "Envoy's bootstrap keeps the queue off": f"group({series('queue_off', POOL)} == 1)",
        "Shadow mode: the router only watches": f"0 * group({series('shadow', POOL)} == 1)",
    }
    # An alert that lacks one of these labels is shown for every choice.
    chosen = 'namespace=~"$namespace|", job=~"$job|envoy.*|", model=~"$model|", endpoint=~"$endpoint|"'
    firing = f'ALERTS{{alertname=~"Prefixroute.*", alertstate="firing", {chosen}'
    alerts = (
        f'2 * group by (alertname) ({firing}, severity="critical"}}) or group by (alertname) ({firing}}})'
    )
    return [
        names(
            "Endpoints in trouble",
            "The worst five. `prefixroute status` lists all, with the reasons.",
            or_none(endpoints, "endpoint", ROUTERS),
            "{{endpoint}} {{state}}",
        ),
        names(
            "Problems now",
            "The worst five that are not one endpoint's. They show here before their alerts fire.",
            or_none(q.any_of("problem", problems), "problem", ROUTERS),
            "{{problem}}",
        ),
        names(
            "Alerts firing",
            "The worst five, each of which has a runbook entry. Unknown means that the rules are not loaded.",
            or_none(alerts, "alertname", "prefixroute:objective_target"),
            "{{alertname}}",
        ),
    ]


def _trends() -> list[Panel]:
    hit_rates = {
        "possible": q.possible_hit_rate(),
        "predicted": q.predicted_hit_rate(),
        "achieved": q.achieved_hit_rate(),
    }
    traffic = {
        "requests": q.requests(),
        "errors": q.errors(),
        "without the router": q.envoy("ext_proc_failure_mode_allowed") + " > 0",
    }
    return [
        graph("Requests and errors", "As in the values above.", "reqps", traffic, empty=_NO_TRAFFIC),
        graph(
            "Time to first token",
            "From a request's arrival at the router. For all endpoints. Failed requests are left out.",
            "s",
            q.percentiles(_TTFT, MODEL),
            empty=_NO_TRAFFIC,
        ),
        graph(
            "Hit rates",
            "Achieved is the engines' own count. Possible is the rate if each request had gone to its "
            "longest match. In shadow mode that gain is on offer. Otherwise the router gave it up to avoid "
            "busy engines.",
            "percentunit",
            hit_rates,
            empty=_NO_TRAFFIC,
        ).axis_soft_max(1),
    ]


def _by(label: str, values: str, combine: str = "sum") -> dict[str, str]:
    return {f"{{{{{label}}}}}": f"{combine} by ({label}) ({values})"}


def _counted(
    title: str,
    description: str,
    label: str,
    counter: str,
    *matchers: str,
    width: int = 8,
    are_faults: bool = False,
) -> Panel:
    return bars(title, description, label, f"sum by ({label}) {count(counter, *matchers)}", width, are_faults)


def _heard(
    title: str, description: str, label: str, counter: str, *only: str, are_faults: bool = False
) -> Panel:
    """For a count that every replica has."""
    return bars(
        title, description, label, q.of_engines(count(counter, ENDPOINT, *only), label), 8, are_faults
    )


def _errors() -> list[Panel]:
    def burn(objective: str) -> dict[str, str]:
        chosen = f'{POOL}, model=~"$model|", objective="{objective}"'
        return {window: f"max(prefixroute:burn_rate:{window}{{{chosen}}})" for window in ("5m", "1h", "6h")}

    burning = "At 1 the objective is just met. It pages when 5m and 1h are both above 14.4."
    no_rules = "No traffic, or the rules are not loaded"
    by_envoy = {
        f"{kind}xx": q.envoy("downstream_rq_xx", f'envoy_response_code_class="{kind}"') for kind in (4, 5)
    }
    return [
        graph("Burn rate of the TTFT budget", burning, "short", burn("ttft"), empty=no_rules),
        graph("Burn rate of the error budget", burning, "short", burn("errors"), empty=no_rules),
        graph(
            "What Envoy saw",
            "Its responses after retries, its own included, and the tries that it repeated elsewhere.",
            "reqps",
            by_envoy | {"retries": q.envoy_retries()},
            empty=_NO_ENVOY,
        ),
        _counted(
            "Refusals",
            "Requests that the router answered itself.",
            "reason",
            "tenant_refused_requests",
            MODEL,
        ),
        _heard(
            "5xx, by endpoint",
            "By the engine's own count, so with the tries that Envoy repeated.",
            "endpoint",
            "engine_responses",
            'status="5xx"',
            are_faults=True,
        ),
        _heard(
            "Ejections",
            "An endpoint returns by itself once it answers.",
            "reason",
            "ejections",
            are_faults=True,
        ),
    ]


def _tenants() -> list[Panel]:
    def per_tenant(title: str, description: str, unit: str, part: str, whole: str) -> Panel:
        sums = (f"sum by (tenant) ({rate(f'tenant_{each}', MODEL)})" for each in (part, whole))
        return graph(title, description, unit, {"{{tenant}}": ratio(*sums)})

    return [
        graph(
            "Requests, by tenant",
            "Tenants that the config does not name count as `other`.",
            "reqps",
            _by("tenant", rate("tenant_requests", MODEL)),
        ),
        graph(
            "TTFT p90, by tenant",
            "A slow tenant waits in the queue, misses the cache, or is on a slow engine.",
            "s",
            {"{{tenant}}": q.quantile(0.9, _TTFT, MODEL, "tenant")},
        ),
        per_tenant("Mean wait, by tenant", "Time in the router's queue.", "s", "wait_seconds", "requests"),
        per_tenant(
            "Hit rate, by tenant",
            "As predicted, less what was evicted while requests waited.",
            "percentunit",
            "cached_tokens",
            "prompt_tokens",
        ).axis_soft_max(1),
        graph(
            "Prompt tokens, by tenant",
            "Tokens a second, cached or not.",
            "short",
            _by("tenant", rate("tenant_prompt_tokens", MODEL)),
        ),
        _counted(
            "Refusals, by tenant",
            "For any reason.",
            "tenant",
            "tenant_refused_requests",
            MODEL,
            are_faults=True,
        ),
    ]


def _misses() -> list[Panel]:
    return [
        _counted(
            "Uncached tokens, by cause",
            "What the engines had to compute. `prefixroute misses` lists the worst prefixes.",
            "cause",
            "uncached_tokens",
            MODEL,
        ),
        _counted(
            "Avoidable uncached tokens, by tenant",
            "They were evicted, cached elsewhere, or came after a difference in a known prompt.",
            "tenant",
            "uncached_tokens",
            MODEL,
            'cause!="never_seen"',
        ),
        _counted(
            "Not scored, by reason",
            "Requests that were routed without token ids. Health checks are left out.",
            "outcome",
            "requests",
            ENDPOINT,
            'outcome!~"scored|no_body|unknown_path"',
        ),
    ]


def _queue() -> list[Panel]:
    waiting = {
        "in the router": f"sum({series('queue_requests', POOL)})",
        "in the engines": q.of_engines(series("engine_waiting_requests", ENDPOINT)),
    }
    waits = (
        f"sum(rate({series(f'queue_wait_seconds_{part}', POOL)}[{q.STEP}]))" for part in ("sum", "count")
    )
    return [
        graph(
            "Waiting requests",
            "The router's number is for all models. The KEDA example scales on the sum of both.",
            "short",
            waiting,
        ),
        graph(
            "Saturation",
            "The share of a model's engines with no room for an uncached request. KEDA scales on it too.",
            "percentunit",
            _by("model", series("saturation", MODEL), "max"),
        ).axis_soft_max(1),
        graph(
            "Engines, by state",
            "One that an autoscaler has just added is `starting`.",
            "short",
            {"{{state}}": q.of_engines(series("endpoint_state", ENDPOINT), "state") + " > 0"},
        ).decimals(0),
        graph(
            "Time in the queue",
            "Requests that the router did not hold are left out.",
            "s",
            {"mean": ratio(*waits)},
            12,
            "No request waited",
        ),
        _counted(
            "Queue exits",
            "In a pool that keeps up, all find `room`.",
            "reason",
            "queue_exits",
            POOL,
            width=12,
        ),
    ]


def _endpoints() -> list[Panel]:
    def per_endpoint(title: str, description: str, gauge: str, combine: str = "sum") -> Panel:
        return graph(title, description, "short", _by("endpoint", series(gauge, ENDPOINT), combine))

    return [
        graph(
            "Requests, by endpoint", "Scored or not.", "reqps", _by("endpoint", rate("requests", ENDPOINT))
        ),
        per_endpoint("In flight", "Requests sent there that have not ended.", "in_flight_requests"),
        per_endpoint(
            "Queued prefill tokens", "Uncached tokens sent there and not yet computed.", "queued_tokens"
        ),
        graph(
            "Hit rate, by endpoint",
            "By the engine's own count.",
            "percentunit",
            {"{{endpoint}}": q.achieved_hit_rate("endpoint")},
        ).axis_soft_max(1),
        per_endpoint(
            "Index size", "Its blocks. They level off when its KV cache is full.", "index_blocks", "max"
        ),
        graph(
            "TTFT in the engines",
            "From vLLM's own metrics in this namespace. Time in the router's queue comes on top.",
            "s",
            q.percentiles(
                "vllm:time_to_first_token_seconds", 'namespace=~"$namespace", model_name=~"$model"'
            ),
            empty="The engines are not scraped",
        ),
    ]


def _disaggregation() -> list[Panel]:
    return [
        _counted(
            "Splits", "Requests that were `split`, or why they were not.", "outcome", "splits", POOL, width=6
        ),
        _counted(
            "Prefills", "Prompts computed for a decoder, by result.", "result", "prefills", ENDPOINT, width=6
        ),
        graph(
            "Prefill time",
            "How long the router's calls to prefillers took, in direct mode.",
            "s",
            q.percentiles("prefixroute_prefill_seconds", POOL),
            6,
        ),
        graph(
            "Open prefills",
            "The router's open calls to prefillers, in direct mode.",
            "short",
            {"open": f"sum({series('open_prefills', POOL)})"},
            6,
        ),
    ]


def _versions() -> list[Panel]:
    def share(counter: str, part: str, whole: str = "") -> str:
        rates = (rate(f"version_{counter}", POOL, *filter(None, [only])) for only in (part, whole))
        some, every = (f"sum by ({labels}) ({each})" for each in rates)
        return ratio(f"{some} or 0 * {every}", every)

    def compared(title: str, description: str, unit: str, query: str) -> Panel:
        return graph(title, description, unit, {"{{target}} {{version}}": query}, 6, "No rollout")

    labels = "target, version"
    return [
        compared(
            "Requests, by version",
            "By the model that serves them and its engine's version. There are series only during a rollout.",
            "reqps",
            f"sum by ({labels}) ({rate('version_requests', POOL)})",
        ),
        compared(
            "5xx, by version", "A share of its responses.", "percentunit", share("responses", 'status="5xx"')
        ),
        compared(
            "Response time p90, by version",
            "From the pick to the response's end.",
            "s",
            q.quantile(0.9, "prefixroute_version_response_seconds", POOL, labels),
        ),
        compared(
            "Hit rate, by version",
            "As predicted. A new version starts with empty caches.",
            "percentunit",
            share("tokens", 'count="cached"', 'count="prompt"'),
        ).axis_soft_max(1),
    ]


def _router() -> list[Panel]:
    return [
        graph(
            "Decision latency",
            "From a request's whole body to its pick. It includes tokenizing, but not time in the queue.",
            "s",
            q.percentiles("prefixroute_decision_seconds", POOL),
        ),
        graph(
            "Tokenizer latency",
            "Parsing the body, rendering the chat template and tokenizing.",
            "s",
            q.percentiles("prefixroute_tokenize_seconds", MODEL),
        ),
        graph(
            "CPU",
            "A replica runs one event loop, so it cannot use much more than one core.",
            "percentunit",
            _by("instance", rate("process_cpu_seconds", POOL)),
        ).axis_soft_max(1),
        graph(
            "Memory",
            "Each replica's resident memory, and the request bodies that are part of it.",
            "bytes",
            _by("instance", series("process_resident_memory_bytes", POOL))
            | {"{{instance}} bodies": f"sum by (instance) ({series('body_bytes', POOL)})"},
        ),
        _counted(
            "Picks not followed",
            "Sampled requests whose blocks turned up on another endpoint than this pick.",
            "endpoint",
            "pick_checks",
            ENDPOINT,
            'result="not_followed"',
            are_faults=True,
        ),
        _counted(
            "Token ids",
            "With `send_token_ids`, requests whose ids were `sent`, or why they were not.",
            "outcome",
            "token_ids",
            ENDPOINT,
        ),
    ]


def _events() -> list[Panel]:
    received = {"{{type}}": q.of_engines(rate("events", ENDPOINT), "type")}
    return [
        graph("Events", "KV events received, by type.", "ops", received, 6),
        graph(
            "Event lag",
            "The age of the last batch when it arrived. It includes the difference between the two clocks.",
            "s",
            _by("endpoint", series("event_lag_seconds", ENDPOINT), "max"),
            6,
        ),
        _heard(
            "Event gaps",
            "After a lost one, the router forgets that endpoint's blocks.",
            "outcome",
            "event_gaps",
        ).span(6),
        _heard(
            "Index resets", "Times that an endpoint's blocks were forgotten.", "reason", "index_resets"
        ).span(6),
    ]


def _variable(label: str, source: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({source}, {label})")
        .refresh(kinds.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(kinds.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        # This also matches a series with no such label, as `namespace` outside Kubernetes.
        .all_value(".*")
        .current(kinds.VariableOption(text="All", value="$__all"))
    )


def render() -> str:
    board = (
        dashboard.Dashboard("prefixroute")
        .uid("prefixroute")
        .description("Whether the pool is up, whether it is fast, and whether its caches work.")
        .tags(["prefixroute", "vllm"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(kinds.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
        .with_variable(_variable("namespace", "prefixroute_build_info"))
        .with_variable(_variable("job", series("build_info", 'namespace=~"$namespace"')))
        .with_variable(_variable("model", series("serving_endpoints", POOL)))
        .with_variable(_variable("endpoint", series("endpoint_up", MODEL)))
    )
    for number, panel in enumerate([*_current_values(), *_trouble(), *_trends()], 1):
        board.with_panel(panel.id(number))
    folded = {
        "Errors and objectives": _errors(),
        "Tenants": _tenants(),
        "Why requests miss": _misses(),
        "Queue and autoscaling": _queue(),
        "Endpoints": _endpoints(),
        "Disaggregation": _disaggregation(),
        "Model versions": _versions(),
        "The router": _router(),
        "KV events": _events(),
    }
    for position, (title, panels) in enumerate(folded.items(), 1):
        row = dashboard.Row(title).id(100 * position).collapsed(True)
        for number, panel in enumerate(panels, 100 * position + 1):
            row.with_panel(panel.id(number))
        board.with_row(row)
    built = board.build()
    _close_up([each for each in built.panels if isinstance(each, kinds.RowPanel)])
    for variable in built.templating.list_val or ():
        # The SDK gives every variable these, which only interval variables have.
        variable.auto = variable.auto_count = variable.auto_min = None
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


def _close_up(rows: list[kinds.RowPanel]) -> None:
    """The SDK leaves room for a folded row's panels, and Grafana saves such rows one below the other."""
    for y, row in enumerate(rows, rows[0].grid_pos.y):
        gap = row.grid_pos.y - y
        for each in (row, *row.panels):
            each.grid_pos.y -= gap
