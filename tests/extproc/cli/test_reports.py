"""What the commands print for given answers of the router."""

import re

import pytest
from rich.cells import cell_len

from extproc.cli.explain_report import explanation_lines
from extproc.cli.findings import Verdict, doctor_lines
from extproc.cli.misses_report import misses_lines
from extproc.cli.status_report import status_lines
from extproc.cli.status_watch import recent_lines
from extproc.engines.vllm.engine import VLLM_FIXES

LONG_ADDRESS = "vllm-decode-12.vllm-headless.inference-production.svc.cluster.local:8000"
ODD_TEXT = "\x1b[2J[bold]a\nb\r\x9b\u202e\ud800"
SPELLED_OUT = r"\x1b[2J[bold]a\nb\r\x9b\u202e\ud800"
RELEASED_ROW = {
    "address": "10.0.0.1:8000",
    "health": "up",
    "drain": False,
    "models": ["tiny"],
    "ranks": 1,
    "events_connected": True,
    "block_size": 16,
    "blocks": 100,
    "in_flight": 2,
    "requests": 10,
    "hit_rate": 0.25,
    "problems": [],
}
RATES = {"hit_rate": 0.24, "predicted_hit_rate": 0.25, "audited_hit_rate": 0.24, "possible_hit_rate": 0.75}


def row(**changes):
    return RELEASED_ROW | RATES | {"prompt_tokens": 1000, "responses": {"4xx": 1, "5xx": 0}} | changes


def shown(lines):
    assert all(cell_len(line) <= 100 and line.isprintable() for line in lines), lines
    return "\n".join(lines)


def test_status_labels_its_hit_rates():
    text = shown(status_lines({"endpoints": [row()], **RATES}))
    assert re.search(r"achieved +predicted\n.*\n-+\n10.0.0.1:8000 +up .* 24.0% +25.0%\n", text)
    assert "24.0% achieved, 25.0% predicted, 75.0% possible" in text


def test_shadow_mode_shows_achieved_beside_possible():
    text = shown(status_lines({"endpoints": [row()], "shadow": True, **RATES}))
    assert re.search(r"achieved +possible\n.*\n-+\n.* 24.0% +75.0%\n", text)


def test_status_reads_a_router_of_the_first_release():
    assert re.search(r"10.0.0.1:8000 +up .* 25.0%\n", shown(status_lines({"endpoints": [RELEASED_ROW]})))


@pytest.mark.parametrize("is_shadow", [False, True])
def test_status_fits_with_long_names_and_large_counts(is_shadow):
    large = {
        "blocks": 10**8,
        "requests": 10**11,
        "in_flight": 10**5,
        "responses": {"4xx": 10**9, "5xx": 10**9},
    }
    rows = [
        row(address=LONG_ADDRESS, models=["模型" * 80, ODD_TEXT], drain=True, problems=["blind"], **large),
        row(address="a." * 120 + "b:8000", ranks=8, weight=0.5),
        row(ejected="errors"),
    ]
    problems = [ODD_TEXT, f"{LONG_ADDRESS}: blind"]
    text = shown(status_lines({"endpoints": rows, "shadow": is_shadow, "problems": problems, **RATES}))
    assert f"\n{LONG_ADDRESS}\n" in text and f"Problem: {LONG_ADDRESS}: blind" in text
    assert all(words in text for words in (SPELLED_OUT, " draining ", " ejected ", "8 ranks; weight 0.5"))


def test_the_live_view_reports_recent_traffic_alone():
    before = {"endpoints": [row(), row(address="replaced:1", requests=500)]}
    later = row(requests=25, prompt_tokens=2000, predicted_hit_rate=0.5, possible_hit_rate=0.875)
    later |= {"engine_prompt_tokens": 500, "audited_hit_rate": 0.1}
    after = {
        "endpoints": [
            later,
            row(address="replaced:1", requests=5, predicted_hit_rate=0.05, possible_hit_rate=0.2),
        ]
    }
    assert recent_lines(before, after, 10) == [
        "Last 10 s: 2.0 requests/s; hit rate 10.0% achieved, 40.0% predicted, 60.0% possible."
    ]
    assert recent_lines(after, after, 10) == ["Last 10 s: 0.0 requests/s."]


def test_misses_fits_and_keeps_the_users_text_as_text():
    finding = {
        "cause": "diverged",
        "model": "org/" + "m" * 200,
        "tenant": ODD_TEXT,
        "requests": 1,
        "wasted_tokens": 6200,
        "request_ids": [ODD_TEXT, "界" * 128],
        "summary": "word " * 60,
        "fix": "Move it.",
        "seconds_ago": 12.3,
    }
    uncached = {"never_seen": 100, "evicted": 0, "elsewhere": 0, "diverged": 6200}
    answer = {"prompt_tokens": 10_000, "uncached_tokens": uncached, "findings": [finding]}
    text = shown(misses_lines(answer))
    assert (
        "6,300 of 10,000 prompt tokens (63.0%)" in text
        and "6,200 tokens in 1 request, the last 12 s ago" in text
    )
    assert text.count(SPELLED_OUT) == 2 and text.count("界") == 128
    assert "No prefix wastes" in shown(misses_lines(answer | {"findings": []}))
    assert "no request yet" in shown(misses_lines(answer | {"prompt_tokens": 0}))


def test_doctor_fits_and_breaks_no_flag():
    findings = [Verdict("events (rank 10)", "FAIL", ODD_TEXT + "x" * 200, VLLM_FIXES.no_events, LONG_ADDRESS)]
    text = shown(doctor_lines(findings))
    assert VLLM_FIXES.no_events in " ".join(text.split()) and "5857" in text


def test_explain_names_rank_zero_where_there_are_several():
    numbers = dict.fromkeys(("cached_tokens", "expected_tokens", "score", "in_flight", "queued_tokens"), 0)
    rows = [
        {"address": "a:1", "rank": 0, "cached_tokens_by_rank": [0, 0], "cost": 1.0, **numbers},
        {"address": "b:1", "rank": 0, "cost": None, "skipped": "it drains", **numbers},
    ]
    text = shown(explanation_lines({"prompt_tokens": 9, "picked": "a:1", "why": "so", "endpoints": rows}))
    assert "* a:1 rank 0 " in text and "Picked a:1 rank 0: so." in text
    assert "b:1 rank" not in text and "Skipped b:1: it drains." in text
