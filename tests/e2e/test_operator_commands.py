"""`status`, `misses`, `explain` and `doctor` beside a running router to which the engines connect."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from fleetsim.stack import free_port
from tests.e2e.clients import chat, predicted, send, text
from tests.stack import Stack
from tests.waiting import eventually

COMMAND = [sys.executable, "-m", "extproc"]


@pytest.fixture(scope="module")
def pool():
    with Stack() as stack:
        own, shared = f"tcp://127.0.0.1:{free_port(2)}", f"tcp://127.0.0.1:{free_port()}"
        ranked = stack.start_fakes(1, events_connect=own, ranks=2)[0]
        port = free_port()
        plain = stack.start_fakes(1, events_connect=shared, port=port, topic=f"kv@127.0.0.1:{port}@tiny")[0]
        mute = stack.start_fakes(1, events=False)[0]
        endpoints = [{"address": ranked.address, "events_listen": own, "ranks": 2}, plain, mute]
        router = stack.start_router(
            endpoints,
            events_listen=shared,
            queue={"tenant_header": "x-llm-d-inference-fairness-id"},
        )
        envoy = stack.start_envoy(router)
        yield SimpleNamespace(
            ranked=ranked, plain=plain, mute=mute, router=router, envoy=envoy, folder=stack.folder
        )


def run(pool, *words, config=None):
    argv = [*COMMAND, *words, "--config", config or pool.router.config_path]
    return subprocess.run(argv, capture_output=True, text=True)


def results(report, fake):
    checks = [each for each in report["checks"] if each["endpoint"] == fake.address]
    return [each["result"] for each in checks if each["check"].startswith(("events", "prediction"))]


def test_doctor_checks_events_through_the_router_and_leaves_its_index_alone(pool):
    bodies = {fake: chat() for fake in (pool.ranked, pool.plain)}
    for fake, body in bodies.items():
        eventually(lambda fake=fake: send(fake, chat()) and pool.router.status()[fake.address]["blocks"])
        send(fake, body)
        eventually(lambda fake=fake, body=body: predicted(pool.router, fake, body))
    resets = pool.router.metric("index_resets_total")

    doctor = run(pool, "doctor", "--json")
    report = json.loads(doctor.stdout)
    assert results(report, pool.ranked) == ["ok"] * 4, report
    assert results(report, pool.plain) == ["ok"] * 2
    assert results(report, pool.mute) == ["FAIL", "skipped"]
    assert (doctor.returncode, report["ok"], report["failed"]) == (1, False, 1)
    assert pool.router.metric("index_resets_total") == resets
    assert all(pool.router.status()[fake.address]["events_connected"] for fake in bodies)


def test_doctor_goes_on_when_it_finds_neither_the_socket_free_nor_the_router(pool):
    path = pool.folder / "other-admin.yaml"
    path.write_text(yaml.safe_dump(pool.router.settings | {"admin": f"127.0.0.1:{free_port()}"}))
    doctor = run(pool, "doctor", config=path)
    assert doctor.returncode == 1 and max(map(len, doctor.stdout.splitlines())) <= 100
    assert re.search(r"events_listen +FAIL +cannot listen.*Fix: .*--admin", doctor.stdout, re.DOTALL)
    assert len(re.findall(r"reachable +ok", doctor.stdout)) == 3


def test_status_as_json(pool):
    rows = json.loads(run(pool, "status", "--json").stdout)["endpoints"]
    assert [row["address"] for row in rows] == list(pool.router.status())


def test_a_port_that_is_not_the_admin_port_gives_one_message(pool):
    for key in ("grpc", "metrics"):
        result = run(pool, "status", "--admin", pool.router.settings[key])
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_live_view_redraws_and_gives_the_terminal_back(pool, number):
    ours, theirs = pty.openpty()
    argv = [*COMMAND, "status", "--watch", "--admin", pool.router.settings["admin"]]
    terminal = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}
    with subprocess.Popen(argv, stdout=theirs, env=terminal) as view:
        os.close(theirs)
        seen = b""
        try:
            while b"requests/s" not in seen:
                seen += os.read(ours, 1 << 16)
        finally:
            view.send_signal(number)
        while b"\x1b[?1049l" not in seen:  # This leaves the alternate screen.
            seen += os.read(ours, 1 << 16)
    os.close(ours)
    assert view.returncode == 0 and pool.plain.address.encode() in seen


def test_misses_names_a_planted_timestamp_and_holds_no_prompt_text(pool):
    rules = text(600)
    for second in range(6):
        headers = {"x-llm-d-inference-fairness-id": "[red]support", "x-request-id": f"id-{second}"}
        system = {"role": "system", "content": f"It is 09:00:0{second}. {rules}"}
        body = chat(messages=[system, {"role": "user", "content": text(5)}])
        assert send(pool.envoy, body, headers=headers).status == 200
    [finding] = json.loads(run(pool, "misses", "--json").stdout)["findings"]
    assert (finding["cause"], finding["tenant"]) == ("diverged", "[red]support")
    printed = run(pool, "misses").stdout
    assert all(words in printed for words in ("[red]support", "the system message, near token", "id-5"))
    assert rules[:20] not in printed


def test_explain_names_the_picked_rank(pool):
    body = chat()
    send(pool.ranked, body, headers={"x-data-parallel-rank": "0"})
    eventually(lambda: predicted(pool.router, pool.ranked, body))
    (pool.folder / "body.json").write_text(json.dumps(body))
    assert f"Picked {pool.ranked.address} rank 0: " in run(pool, "explain", pool.folder / "body.json").stdout
