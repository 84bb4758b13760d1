"""`prefixroute demo --tour`: shadow, record, simulate, route, and find what wastes prefill."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from extproc.cli.admin_client import AdminClient
from extproc.cli.layout import print_lines
from extproc.cli.misses_report import misses_lines
from fleetsim.demo import traffic
from fleetsim.stack import MODEL, Envoy, Fake, RouterProcess, Stack, fetch
from fleetsim.tiny_model import words

_WAIT_SECONDS = 60
_STAMPED_REQUESTS = 24


def take_tour(stack: Stack, fakes: list[Fake]) -> tuple[Envoy, RouterProcess]:
    trace = stack.folder / "trace.jsonl"
    # A request that misses the deadline is not recorded, and the demo may run on a busy machine.
    router = stack.start_router(
        fakes, shadow=True, record=str(trace), response_headers=True, deadline_seconds=10
    )
    envoy = stack.start_envoy(router)
    admin = AdminClient.find(router.config_path, None)

    click.echo("1. Shadow. With `shadow: true`, Envoy balances by itself while the router scores.")
    unrouted = traffic.run("shadow", envoy.url, seed=0)
    status = admin.status()
    click.echo(
        f"   `prefixroute status` shows a hit rate of {status['hit_rate']:.1%} now, and "
        f"{status['possible_hit_rate']:.1%} possible. The servers report {unrouted.hit_rate:.1%}.\n"
    )

    requests = int(router.metric("tokenize_seconds_count"))
    _wait_for("the trace", lambda: trace.exists() and trace.read_bytes().count(b"\n") >= requests)
    click.echo(f"2. Record. With `record: FILE`, it wrote a trace of {requests} requests, with no text.\n")

    click.echo(
        "3. Simulate. `prefixroute simulate FILE --admin ADDRESS` replays that on a model of this fleet."
    )
    simulated = _simulate(trace, admin.address)
    click.echo(f"   Simulated hit rate with routing: {simulated:.1%}\n")

    click.echo(
        "4. Route. `shadow: false` takes effect without a restart. These are new chats of the same kind."
    )
    router.write_config(shadow=False)
    _wait_for("the config to reload", lambda: not admin.status()["shadow"])
    measured = traffic.run("routed", envoy.url, seed=1).hit_rate
    gap = abs(measured - simulated) * 100
    click.echo(f"   Measured hit rate with routing: {measured:.1%}, {gap:.1f} points from the simulation\n")

    click.echo(
        "5. Misses. One client starts its system message with the time. `prefixroute misses` prints:\n"
    )
    _send_stamped_prompts(envoy)
    print_lines(misses_lines(admin.misses()))
    return envoy, router


def _wait_for(what: str, condition: Callable[[], bool]) -> None:
    until = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > until:
            raise click.ClickException(f"waited {_WAIT_SECONDS} s in vain for {what}")
        time.sleep(0.1)


def _simulate(trace: Path, admin: str) -> float:
    argv = [sys.executable, "-m", "extproc", "simulate", str(trace), "--policy=default", "--json"]
    done = subprocess.run([*argv, f"--admin={admin}"], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"simulate failed: {done.stderr.strip()}")
    return float(json.loads(done.stdout)["policies"]["default"]["hit_rate"])


def _send_stamped_prompts(envoy: Envoy) -> None:
    rng = random.Random(2)
    greeting, manual = words(rng, 30), words(rng, traffic.DOCUMENT_TOKENS)
    for second in range(_STAMPED_REQUESTS):
        messages = [
            {"role": "system", "content": f"{greeting}. The time is 09:00:{second:02}. {manual}"},
            {"role": "user", "content": words(rng, 20)},
        ]
        fetch(f"{envoy.url}/v1/chat/completions", {"model": MODEL, "messages": messages, "max_tokens": 2})
