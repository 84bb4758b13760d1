"""Engines at pod addresses, and requests through a pod's Envoy."""

import http.client
import json
import random
from contextlib import closing

from fleetsim.tiny_model import words
from tests.kubernetes.sources import PORT

_rng = random.Random(0)


def start_engine(stack, ip, **settings):
    return stack.start_fakes(1, host=ip, port=PORT, events_port=5557, replay_port=5558, **settings)[0]


def new_body(**more):
    return {"model": "tiny", "prompt": words(_rng, 200), "max_tokens": 1, **more}


def connect(pod):
    return http.client.HTTPConnection(pod.ip, 8080, timeout=60)


def send(connection, body):
    connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
    return connection.getresponse()


def ask(pod, body=None):
    """The IP address of the engine that answered."""
    with closing(connect(pod)) as connection:
        response = send(connection, body or new_body())
        assert response.status == 200, (response.status, response.read())
        response.read()
        return response.headers["x-fake-endpoint"].rpartition(":")[0]


def served_by(pod):
    """Who gets unrelated prompts."""
    return {ask(pod) for _ in range(12)}
