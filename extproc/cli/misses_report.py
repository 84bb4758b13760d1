"""What `prefixroute misses` prints."""

from extproc.cli.layout import Answer, counted, paragraphs, percent, table, wrapped

_CAUSES = {
    "never_seen": "never seen",
    "diverged": "diverged from a known prefix",
    "evicted": "evicted",
    "evicted_waiting": "evicted while waiting",
    "elsewhere": "cached on another engine",
}


def misses_lines(answer: Answer) -> list[str]:
    total, uncached = answer["prompt_tokens"], answer["uncached_tokens"]
    if not total:
        return ["The router has scored no request yet."]
    missed = sum(uncached.values())
    causes = sorted(uncached.items(), key=lambda each: -each[1])
    findings = [_finding(number, each) for number, each in enumerate(answer["findings"], 1)]
    return paragraphs(
        wrapped(
            f"{missed:,} of {total:,} prompt tokens ({percent(missed / total)}) were not cached, "
            "by the router's predictions."
        ),
        table(
            ["cause", "tokens", "of all prompt tokens"],
            ((_CAUSES.get(cause, cause), f"{tokens:,}", percent(tokens / total)) for cause, tokens in causes),
        ),
        *(findings or [["No prefix wastes much prefill."]]),
    )


def _finding(number: int, finding: Answer) -> list[str]:
    lead = f"{number}. "
    indent = " " * len(lead)
    waste = f"{counted(finding['wasted_tokens'], 'token')} in {counted(finding['requests'], 'request')}"
    if (seconds := finding.get("seconds_ago")) is not None:
        waste += f", the last {seconds:.0f} s ago"
    details = {
        "Model": finding["model"],
        "Tenant": finding["tenant"],
        "Found": finding["summary"],
        "Fix": finding["fix"],
        "Samples": ", ".join(finding["request_ids"]),
    }
    cause: str = finding["cause"]
    lines = wrapped(f"{_CAUSES.get(cause, cause).capitalize()}: {waste}", lead)
    for label, text in details.items():
        lines += wrapped(text, f"{indent}{label:<9}") if text else []
    return lines
