"""Pools with roles, behind real Envoy in both body modes."""

import hashlib
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from fleetsim.stack import Envoy, Fake, RouterProcess
from tests.e2e.clients import begin, chat, send, text
from tests.e2e.modes import start_envoys
from tests.waiting import eventually

ENGINE = {"prefill_rate": 50_000, "step_s": 0.02, "num_blocks": 65_536}
_OPEN_COUNTS = ("in_flight_requests", "queued_tokens", "open_prefills", "open_streams", "body_bytes")
_ENGINE_COUNTS = ("running", "waiting", "open_transfers")
_DECODING = 32


@dataclass
class SplitPool:
    router: RouterProcess
    envoys: dict[str, Envoy]
    decoder: Fake
    prefillers: list[Fake]

    @contextmanager
    def busy(self):
        """So many requests decode that a long prompt is always split. Every count must be 0 afterwards."""
        with ExitStack() as connections:
            for _ in range(_DECODING):
                body = {"model": "tiny", "prompt": "go", "max_tokens": 20_000}
                connections.enter_context(closing(begin(self.envoys["buffered"], body, "/v1/completions")))
            eventually(lambda: self.decoder.stats()["running"] == _DECODING)
            eventually(lambda: self.router.explain(long_chat())["split"]["prefiller"])
            yield
        self.wait_until_idle()

    def wait_until_idle(self):
        for name in _OPEN_COUNTS:
            eventually(lambda name=name: self.router.metric(name) == 0, what=f"{name} to be 0")
        for fake in (self.decoder, *self.prefillers):
            for name in _ENGINE_COUNTS if fake.exit_code() is None else ():
                what = f"{name} to be 0 on {'the decoder' if fake is self.decoder else 'a prefiller'}"
                eventually(lambda fake=fake, name=name: fake.stats()[name] == 0, what=what)

    def prefiller_of(self, answer):
        named = [
            each for each in self.prefillers if each.address == answer.headers["x-prefixroute-prefiller"]
        ]
        assert named, (answer, answer.headers.items(), self.router.log())
        return named[0]

    def wait_until_up(self):
        eventually(lambda: all(row["health"] == "up" for row in self.router.status().values()))


def start_pool(stack, decoder, prefillers, decoder_address=None, **settings):
    endpoints = [{"address": each.address, "role": "prefill"} for each in prefillers]
    endpoints.append({"address": decoder_address or decoder.address, "role": "decode"})
    settings = {"response_headers": True, "queue": {"enabled": False}, **settings}
    router = stack.start_router(endpoints, **settings)
    pool = SplitPool(router, start_envoys(stack, router), decoder, prefillers)
    for envoy in pool.envoys.values():
        eventually(lambda envoy=envoy: "x-prefixroute-reason" in send(envoy, path="/v1/models").headers)
    return pool


def long_chat(**more):
    return chat(text(2000), **more)


def arrived_as(answer, body):
    return answer.headers["x-fake-body-sha256"] == hashlib.sha256(body).hexdigest()


def rise(before, fake, name):
    return fake.stats()[name] - before[name]
