"""One replica decides, through real Envoy's priority levels."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

from click.testing import CliRunner

from extproc.cli import main
from tests.e2e.clients import chat, predicted, send
from tests.stack import Stack
from tests.waiting import eventually


def deciders(envoy, routers):
    """The positions of the routers that get any of a few requests."""
    before = [each.metric("requests_total") for each in routers]
    assert {send(envoy, chat()).status for _ in range(6)} == {200}
    return [at for at, each in enumerate(routers) if each.metric("requests_total") > before[at]]


def test_the_next_router_takes_over_warm_and_no_request_fails():
    with Stack() as stack, ThreadPoolExecutor(4) as clients:
        fakes = stack.start_fakes(2, step_s=0.005)
        routers = [stack.start_router(fakes, wait=False, response_headers=True) for _ in range(3)]
        first, *standbys = (each.wait_ready() for each in routers)
        envoy = stack.start_envoy(*routers, standby=True)
        eventually(lambda: deciders(envoy, routers) == [0])
        body = chat()
        warm = {each.address: each for each in fakes}[send(envoy, body).endpoint]
        eventually(lambda: predicted(standbys[0], warm, body))

        done = Event()

        def keep_streaming():
            answers = []
            while not done.is_set():
                answer = send(envoy, chat(stream=True, max_tokens=20))
                answers.append((answer.status, answer.body.count(b"data: ")))
            return answers

        traffic = [clients.submit(keep_streaming) for _ in range(4)]
        try:
            eventually(lambda: first.metric("requests_total") > 30)
            first.kill()
            eventually(lambda: deciders(envoy, standbys) == [0])
            answer = send(envoy, body)
            assert answer.endpoint == warm.address and int(answer.headers["x-prefixroute-cached-tokens"]) > 0

            first.start().wait_ready()
            eventually(lambda: deciders(envoy, routers) == [0])
        finally:
            done.set()
        whole = send(envoy, chat(stream=True, max_tokens=20)).body.count(b"data: ")
        assert {answer for each in traffic for answer in each.result()} == {(200, whole)}


def test_standby_needs_a_second_router():
    flags = ["--model=tiny", "--endpoint=127.0.0.1:1", "--router=127.0.0.1:2", "--standby"]
    assert "two routers or more" in CliRunner().invoke(main, ["envoy-config", *flags]).stderr
