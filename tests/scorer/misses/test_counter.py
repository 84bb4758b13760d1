"""The causes of misses, on made-up token ids."""

import numpy as np
import pytest

from scorer import Prompt, Request
from scorer.misses import Cause, MissCounter
from scorer.misses.parts import name_part


@pytest.fixture
def new():
    rng = np.random.default_rng(1)
    return lambda count: rng.integers(0, 50_000, count, dtype=np.uint32)


def add(counter, *pieces, cached=0, best=0, tenant="", now=1.0, **more):
    request = Request("m", (Prompt(np.concatenate(pieces)),), **more)
    miss = counter.add(request, cached, best, 16, now, tenant, "id")
    assert sum(miss.tokens.values()) == request.prompt_tokens - cached
    assert min(miss.tokens.values()) >= 0
    return {str(cause): tokens for cause, tokens in miss.tokens.items() if tokens}


def test_each_stretch_of_a_prompt_has_its_cause(new):
    counter, first = MissCounter(), new(1600)
    assert add(counter, first) == {"never_seen": 1600}
    assert add(counter, first, new(100), cached=320, best=800) == {
        "elsewhere": 480,
        "evicted": 800,
        "never_seen": 100,
    }
    # The engine always computes the block that ends a prompt, so that one was not evicted.
    assert add(counter, first, cached=1584) == {"never_seen": 16}
    assert add(counter, first, salt="other") == {"never_seen": 1600}


def test_a_timestamp_is_found_in_mixed_traffic_also_where_it_shifts_the_rest(new):
    counter, opening, rules, shared = MissCounter(["bot"]), new(41), new(6200), new(2000)
    for turn in range(30):
        add(counter, opening, new(3 + turn % 4), rules, new(200), cached=32 * bool(turn), tenant="bot")
        for tenant in "abc":
            add(counter, shared, new(3000), cached=2000 * bool(turn or tenant != "a"), tenant=tenant)
    (finding,) = counter.findings.worst(2)
    assert (finding.cause, finding.tenant, finding.near_token, finding.requests) == (
        "diverged",
        "bot",
        41,
        29,
    )
    assert finding.wasted_tokens / 29 == pytest.approx(6200, rel=0.03)
    assert set(counter.totals) == {("m", "bot"), ("m", "other")}
    assert counter.findings.worst(1000) == []


def test_shuffled_tools_are_one_finding(new):
    counter, opening, tools, rng = (
        MissCounter(),
        new(100),
        [new(300) for _ in range(12)],
        np.random.default_rng(2),
    )
    for _ in range(40):
        add(counter, opening, *(tools[at] for at in rng.permutation(12)), new(100), cached=96, best=96)
    findings = [each for each in counter.findings.worst(2) if each.cause is Cause.DIVERGED]
    assert [(each.requests, 96 <= each.near_token <= 112) for each in findings] == [(39, True)]


@pytest.mark.parametrize(("is_kept", "causes"), [(True, []), (False, [Cause.EVICTED])])
def test_chats_are_healthy_unless_the_cache_loses_them(new, is_kept, causes):
    counter, chats = MissCounter(), [new(1000) for _ in range(20)]
    for turn in range(6):
        for number, before in enumerate(chats):
            chats[number] = np.concatenate([before, new(200)])
            add(counter, chats[number], cached=len(before) // 16 * 16 * bool(turn and is_kept))
    assert [finding.cause for finding in counter.findings.worst(2)] == causes


def test_findings_are_bounded_whatever_the_tenants(new):
    counter, prompt = MissCounter(), new(64)
    for number in range(5000):
        add(counter, prompt, tenant=f"{number}" + "x" * 999)
    assert len(counter.findings._by_key) <= 1024
    assert len(counter.totals) == 1


BODY = {
    "tools": [{"name": "get_weather", "description": "Tells the weather in a city"}],
    "messages": [
        {"role": "system", "content": "Today is 2026-01-02 09:15.\nYou are a careful assistant."},
        {"role": "user", "content": [{"type": "text", "text": "What shall I wear tomorrow?"}]},
    ],
}


@pytest.mark.parametrize(
    ("before", "after", "part"),
    [
        (
            "<|system|>Today is 2026-01-02 09:",
            "15.\nYou are a careful assistant.<|end|>",
            "the system message",
        ),
        ('<tools>\n{\n  "name": "', 'get_weather",\n  "description": "Tells', "the tool list"),
        ("What shall I wear tomorrow?", "<|end|><|assistant|>", "message 2 (user)"),
        ("<|start of the template|>", "Knowledge cutoff: June", None),
    ],
)
def test_the_part_is_named(before, after, part):
    assert name_part(BODY, before, after) == part


def test_a_small_cache_shows_though_no_tenant_wastes_much(new):
    counter, chats = MissCounter(), [new(1000) for _ in range(40)]
    for _ in range(3):
        for tenant, prompt in enumerate(chats):
            add(counter, prompt, tenant=str(tenant))
    assert [(each.cause, each.tenant, each.requests) for each in counter.findings.worst(2)] == [
        ("evicted", None, 80)
    ]


@pytest.mark.parametrize(("corpus", "length"), [(200, 120), (60, 600)])
def test_retrieved_passages_are_no_finding(new, corpus, length):
    counter, opening, rng = MissCounter(), new(320), np.random.default_rng(3)
    passages = [new(length) for _ in range(corpus)]
    for _ in range(150):
        chosen = (passages[at] for at in rng.choice(corpus, 8, replace=False))
        add(counter, opening, *chosen, new(30), cached=320)
    assert [each for each in counter.findings.worst(2) if each.cause is Cause.DIVERGED] == []


def test_deferred_prompts_are_counted_before_anything_is_read(new):
    counter, prompt = MissCounter(), new(1600)
    assert not counter.defer(lambda: add(counter, prompt), 6000)
    assert not counter.defer(lambda: add(counter, prompt, new(100)), 6000)
    totals = counter.totals["m", "other"]
    assert (totals[Cause.NEVER_SEEN], totals[Cause.EVICTED]) == (1700, 1600)
    assert counter.defer(lambda: add(counter, new(50)), 1 << 20)
    assert counter.findings.prompt_tokens == 3350
    assert any(counter.defer(lambda: None, 0) for _ in range(20))


def test_a_long_cached_prefix_is_remembered_whoever_cached_it(new):
    counter, first = MissCounter(), new(32_000)
    assert add(counter, first, cached=24_000) == {"never_seen": 8000}
    assert add(counter, first, new(100), cached=24_000) == {"evicted": 8000, "never_seen": 100}
    assert add(counter, first[:1616], new(100)) == {"evicted": 1616, "never_seen": 100}
