"""What `prefixroute explain` prints, for one request and for two."""

import json
from collections import defaultdict

from extproc.cli.layout import Answer, escaped, paragraphs, table, wrapped

_ESTIMATED = "~ is an estimate. That endpoint sends no events, so what we sent it counts as probably cached."
_GUESSED = "No prefill has been timed yet, so the seconds rest on a guess of the engines' speed."


def explanation_lines(answer: Answer) -> list[str]:
    rows, picked, split = answer["endpoints"], answer["picked"], answer.get("split")
    marks = {split and split["prefiller"]: "P ", picked: "* "}
    skipped: defaultdict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row["cost"] is None:
            skipped[row.get("skipped") or "not a candidate"].append(row["address"])
    costs = table(
        [
            "  endpoint",
            "cached",
            "with\nbookings",
            "score",
            "in\nflight",
            "queued\ntokens",
            "TTFT,\ns",
            "cost,\ns",
        ],
        (
            (
                marks.get(row["address"], "  ") + _named(row),
                f"~{row['estimated_tokens']}" if row.get("estimated_tokens") else row["cached_tokens"],
                row["expected_tokens"],
                f"{row['score']:.2f}",
                row["in_flight"],
                row["queued_tokens"],
                *(
                    None if row.get(key) is None else f"{row[key]:.3f}"
                    for key in ("predicted_ttft_seconds", "cost")
                ),
            )
            for row in rows
        ),
    )
    name = next((_named(row) for row in rows if row["address"] == picked), "none")
    chosen = f", for {answer['model']} in version {answer['version']}" if "model" in answer else ""
    return paragraphs(
        wrapped(f"{answer['prompt_tokens']} prompt tokens{chosen}"),
        costs,
        wrapped(_ESTIMATED) if any(row.get("estimated_tokens") for row in rows) else [],
        [] if any(row.get("is_speed_measured") for row in rows) else wrapped(_GUESSED),
        [line for why, names in skipped.items() for line in wrapped(f"Skipped {', '.join(names)}: {why}.")],
        wrapped(f"Picked {name}: {answer['why']}."),
        _split_lines(split) if split else [],
    )


def _split_lines(split: Answer) -> list[str]:
    verdict = f"Prefill on {split['prefiller']}" if split["prefiller"] else "Not split"
    lines = wrapped(f"{verdict}: {split['why']}.")
    if costs := split["costs"]:
        parts = ("wait", "compute", "stall", "transfer", "total")
        lines += table(["", *parts], ((way, *(f"{costs[way][part]:.3f}" for part in parts)) for way in costs))
    return lines


def _named(row: Answer) -> str:
    has_ranks = row["rank"] or "cached_tokens_by_rank" in row
    return f"{row['address']} rank {row['rank']}" if has_ranks else str(row["address"])


def comparison_lines(answer: Answer) -> list[str]:
    shared, first, second = answer["shared_tokens"], answer["first_tokens"], answer["second_tokens"]
    if answer["differs_in"]:
        lines = [f"The requests differ in {' and '.join(answer['differs_in'])}, so they share no blocks."]
    elif shared == min(first, second):
        return [f"The prompts never part: they have {first} and {second} tokens, and share {shared}."]
    else:
        lines = [f"The prompts part after {shared} tokens."]
        # These are not wrapped, because the difference may be a space.
        for label, key in (("both", "before"), ("first", "first"), ("second", "second")):
            if answer[key] is not None:
                lines.append(f"  {label:<7}{escaped(json.dumps(answer[key], ensure_ascii=False))}")
    return [
        *lines,
        f"That costs the second request up to {min(first, second) - shared} of its {second} tokens.",
    ]
