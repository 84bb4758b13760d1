"""Plain HTTP clients for tests that go through Envoy."""

import http.client
import itertools
import json
import os
import random
from collections import defaultdict
from dataclasses import dataclass

from fleetsim.tiny_model import words

CHAT = "/v1/chat/completions"
_seeds = defaultdict(itertools.count)


def text(count=200):
    """Never the same twice. A test gets the same texts whichever tests ran before it."""
    test = os.environ.get("PYTEST_CURRENT_TEST")
    return words(random.Random(f"{test} {next(_seeds[test])}"), count)


def chat(content=None, **more):
    return {
        "model": "tiny",
        "messages": [{"role": "user", "content": content or text()}],
        "max_tokens": 2,
        **more,
    }


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def endpoint(self):
        return self.headers["x-fake-endpoint"]

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def cached_tokens(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def begin(server, body=None, path=CHAT, headers=None):
    """Returns the connection, with the request sent."""
    connection = http.client.HTTPConnection(server.address, timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, data, {"content-type": "application/json"} | (headers or {})
    )
    return connection


def send(server, body=None, path=CHAT, headers=None):
    connection = begin(server, body, path, headers)
    try:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def predicted(router, fake, body, path=CHAT):
    rows = router.explain(body, path)["endpoints"]
    return next(row["cached_tokens"] for row in rows if row["address"] == fake.address)


def ext_proc_of(document):
    manager = document["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    return manager, next(
        each["typed_config"] for each in manager["http_filters"] if "ext_proc" in each["name"]
    )
