"""The answer of `/misses`: which prefixes waste the most prefill, in words that hold no prompt text."""

import time

from scorer.misses import Cause, Finding, MissCounter

_MAX_SHOWN = 20
_FIXES = {
    Cause.DIVERGED: "Move what changes to the end of the prompt, or keep it the same in each request.",
    Cause.EVICTED: (
        "Unless engines have restarted or send no events, add KV cache, by engines or a CPU tier. "
        "`prefixroute simulate` shows what that buys."
    ),
    Cause.EVICTED_WAITING: "The engines get more requests at once than their KV cache holds. Add engines.",
    Cause.ELSEWHERE: "Unless this is shadow mode, the warm engines were too busy. Add engines.",
}


def describe_misses(misses: MissCounter) -> dict[str, object]:
    totals = dict.fromkeys(map(str, Cause), 0)
    for by_cause in misses.totals.values():
        for cause, tokens in by_cause.items():
            totals[cause] += tokens
    now = time.monotonic()
    findings = misses.findings.worst(now)[:_MAX_SHOWN]
    return {
        "prompt_tokens": misses.findings.prompt_tokens,
        "uncached_tokens": totals,
        "findings": [_describe(finding, now) for finding in findings],
    }


def _describe(finding: Finding, now: float) -> dict[str, object]:
    part = next((name for name, _ in finding.parts.most_common() if name), None)
    each = finding.wasted_tokens // finding.requests
    fix = _FIXES[finding.cause]
    if finding.cause is Cause.DIVERGED:
        place = f"{part}, near token {finding.near_token}" if part else f"near token {finding.near_token}"
        summary = f"{place}; about {each:,} tokens after it are the same each time"
        if part == "the tool list":
            fix = "Send the same tools in the same order, with their keys in the same order."
    elif finding.cause is Cause.EVICTED:
        summary = f"the cache is too small; {each:,} tokens a request were evicted before they came back"
    elif finding.cause is Cause.EVICTED_WAITING:
        summary = f"{each:,} tokens a request were cached when it was sent, and gone when its turn came"
    else:
        summary = f"{each:,} tokens a request were cached on another engine"
    return {
        "cause": str(finding.cause),
        "model": finding.model,
        "tenant": finding.tenant,
        "requests": finding.requests,
        "wasted_tokens": finding.wasted_tokens,
        "request_ids": list(finding.request_ids),
        "seconds_ago": round(now - finding.seen_at),
        "part": part,
        "near_token": finding.near_token,
        "same_tokens": each if finding.cause is Cause.DIVERGED else None,
        "summary": summary,
        "fix": fix,
    }
