"""What `prefixroute status` prints."""

from collections import defaultdict

from extproc.cli.layout import Answer, counted, paragraphs, percent, table, wrapped
from extproc.engines.kinds import DEFAULT_KIND, KINDS

_SHOWN_MODELS = 3
RATES = {
    "audited": ("achieved", "engine_prompt_tokens"),
    "predicted": ("predicted", "prompt_tokens"),
    "possible": ("possible", "prompt_tokens"),
}
"""The name of each hit rate, and the tokens of which it is a share."""
_MOSTLY = {
    "queue": "waiting for its share in the router's queue",
    "cache": "computing what missed the cache; `prefixroute misses` says why",
    "engine": "on a slow or busy engine, above all {slowest_endpoint}",
}
_GUESSED_SPEED = "No prefill has been timed yet, so the engines' speed is a guess."


def status_lines(answer: Answer) -> list[str]:
    return paragraphs(
        endpoint_table(answer),
        engine_lines(answer),
        speed_lines(answer),
        fleet_lines(answer),
        tenant_lines(answer),
        removal_lines(answer),
        problem_lines(answer),
    )


def endpoint_table(answer: Answer) -> list[str]:
    if not answer["endpoints"]:
        return ["The router has no endpoints. Check `endpoints` and `discovery`."]
    beside = "possible" if answer.get("shadow") else "predicted"
    rates = {"achieved\nhit rate": "audited_hit_rate", f"{beside}\nhit rate": f"{beside}_hit_rate"}
    return table(
        ["endpoint", "state", "events", "blocks", "in\nflight", "requests", "4xx", "5xx", *rates],
        (
            (
                row["address"],
                _state(row),
                "yes" if row["events_connected"] else "none",
                row["blocks"],
                row["in_flight"],
                row["requests"],
                row.get("responses", {}).get("4xx"),
                row.get("responses", {}).get("5xx"),
                *(_rate(row, key) for key in rates.values()),
            )
            for row in answer["endpoints"]
        ),
    )


def _rate(row: Answer, key: str) -> str:
    if key != "predicted_hit_rate":
        return percent(row.get(key))
    return "~" * bool(row.get("estimated_hit_rate")) + percent(row.get(key, row["hit_rate"]))


def _state(row: Answer) -> str:
    if row["health"] != "up":
        return str(row["health"])
    return "ejected" if row.get("ejected") else "draining" if row["drain"] else "up"


def engine_lines(answer: Answer) -> list[str]:
    """Says what the engines serve and how they are set up, once for all that are alike."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for row in answer["endpoints"]:
        alike[_described(row)].append(row["address"])
    return [
        line
        for description, names in alike.items()
        for line in wrapped(f"{', '.join(names) if len(alike) > 1 else 'Every endpoint'}: {description}.")
    ]


def speed_lines(answer: Answer) -> list[str]:
    if not (rows := [row for row in answer["endpoints"] if row.get("is_speed_measured")]):
        return wrapped(_GUESSED_SPEED) if answer["endpoints"] else []
    return table(
        [
            "endpoint",
            "prefill,\ntokens/s",
            "half that\nat token",
            "decode\nstep, ms",
            "per 100k of\ncontext, ms",
        ],
        (
            (
                row["address"],
                row["prefill_rate"],
                row["doubling_position"],
                f"{row['step_seconds'] * 1e3:.3g}",
                f"{row['context_seconds'] * 1e8:.3g}",
            )
            for row in rows
        ),
    )


def _described(row: Answer) -> str:
    models, weight = row["models"], row.get("weight")
    parts = [", ".join(models[:_SHOWN_MODELS]) or "no model is known"]
    if len(models) > _SHOWN_MODELS:
        parts[0] += f" and {len(models) - _SHOWN_MODELS} more"
    if (kind := row.get("engine")) in KINDS and kind != DEFAULT_KIND:
        parts.append(KINDS[kind].title)
    if row.get("role", "both") != "both":
        parts.append(f"role {row['role']}")
    if row.get("estimated"):
        parts.append("no events, so its hits are estimated (~)")
    if row["block_size"]:
        parts.append(f"blocks of {row['block_size']} tokens")
    if row.get("kv_tokens"):
        parts.append(f"a KV cache of {row['kv_tokens']:,} tokens{' a rank' * (row['ranks'] > 1)}")
    if row["ranks"] > 1:
        parts.append(f"{row['ranks']} ranks")
    if seconds := row.get("protected_seconds"):
        parts.append(f"a paused session is protected for {seconds:.0f} s")
    if row.get("holds_back_sessions"):
        parts.append("its cache is full of such sessions, so new ones wait")
    if weight not in (None, 1):
        parts.append(f"weight {weight:g}")
    return "; ".join(parts)


def fleet_lines(answer: Answer) -> list[str]:
    lines = []
    if answer.get("shadow"):
        lines += wrapped("Shadow mode: the router scores and counts requests, and steers none.")
    if rates := hit_rates(answer):
        lines += wrapped(f"Hit rate since the start: {rates}.")
    if (evicted := answer.get("evicted_waiting_tokens", 0) / (answer.get("prompt_tokens") or 1)) >= 0.001:
        lines += wrapped(f"{percent(evicted)} of prompt tokens were evicted while their request waited.")
    if (queue := answer.get("queue")) and queue.get("off"):
        lines += wrapped(f"Queue: off, since {queue['off']}.")
    elif queue:
        waiting = counted(queue["requests"], "request")
        lines += wrapped(f"Queue: {waiting} waiting. The fleet is {queue['saturation']:.0%} saturated.")
    return lines


def tenant_lines(answer: Answer) -> list[str]:
    rows = answer.get("tenants", [])
    times = {"TTFT\np50, s": "ttft_p50", "TTFT\np90, s": "ttft_p90"}
    times |= {"in our\nqueue, s": "queue", "cache\nmisses, s": "cache", "in the\nengine, s": "engine"}
    has_models = len({row["model"] for row in rows}) > 1
    cells, notes = [], []
    for row in rows:
        name = f"{row['tenant']} on {row['model'] or 'no known model'}" if has_models else row["tenant"]
        seconds = (
            None if (value := row[f"{key}_seconds"]) is None else f"{value:.2f}" for key in times.values()
        )
        cells.append((name, row["requests"], row["refused"], percent(row["hit_rate"]), *seconds))
        if row["mostly"]:
            notes += wrapped(f"{name} spends most of its TTFT {_MOSTLY[row['mostly']].format_map(row)}.")
    headings = ["last 5 minutes\ntenant", "requests", "refused", "hit\nrate", *times]
    return table(headings, cells) + notes if rows else []


def removal_lines(answer: Answer) -> list[str]:
    lines = []
    for row in answer["endpoints"]:
        if row.get("safe_to_stop"):
            lines += wrapped(f"{row['address']} is drained, and safe to stop.")
        elif row["drain"]:
            lines += wrapped(f"{row['address']} is draining: {'; '.join(row.get('drain_waits_for', ()))}.")
        elif row.get("cheapest_to_remove"):
            held = f"{counted(row['conversations'], 'conversation')} of {row['conversation_tokens']:,} tokens"
            lines += wrapped(f"{row['address']} would cost least to remove: it has {held} in all.")
    return lines


def hit_rates(answer: Answer) -> str:
    rates = ((answer.get(f"{key}_hit_rate"), name) for key, (name, _) in RATES.items())
    return ", ".join(f"{percent(rate)} {name}" for rate, name in rates if rate is not None)


def problem_lines(answer: Answer) -> list[str]:
    return [line for each in answer.get("problems", ()) for line in wrapped(each, "Problem: ")]
