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
        if values := [row[field] for row in rows if row.get(field)]:
            settings[name] = median_low(values)
            if min(values) != max(values):
                notes.append(
                    f"The engines' {field} is {min(values):,} to {max(values):,}: all get the median."
                )
        else:
            notes.append(f"The router does not know the engines' {field}. Give --{name.replace('_', '-')}.")
    return settings, notes
