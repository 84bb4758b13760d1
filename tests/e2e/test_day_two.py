"""Each chore of docs/day-two.md, on one `prefixroute up` under steady traffic. No request may fail."""

import errno
import http.client
import json
import re
import signal
import socket
import sys
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from itertools import count

import psutil
import pytest
import yaml

from extproc import addresses
from fleetsim.stack import RouterProcess, Stack, free_port
from tests.e2e.clients import CHAT, begin, chat, predicted, send, text
from tests.waiting import eventually

pytestmark = pytest.mark.one_transport
UP = [sys.executable, "-m", "extproc", "up"]
ENVOY = "--drain-strategy"
"""Only the command line of the serving Envoy has this word."""


def start_up(stack, *flags):
    address = f"127.0.0.1:{free_port()}"
    up = stack.spawn(RouterProcess, "up", [*UP, "--listen", address, *flags], address)
    up.address = address
    return up


def own_ports():
    return {key: f"127.0.0.1:{free_port()}" for key in ("grpc", "metrics", "admin")}


def wait_ready(up):
    """Takes the ports from what `up` prints, as a user would."""
    pattern = rf"Clients use http://{up.address}/v1\n.* --admin (\S+)\n.*http://(\S+)/metrics"
    eventually(lambda: up.exit_code() is not None or re.search(pattern, up.log()), 90)
    found = re.search(pattern, up.log())
    assert found, up.log()
    up.settings = {"admin": found[1], "metrics": found[2]}
    return up


def child(up, word):
    for each in psutil.Process(up.pid).children():
        with suppress(psutil.NoSuchProcess):
            if word in each.cmdline():
                return each
    return None


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def is_refused(address):
    with socket.socket() as client:
        return client.connect_ex(addresses.split(address)) == errno.ECONNREFUSED


class Traffic(threading.Thread):
    """A client that keeps its connection, never retries, and starts a new chat after every third turn."""

    def __init__(self, pool):
        super().__init__(daemon=True)
        self.pool, self.served, self.failures, self.done = pool, 0, [], threading.Event()

    def run(self):
        with closing(http.client.HTTPConnection(self.pool.up.address, timeout=60)) as connection:
            body = None
            for number in count():
                body = next_turn(body) if number % 3 else chat(text(40), stream=True)
                try:
                    connection.request("POST", CHAT, json.dumps(body), self.pool.headers)
                    response = connection.getresponse()
                    assert b"[DONE]" in (answer := response.read()), (response.status, answer)
                    self.served += 1
                except Exception as error:
                    self.failures.append(repr(error))
                    connection.close()
                if self.done.wait(0.1):
                    return

    def wait_for_more(self):
        enough = self.served + 3
        eventually(lambda: self.served >= enough or self.failures)


def next_turn(body):
    more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": text(20)}]
    return body | {"messages": body["messages"] + more}


class Pool:
    def __init__(self, stack):
        self.stack, self.headers = stack, {"authorization": "Bearer hush-old"}
        # The router is told no model. It finds the tokenizer by the name of the weights.
        names = {"model": stack.tokenizer, "aliases": ["tiny"]}
        self.fakes = stack.start_fakes(2, api_key="hush-old hush-new", prefill_rate=5000, **names)
        (self.held,) = stack.start_fakes(1, model="/held", events=False)
        self.mount_keys("hush-old")
        self.path = stack.folder / "pool.yaml"
        self.settings = {
            "api_key_file": "secret/keys",
            "deadline_seconds": 20,
            "response_headers": True,
            **own_ports(),
        }
        self.write()
        self.up = wait_ready(start_up(stack, "--config", self.path))
        eventually(lambda: "checks failed" in self.up.log(), 90)

    def write(self, drain=False, **changes):
        """`drain` is for the first engine."""
        endpoints = [
            {"address": each.address, "drain": each is self.fakes[0] and drain} for each in self.fakes
        ]
        self.settings |= changes | {"endpoints": [*endpoints, self.held.address]}
        self.path.write_text(yaml.safe_dump(self.settings))

    def mount_keys(self, *keys):
        """Swaps a link to a new folder, as the kubelet does for a Secret."""
        folder, mount = self.stack.folder / "+".join(keys), self.stack.folder / "secret"
        folder.mkdir()
        (folder / "keys").write_text("\n".join(keys))
        mount.with_suffix(".new").symlink_to(folder)
        mount.with_suffix(".new").replace(mount)

    def send(self, body, path=CHAT, to=None):
        return send(to or self.up, body, path, self.headers)

    def row(self, fake):
        return self.up.status()[fake.address]

    def stream(self):
        """Opens a stream on an engine that stands still. The returned function ends it, and checks it."""
        fake = self.held
        self.send(b"", "/fake/fault?kind=hung", fake)
        response = begin(self.up, chat(model="/held", stream=True)).getresponse()

        def finish():
            self.send(b"", "/fake/fault?kind=none", fake)
            assert response.read().endswith(b"data: [DONE]\n\n")

        return finish

    def take_out(self):
        self.write(drain=True)
        eventually(lambda: self.row(self.fakes[0])["safe_to_stop"])
        return self.fakes[0]

    def put_back(self):
        self.write()
        eventually(
            lambda: (
                (row := self.row(self.fakes[0]))["health"] == "up" and not row["drain"] and not row["ejected"]
            )
        )

    def restart_engine(self, *flags):
        fake = self.take_out()
        fake.kill()
        eventually(lambda: self.row(fake)["health"] == "down")
        fake.argv += flags
        fake.start().wait_ready()
        self.put_back()

    def served_by_cache(self, fake):
        """Returns a chat that was cached on the engine behind the router's back, and then routed there."""

        def attempt():
            self.send(body := chat(text(1000)), to=fake)
            eventually(lambda: predicted(self.up, fake, body))
            answer = self.send(body)
            is_predicted = answer.headers["x-prefixroute-cached-tokens"] == str(answer.cached_tokens)
            return answer.endpoint == fake.address and is_predicted and body

        eventually(lambda: fake.stats()["subscribed"])
        return eventually(attempt)

    def replacing(self, word, cause):
        """Waits until `cause` has put a new process in the place of a child, and the router is ready."""
        old, readies = child(self.up, word), self.up.log().count(" ready ")
        cause(old)
        eventually(lambda: (new := child(self.up, word)) and new != old, 90)
        eventually(lambda: word != "serve" or self.up.log().count(" ready ") > readies, 90)


@pytest.fixture(scope="module")
def quiet_pool():
    with Stack() as stack:
        yield Pool(stack)


@pytest.fixture
def pool(quiet_pool):
    quiet_pool.traffic = traffic = Traffic(quiet_pool)
    traffic.start()
    traffic.wait_for_more()
    yield quiet_pool
    traffic.wait_for_more()
    traffic.done.set()
    traffic.join()
    assert traffic.failures == [], quiet_pool.up.log()


def test_the_start_names_each_fault_and_its_fix(quiet_pool):
    report = " ".join(quiet_pool.up.log().partition("Checked ")[2].split())
    assert re.search(rf"{quiet_pool.held.address} events FAIL .* Fix: .*--kv-events-config", report)
    assert " ok " not in report


def test_rotate_a_key(pool):
    first = pool.fakes[0]
    pool.headers = {"authorization": "Bearer hush-new"}
    pool.traffic.wait_for_more()
    pool.restart_engine("--api-key=hush-new")
    eventually(lambda: "answers 401" in str(pool.row(first)["problems"]))
    pool.mount_keys("hush-new", "hush-old")
    eventually(lambda: "answers 401" not in str(pool.row(first)["problems"]))
    pool.served_by_cache(first)
    assert "hush-" not in pool.up.log() + pool.up.metrics() + str(pool.up.status())


def test_drain_by_cache(pool):
    first, second = pool.fakes
    old = pool.served_by_cache(first)
    pool.write(drain=f"{datetime.now(UTC) + timedelta(hours=1):%FT%RZ}")
    assert "keeps conversations" in str(eventually(lambda: pool.row(first)["drain_waits_for"]))
    assert {pool.send(chat()).endpoint for _ in range(4)} == {second.address}
    kept = pool.send(old := next_turn(old))
    assert (kept.endpoint, kept.cached_tokens > 0) == (first.address, True)

    pool.write(drain=f"{datetime.now(UTC):%FT%RZ}")
    eventually(lambda: pool.row(first)["safe_to_stop"])
    first.send(signal.SIGSTOP)
    assert pool.send(next_turn(old)).endpoint == second.address
    pool.traffic.wait_for_more()
    first.send(signal.SIGCONT)
    pool.put_back()


def test_reset_a_cache(pool):
    body, first = pool.served_by_cache(pool.fakes[0]), pool.take_out()
    eventually(lambda: pool.send(b"", "/reset_prefix_cache", first).json["success"])
    pool.put_back()
    pool.served_by_cache(first)
    assert predicted(pool.up, first, body) == 0


def test_update_weights(pool):
    body, first = pool.served_by_cache(pool.fakes[0]), pool.take_out()
    assert pool.send(b"", "/pause", first).status == 200
    pool.traffic.wait_for_more()
    assert pool.send(b"", "/resume", first).status == 200
    pool.put_back()
    pool.served_by_cache(first)
    assert predicted(pool.up, first, body) == 0


def test_upgrade_the_router_and_lose_it(pool):
    for cause in (lambda _: pool.up.send(signal.SIGHUP), psutil.Process.kill):
        pool.replacing("serve", cause)
        pool.served_by_cache(pool.fakes[1])
    assert pool.up.log().count("the router ended, and starts again") == 1


def test_a_change_for_envoy_and_the_router_cuts_no_stream(pool):
    envoy, finish = child(pool.up, ENVOY), pool.stream()
    assert pool.send(chat(), "/tokenize").status == 404
    # These change Envoy's listener, the health checks of its engines' cluster, and the router.
    changes = {"paths": ["inference", "/tokenize"], "max_body_bytes": 65536, "disaggregation": "sidecar"}
    pool.replacing("serve", lambda _: pool.write(**changes))
    eventually(lambda: pool.send(chat(), "/tokenize").status == 200)
    pool.served_by_cache(pool.fakes[1])
    finish()
    assert child(pool.up, ENVOY) == envoy


def test_a_config_that_would_not_start_restarts_nothing(pool):
    router = child(pool.up, "serve")
    pool.write(record="no/such/folder")
    eventually(lambda: "since a new one would not start: record" in pool.up.log(), 90)
    pool.write(record=None)
    assert child(pool.up, "serve") == router


def test_a_second_up_needs_its_own_port_waits_for_its_engine_and_leaves_no_orphan(pool, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(pool.stack.folder))
    flags = [f"--endpoint=127.0.0.1:{(port := free_port())}", *(f"--{k}={v}" for k, v in own_ports().items())]
    refused = start_up(pool.stack, *flags, "--listen", pool.up.address)
    assert eventually(refused.exit_code) == 1
    assert refused.log().startswith(f"Error: --listen: cannot listen on {pool.up.address} (Address already")

    up = wait_ready(start_up(pool.stack, *flags))
    eventually(lambda: f"Not up yet: 127.0.0.1:{port}" in up.log())
    assert send(up, path="/health").status == 503
    pool.stack.start_fakes(1, port=port, model="/late")
    eventually(
        lambda: send(up, chat(model="/late")).status == 200 and up.metric("requests_total", outcome="scored")
    )
    children = psutil.Process(up.pid).children()
    up.kill()
    assert len(children) >= 2
    eventually(lambda: all(map(is_gone, children)))


def test_envoy_is_started_again_and_ctrl_c_lets_a_stream_end(quiet_pool):
    """It comes last, since it ends the pool."""
    pool = quiet_pool
    pool.replacing(ENVOY, psutil.Process.kill)
    pool.up.wait_ready()
    eventually(lambda: pool.send(chat()).status == 200)
    finish, children = pool.stream(), psutil.Process(pool.up.pid).children()
    pool.up.send(signal.SIGINT)
    eventually(lambda: is_refused(pool.up.address))
    finish()
    eventually(lambda: pool.up.exit_code() is not None)
    assert (pool.up.exit_code(), all(map(is_gone, children))) == (0, True)
