"""Takes the size, cache and speed of the simulated fleet from a running router's `/status`."""

from collections.abc import Collection, Mapping
from statistics import median_low
from typing import Any

from extproc.errors import ConfigError


def fleet_settings(
    status: Mapping[str, Any], given: Collection[str] = ()
) -> tuple[dict[str, int], list[str]]:
    """Returns values for the flags of `simulate` that were not `given`, and notes on what was assumed.

    Each data-parallel rank is an engine. Simulated engines are all alike, so unequal ones get the median.
    """
    rows = [row for row in status["endpoints"] if not row["drain"]]
    if not rows:
        raise ConfigError("the router has no endpoints; leave out --admin and --config, and give --endpoints")
    settings = {} if "endpoints" in given else {"endpoints": sum(row["ranks"] for row in rows)}
    notes = []
    fields = {"cache_tokens": "kv_tokens", "prefill_rate": "prefill_rate", "block_size": "block_size"}
    for name, field in fields.items():
        if name in given:
            continue
        if values := [row[field] for row in rows if row.get(field) and not _is_guess(row, field)]:
            settings[name] = median_low(values)
            if min(values) != max(values):
                notes.append(
                    f"The engines' {field} is {min(values):,} to {max(values):,}: all get the median."
                )
        else:
            notes.append(f"The router does not know the engines' {field}. Give --{name.replace('_', '-')}.")
    return settings, notes


def _is_guess(row: Mapping[str, Any], field: str) -> bool:
    return field == "prefill_rate" and row.get("is_speed_measured") is False


def learned_speed(status: Mapping[str, Any]) -> dict[str, float]:
    """The fields of `EngineSettings` that the router has learned, and that no flag sets."""
    rows = [row for row in status["endpoints"] if not row["drain"] and row.get("is_speed_measured")]
    fields = {
        "doubling_position": "doubling_position",
        "step_s": "step_seconds",
        "context_s": "context_seconds",
    }
    return {name: median_low(row[field] for row in rows) for name, field in fields.items() if rows}
