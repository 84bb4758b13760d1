"""A canary with another chat template, under steady traffic through Envoy. No request may fail."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from tests.e2e.clients import chat, send, text
from tests.e2e.modes import start_envoys
from tests.stack import Stack
from tests.waiting import eventually

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }} says {{ m.content }}<|im_end|>{% endfor %}"
)
TURNS = 4
SETTINGS = {"audit_share": 1, "response_headers": True}


@pytest.fixture(scope="module")
def fakes():
    """Each serves `tiny`, and a name of its version's."""
    with Stack() as stack:
        old = stack.start_fakes(2, aliases=["v1"])
        yield *old, *stack.start_fakes(1, aliases=["v2"], chat_template=TEMPLATE)


class Traffic:
    """Conversations of a few turns, through an Envoy of each body mode. Each turn notes its version."""

    def __init__(self, envoys, model, canary):
        self._envoys, self._model, self._canary = itertools.cycle(envoys), model, canary
        self.conversations = []

    def begin(self):
        self.conversations.append(conversation := (chat(text(60), model=self._model), []))
        return self.go_on(conversation)

    def go_on(self, conversation):
        body, versions = conversation
        answer = send(next(self._envoys), body)
        assert answer.status == 200, answer.body
        versions.append("v2" if answer.endpoint == self._canary.address else "v1")
        body["messages"] += [answer.json["choices"][0]["message"], {"role": "user", "content": text(20)}]
        return conversation

    @contextmanager
    def steady(self):
        def run():
            while not stop.is_set():
                conversation = self.begin()
                for _ in range(TURNS - 1):
                    stop.wait(0.02)
                    self.go_on(conversation)

        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run)
            try:
                yield
            finally:
                stop.set()
            running.result()

    def begin_on_both(self):
        """Returns conversations that have had one turn, at least three on each version."""
        begun = []
        while min(sum(versions == [each] for _, versions in begun) for each in ("v1", "v2")) < 3:
            assert len(begun) < 200
            begun.append(self.begin())
        return begun

    def changed_version(self):
        return [versions for _, versions in self.conversations if len(set(versions)) > 1]


def assert_exact(router, envoy, conversations):
    """The router has had every audited prompt's length right, and predicts each conversation's hit."""
    for body, _ in conversations:
        predicted = {}
        while (answer := send(envoy, body)).endpoint not in predicted:
            whole_blocks = (answer.json["usage"]["prompt_tokens"] - 1) // 16 * 16
            eventually(partial(predicts, router, body, answer.endpoint, whole_blocks))
            predicted[answer.endpoint] = whole_blocks
        assert answer.cached_tokens == predicted[answer.endpoint] > 0
    eventually(lambda: not router.metric("in_flight_requests"))
    ours, theirs = (router.metric(f"audit_{side}_prompt_tokens_total") for side in ("predicted", "actual"))
    assert ours == theirs > 0
    assert not router.metric("unscored_requests_total")


def predicts(router, body, address, tokens):
    return any(
        (row["address"], row["cached_tokens"]) == (address, tokens)
        for row in router.explain(body)["endpoints"]
    )


def wait_until_routed(envoys, model):
    for envoy in envoys.values():
        eventually(lambda envoy=envoy: "x-prefixroute-endpoint" in send(envoy, chat(model=model)).headers)


def test_a_canary_under_the_same_name_is_scored_exactly_with_no_setting(fakes):
    with Stack() as stack:
        router = stack.start_router(fakes[:2], **SETTINGS)
        envoys = start_envoys(stack, router)
        traffic = Traffic(envoys.values(), "tiny", fakes[2])
        wait_until_routed(envoys, "tiny")
        before = [traffic.begin() for _ in range(8)]
        with traffic.steady():
            router.write_config(endpoints=[each.address for each in fakes])
            eventually(lambda: router.status().get(fakes[2].address, {}).get("events_connected"))
            eventually(lambda: router.status()[fakes[2].address]["health"] == "up")
            begun = before + traffic.begin_on_both()
            for conversation in begun * 2:
                traffic.go_on(conversation)
        assert not traffic.changed_version()
        assert_exact(router, envoys["buffered"], begun)
        rows = router.status().values()
        assert not any("tokenizer mismatch" in row["problems"] or row["estimated"] for row in rows)
        assert len({row["version"] for row in rows}) == 2


def test_weights_reload_and_conversations_stay_also_over_a_restart(fakes):
    def rewrites(old, new):
        return [{"model": "chat", "to": [{"model": "v1", "weight": old}, {"model": "v2", "weight": new}]}]

    with Stack() as stack:
        models = [
            {"name": "v1", "tokenizer": str(stack.tokenizer)},
            {"name": "v2", "tokenizer": str(stack.tokenizer), "chat_template": TEMPLATE},
        ]
        router = stack.start_router(fakes, models=models, rewrites=rewrites(2, 1), **SETTINGS)
        envoys = start_envoys(stack, router)
        envoy, traffic = envoys["buffered"], Traffic(envoys.values(), "chat", fakes[2])
        wait_until_routed(envoys, "chat")
        assert {card["id"] for card in send(envoy, None, "/v1/models").json["data"]} == {
            "chat",
            "v1",
            "v2",
            "tiny",
        }
        begun = traffic.begin_on_both()

        router.kill()
        # With no router, the name reaches an engine that refuses it, and never the wrong version.
        assert send(envoy, chat(model="chat")).status in (404, 503)
        router.start().wait_ready()
        wait_until_routed(envoys, "chat")

        with traffic.steady():
            for conversation in begun:
                traffic.go_on(conversation)
            router.write_config(rewrites=rewrites(0, 1))
            eventually(lambda: router.metric("config_reloads_total", result="ok"))
            for conversation in begun:
                traffic.go_on(conversation)
            assert [traffic.begin()[1] for _ in range(12)] == [["v2"]] * 12
        assert not traffic.changed_version()
        assert_exact(router, envoy, begun)
        assert router.explain(chat(model="chat"))["model"] == "v2"
        assert router.metric("version_requests_total", target="v1", reason="conversation") >= 3
        assert not router.metric("endpoint_tokenizer_mismatch")
