"""Breaks pools of fake engines in several ways at once, and checks which alerts a real Prometheus raises.

    .venv/bin/python -m deploy.drill [STATE]...

Each state has its own Envoy, router, three engines, clients and Prometheus, with the config and the rules
that we ship. After a healthy start its fault begins, and lasts until even the slower alerts could have fired.
"""

import asyncio
import json
import random
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import aiohttp
import click
import yaml

from fleetsim.stack import MODEL, Process, Stack, fetch, free_port
from fleetsim.tiny_model import words

ROOT = Path(__file__).resolve().parents[1]
TENANTS = ("chat", "batch")
_WRONG_TEMPLATE = "{% for message in messages %}### {{ message.role }}: {{ message.content }}\n{% endfor %}"


def start_prometheus(stack: Stack, program: str, targets: dict[str, list[str]], **intervals: str) -> str:
    """With the config that we ship, but for each job's targets. Returns its URL."""
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yaml").read_text())
    config["global"] |= intervals
    config["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        job["static_configs"] = [{"targets": targets[job["job_name"]]}]
    path, address = stack.folder / "prometheus.yaml", f"127.0.0.1:{free_port()}"
    path.write_text(yaml.safe_dump(config))
    flags = {"config.file": path, "storage.tsdb.path": stack.folder / "tsdb", "web.listen-address": address}
    argv = [program, *(f"--{name}={value}" for name, value in flags.items())]
    stack.spawn(Process, "prometheus", argv, f"http://{address}/-/ready").wait_ready()
    return f"http://{address}"


class Pool:
    def __init__(self, stack: Stack, prometheus: str) -> None:
        self.stack = stack
        self.fakes = stack.start_fakes(3, prefill_rate=2000, step_s=0.02, num_blocks=2048)
        self.router = stack.start_router(self.fakes, tenants=list(TENANTS))
        admin, stats = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.envoy = stack.start_envoy(self.router, admin=admin, stats=stats)
        engines = [fake.address for fake in self.fakes]
        targets = {"prefixroute": [self.router.settings["metrics"]], "envoy": [stats], "engines": engines}
        self.prometheus = start_prometheus(stack, prometheus, targets)
        self.is_flooded = False

    def stop_engines(self, count: int) -> None:
        for fake in self.fakes[:count]:
            fake.kill()

    def use_wrong_template(self) -> None:
        template = self.stack.folder / "wrong.jinja"
        template.write_text(_WRONG_TEMPLATE)
        self.router.write_config(
            models=[self.router.settings["models"][0] | {"chat_template": str(template)}]
        )

    async def send_traffic(self) -> None:
        """A chat turn a second. A flood adds 1.5 times the new tokens that the engines can read."""
        rng, chats = random.Random(0), [[] for _ in range(12)]
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(None)
        session = aiohttp.ClientSession(self.envoy.url, connector=connector, timeout=timeout)
        async with session, asyncio.TaskGroup() as requests:
            while True:
                chat = rng.choice(chats)
                if not 0 < len(chat) < 8:
                    chat[:] = [{"role": "system", "content": words(rng, 1500)}]
                chat.append({"role": "user", "content": words(rng, 60)})
                requests.create_task(_ask(session, "chat", list(chat)))
                for _ in range(3 * self.is_flooded):
                    requests.create_task(
                        _ask(session, "batch", [{"role": "user", "content": words(rng, 3000)}])
                    )
                await asyncio.sleep(rng.uniform(0.5, 1.5))

    def alerts(self, since: float) -> dict[str, float]:
        """When each alert first fired."""
        query = 'group by (alertname) (ALERTS{alertstate="firing"})'
        asked = urlencode({"query": query, "start": since, "end": time.time(), "step": 1})
        found = json.loads(fetch(f"{self.prometheus}/api/v1/query_range?{asked}"))["data"]["result"]
        return {
            each["metric"]["alertname"].removeprefix("Prefixroute"): each["values"][0][0] for each in found
        }


async def _ask(session: aiohttp.ClientSession, tenant: str, messages: list[dict[str, str]]) -> None:
    body = {"model": MODEL, "messages": messages, "max_tokens": 4}
    with suppress(aiohttp.ClientError):
        headers = {"x-llm-d-inference-fairness-id": tenant}
        async with session.post("/v1/chat/completions", json=body, headers=headers) as response:
            await response.read()


class State(NamedTuple):
    begin: Callable[[Pool], object]
    alerts: dict[str, int]
    """The alerts that must fire, each within so many seconds. Any other is wrong."""


STATES = {
    "healthy": State(lambda pool: None, {}),
    "all-down": State(
        lambda pool: pool.stop_engines(3),
        {"NoEngines": 60, "RefusingRequests": 60, "ErrorBudgetFastBurn": 240},
    ),
    "one-down": State(lambda pool: pool.stop_engines(1), {"EndpointDown": 120}),
    "router-down": State(lambda pool: pool.router.kill(), {"Absent": 120, "Bypassed": 240}),
    "broken-reload": State(lambda pool: pool.router.write_config(endponts=[]), {"ReloadFailed": 60}),
    "wrong-template": State(Pool.use_wrong_template, {"PredictionDrift": 180}),
    "flood": State(
        lambda pool: setattr(pool, "is_flooded", True), {"TtftBudgetFastBurn": 300, "QueueOverflowing": 600}
    ),
}


def report(name: str, fired: dict[str, float], began: float) -> bool:
    """Prints a state's alerts, and returns whether they were the right ones."""
    expected, is_right = STATES[name].alerts, True
    click.echo(name + ("" if fired or expected else ": no alert"))
    for alert in {**expected, **fired}:
        seconds = fired[alert] - began if alert in fired else None
        if seconds is None:
            verdict = "MISSING"
        elif alert not in expected or seconds < 0:
            verdict = f"WRONG, at {seconds:.0f} s"
        else:
            verdict = f"{'after' if seconds <= expected[alert] else 'LATE, after'} {seconds:.0f} s"
        is_right &= verdict.startswith("after")
        click.echo(f"  Prefixroute{alert}: {verdict}")
    return is_right


async def _run(pools: dict[str, Pool], healthy_seconds: int, fault_seconds: int, keep: bool) -> bool:
    started = time.time()
    traffic = [asyncio.create_task(pool.send_traffic()) for pool in pools.values()]
    await asyncio.sleep(healthy_seconds)
    began = time.time()
    for name, pool in pools.items():
        STATES[name].begin(pool)
    click.echo(f"The faults have begun, and last {fault_seconds} s.")
    await asyncio.sleep(fault_seconds)
    verdicts = [report(name, pool.alerts(started), began) for name, pool in pools.items()]
    if keep:
        click.echo("Everything runs on until Ctrl-C.")
        await asyncio.gather(*traffic)
    # Clients that had crashed would make any pool look quiet.
    for task in filter(asyncio.Task.done, traffic):
        task.result()
    return all(verdicts)


@click.command(help=__doc__.partition("\n")[0])
@click.argument("states", nargs=-1, type=click.Choice(list(STATES)))
@click.option("--healthy-seconds", default=150, show_default=True)
@click.option("--fault-seconds", default=720, show_default=True)
@click.option("--keep", is_flag=True, help="Leave the pools running at the end, to look at the dashboard.")
def main(states: tuple[str, ...], healthy_seconds: int, fault_seconds: int, keep: bool) -> None:
    program = shutil.which("prometheus", path=ROOT / ".tools/bin") or shutil.which("prometheus")
    if not program:
        raise click.ClickException("this needs Prometheus; run scripts/tools")
    with ExitStack() as stacks:
        pools = {}
        for name in states or STATES:
            pools[name] = Pool(stacks.enter_context(Stack()), program)
            click.echo(f"{name}: Prometheus is at {pools[name].prometheus}")
        sys.exit(not asyncio.run(_run(pools, healthy_seconds, fault_seconds, keep)))


if __name__ == "__main__":
    main()
