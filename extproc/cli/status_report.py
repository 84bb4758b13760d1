"""What `prefixroute status` prints."""

from collections import defaultdict

from extproc.cli.layout import Answer, counted, paragraphs, percent, table, wrapped
from extproc.engines.kinds import DEFAULT_KIND, KINDS

_SHOWN_MODELS = 3
_GUESSED_SPEED = "No prefill has been timed yet, so the engines' speed is a guess."


def status_lines(answer: Answer) -> list[str]:
    return paragraphs(
        endpoint_table(answer),
        engine_lines(answer),
        speed_lines(answer),
        fleet_lines(answer),
        removal_lines(answer),
        problem_lines(answer),
    )


def endpoint_table(answer: Answer) -> list[str]:
    if not answer["endpoints"]:
        return ["The router has no endpoints. Check `endpoints` and `discovery`."]
    rates = (
        {"hit rate\nnow": "hit_rate", "hit rate\npossible": "possible_hit_rate"}
        if answer.get("shadow")
        else {"predicted\nhit rate": "hit_rate", "audited\nhit rate": "audited_hit_rate"}
    )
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


def _rate(row: Answer, key: str) -> str | None:
    if key == "hit_rate" and row.get("estimated") and row.get("estimated_hit_rate"):
        return f"~{percent(row['estimated_hit_rate'])}"
    return percent(row.get(key))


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
    if weight not in (None, 1):
        parts.append(f"weight {weight:g}")
    return "; ".join(parts)


def fleet_lines(answer: Answer) -> list[str]:
    lines = []
    if answer.get("shadow"):
        lines += wrapped("Shadow mode: the router scores and counts requests, and steers none.")
    if answer.get("hit_rate") is not None:
        rates = predicted_rates(answer["hit_rate"], answer.get("possible_hit_rate"), answer.get("shadow"))
        audited = answer.get("audited_hit_rate")
        audit = "none audited yet" if audited is None else f"{percent(audited)} audited"
        if estimated := answer.get("estimated_hit_rate"):
            rates += f"; {percent(estimated)} estimated where there are no events"
        lines += wrapped(f"Hit rate since the start: {rates}; {audit}.")
    if queue := answer.get("queue"):
        waiting = counted(queue["requests"], "request")
        lines += wrapped(f"Queue: {waiting} waiting. The fleet is {queue['saturation']:.0%} saturated.")
    return lines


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


def predicted_rates(hit_rate: float, possible: float | None, is_shadow: bool | None) -> str:
    if is_shadow:
        return f"{percent(hit_rate)} now, {percent(possible)} possible (both predicted)"
    return f"{percent(hit_rate)} predicted" + ("" if possible is None else f", {percent(possible)} possible")


def problem_lines(answer: Answer) -> list[str]:
    problems = [
        f"{row['address']}: {', '.join(row['problems'])}" for row in answer["endpoints"] if row["problems"]
    ]
    return [line for each in (*problems, *answer.get("problems", ())) for line in wrapped(each, "Problem: ")]
