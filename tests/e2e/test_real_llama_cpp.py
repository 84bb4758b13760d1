"""Real llama.cpp servers, which send no events. Opt in with PREFIXROUTE_TEST_LLAMA_SERVER, their program."""

import random
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

from fleetsim.stack import MODEL, Stack, plain_envoy
from tests.e2e.clients import chat, send, text
from tests.e2e.real_llama_cpp import LLAMA_SERVER, start_servers
from tests.waiting import eventually

pytestmark = [
    pytest.mark.skipif(not LLAMA_SERVER, reason="set PREFIXROUTE_TEST_LLAMA_SERVER to llama-server's path"),
    pytest.mark.one_transport,
]
CHATS, TURNS = 24, 4


@pytest.fixture
def pool():
    with Stack() as stack:
        servers = start_servers(stack, 2, "--ctx-size 8192 --metrics")
        yield SimpleNamespace(stack=stack, servers=servers)


def talk(envoy):
    """Takes the chats in a new order for each turn. Returns each chat's answers."""
    bodies = [chat(text(300), max_tokens=8, temperature=0) for _ in range(CHATS)]
    answers, rng = [[] for _ in bodies], random.Random(0)
    for _ in range(TURNS):
        for number in rng.sample(range(CHATS), CHATS):
            answer = send(envoy, bodies[number])
            assert answer.status == 200, answer.body
            answers[number].append(answer)
            said = answer.json["choices"][0]["message"]
            bodies[number]["messages"] += [said, {"role": "user", "content": text(20)}]
    return answers


def prompt_tokens(answer):
    return answer.json["usage"]["prompt_tokens"]


def hit_rate(answers):
    """What the servers report, over all turns but the first."""
    later = [answer for turns in answers for answer in turns[1:]]
    return sum(each.cached_tokens for each in later) / sum(map(prompt_tokens, later))


@pytest.mark.parametrize("tokenizer", [True, False], ids=["tokenizer", "no tokenizer"])
def test_chats_stay_on_their_server_which_reports_the_hits(pool, tokenizer):
    source = {"tokenizer": str(pool.stack.tokenizer)} if tokenizer else {"tokenize": "none"}
    router = pool.stack.start_router(
        pool.servers,
        models=[{"name": MODEL, **source}],
        expect_events=False,
        response_headers=True,
        audit_share=1,
        deadline_seconds=20,
    )
    envoy = pool.stack.start_envoy(router)
    eventually(lambda: "x-prefixroute-reason" in send(envoy, chat()).headers)

    answers = talk(envoy)
    homes = [{answer.headers["x-prefixroute-endpoint"] for answer in turns} for turns in answers]
    assert [len(each) for each in homes] == [1] * CHATS
    assert set().union(*homes) == {server.address for server in pool.servers}
    for turns in answers:
        assert turns[-1].headers["x-prefixroute-reason"] == ("scored" if tokenizer else "no_tokenizer")
        for before, after in pairwise(turns):
            assert after.cached_tokens >= prompt_tokens(before)

    assert [(row["engine"], row["problems"]) for row in router.status().values()] == [("other", [])] * 2
    assert router.metric("index_blocks") == router.metric("cached_tokens_total") == 0
    if tokenizer:
        estimated, cached = (
            router.metric("audit_estimate_tokens_total", count=each) for each in ("estimated", "cached")
        )
        assert 0.8 * cached < estimated <= cached
    argv = [sys.executable, "-m", "extproc", "doctor", "--config", router.config_path]
    doctor = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert doctor.returncode == 0 and "a repeated prompt hit" in doctor.stdout, doctor.stdout
    print(f"\nhit rate of later turns: {hit_rate(answers):.1%}\n{doctor.stdout}")


def test_round_robin_loses_hits_on_the_same_traffic(pool):
    envoy = pool.stack.start_envoy_with(plain_envoy(server.address for server in pool.servers))
    answers = talk(envoy)
    missed = [
        after.cached_tokens < prompt_tokens(before) for turns in answers for before, after in pairwise(turns)
    ]
    assert sum(missed) > CHATS / 2
    print(f"\nhit rate of later turns: {hit_rate(answers):.1%}; {sum(missed)} of {len(missed)} missed")
