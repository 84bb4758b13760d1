"""The checks of `prefixroute doctor` for engines other than vLLM, and for those that send no events."""

import secrets

from extproc.cli.findings import Verdict, failed, judged, passed, skipped
from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint

_PROBE_WORDS = 300
_NO_HIT_FIX = "turn on the engine's prefix cache; without one, routing cannot save any work"


async def check_load(endpoint: Endpoint) -> Verdict:
    """The router also works with no reports, by counting its own requests."""
    engine = endpoint.engine
    try:
        metrics = await engine.metrics(endpoint.target)
    except EngineError as error:
        return skipped("load", f"{error}; {engine.fixes.no_load}")
    if not metrics.reports:
        return skipped("load", f"none in its metrics; {engine.fixes.no_load}")
    tokens = sum(report.kv_capacity_tokens or 0 for report in metrics.reports.values())
    found = f"reported, with a cache of {tokens} tokens" if tokens else "reported, but not its cache size"
    if metrics.totals is None and engine.fixes.no_totals:
        found += f"; {engine.fixes.no_totals}"
    return passed("load", found)


async def check_cache(endpoint: Endpoint, position: int | None, seconds: float) -> Verdict:
    """Sends a new prompt twice. Estimates are of use only if the second one hits."""
    engine = endpoint.engine
    prompt = secrets.token_hex(6) + " the" * min(_PROBE_WORDS, endpoint.context_tokens // 2)
    body = {"model": endpoint.base_name, "prompt": prompt, "max_tokens": 1}
    try:
        for _ in range(2):
            usage = await engine.send(endpoint.target, "/v1/completions", body, seconds, position)
    except EngineError as error:
        if error.status == 404:
            return skipped("cache", "the engine serves no completions")
        return failed("probe", str(error), "see the engine's log for why it refuses a plain completion")
    if usage is None:
        return skipped("cache", f"no audit can correct the estimates; {engine.fixes.no_cached_tokens}")
    found = f"a repeated prompt hit {usage.cached_tokens} of {usage.prompt_tokens} tokens"
    return judged("cache", usage.cached_tokens > 0, found, _NO_HIT_FIX)
