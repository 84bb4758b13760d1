"""`python -m bench.live_speed`: what the router says of real vLLM servers, against what their clients see.

Chats that fit the caches, and then chats that overfill them, go through real Envoy, first in shadow mode and
then routed. The router's hit rate and TTFT are set against the responses' own. `simulate` replays the trace
of shadow mode, and the TTFT that `/explain` predicts for each routed request is set against the real one.
"""

import asyncio
import json
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import click
import numpy as np
import yaml
from prometheus_client.parser import text_string_to_metric_families

from bench.real_vllm import MODEL, serving
from fleetsim.stack import Envoy, Process, RouterProcess, Stack, fetch, free_port
from fleetsim.tiny_model import words

# Two layers with made-up weights prefill about 2,000 tokens a second on one core. A cache has 10,240 tokens.
_SERVER = (
    f'{MODEL} --hf-overrides {{"num_hidden_layers":2}} --load-format dummy --dtype float32 --enforce-eager '
    "--max-model-len 8192 --block-size 32 --enable-prefix-caching --num-gpu-blocks-override 320 "
    "--enable-prompt-tokens-details"
)
_PATH = "/v1/chat/completions"
_RULES = Path(__file__).parents[1] / "deploy/prometheus"
_OUTPUT_TOKENS, _THINKING_SECONDS = (4, 24), 2.0
_MOST_POINTS, _MOST_TTFT_ERROR, _MOST_PREDICTION_ERROR, _MOST_RATIO = 0.03, 0.15, 0.25, 1.5


class _Load(NamedTuple):
    chats: int
    seconds: float
    """The chats begin at random within this time."""
    document_words: tuple[int, int]
    question_words: tuple[int, int]
    turns: tuple[int, int]


_LOADS = {
    "fit": _Load(24, 48, (300, 3000), (20, 600), (1, 4)),
    "overfill": _Load(26, 0, (800, 1200), (20, 200), (3, 3)),
}


class _Turn(NamedTuple):
    predicted: float
    """The TTFT on the engine that the router would pick."""
    real: float
    usage: dict[str, Any]


async def _ask(session: aiohttp.ClientSession, url: str, body: object) -> tuple[float, str, dict[str, Any]]:
    """Returns the TTFT, the answer and the usage. vLLM sends no chunk before it has the first token."""
    started = time.perf_counter()
    async with session.post(url, json=body) as response:
        first_line = await response.content.readline()
        seconds = time.perf_counter() - started
        lines = (first_line + await response.content.read()).split(b"\n\n")
    *chunks, last = [json.loads(line.removeprefix(b"data: ")) for line in lines[:-2]]
    return (
        seconds,
        "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks),
        last["usage"],
    )


async def _send_chats(
    router: RouterProcess, envoy: Envoy, seed: str, load: _Load
) -> tuple[list[_Turn], set[str]]:
    """Also returns every problem that `/status` has named meanwhile."""
    turns, problems, admin = [], set[str](), f"http://{router.settings['admin']}"

    def length(rng: random.Random, least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    async def chat(session: aiohttp.ClientSession, rng: random.Random) -> None:
        await asyncio.sleep(rng.uniform(0, load.seconds))
        messages = [{"role": "system", "content": words(rng, length(rng, *load.document_words))}]
        for _ in range(rng.randint(*load.turns)):
            messages.append({"role": "user", "content": words(rng, length(rng, *load.question_words))})
            body = {"model": MODEL, "messages": messages, "stream": True, "ignore_eos": True}
            body |= {"max_tokens": rng.randint(*_OUTPUT_TOKENS), "temperature": 0}
            body |= {"stream_options": {"include_usage": True}}
            async with session.post(f"{admin}/explain{_PATH}", json=body) as reply:
                explained = await reply.json()
            (row,) = (row for row in explained["endpoints"] if row["address"] == explained["picked"])
            seconds, answer, usage = await _ask(session, envoy.url + _PATH, body)
            turns.append(_Turn(row["predicted_ttft_seconds"], seconds, usage))
            messages.append({"role": "assistant", "content": answer})
            async with session.get(f"{admin}/status") as reply:
                problems.update((await reply.json())["problems"])
            await asyncio.sleep(rng.expovariate(1 / _THINKING_SECONDS))

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(chat(session, random.Random(f"{seed} {each}")) for each in range(load.chats)))
    return turns, problems


def _counts(router: RouterProcess) -> Counter[tuple[str, str]]:
    """Sums each metric over all its labels but `le` and `cause`."""
    counts = Counter[tuple[str, str]]()
    for family in text_string_to_metric_families(router.metrics()):
        for name, labels, value, *_ in family.samples:
            counts[name.removeprefix("prefixroute_"), labels.get("le") or labels.get("cause", "")] += int(
                value
            )
    return counts


def _quantile(rises: Counter[tuple[str, str]], share: float) -> float:
    """Interpolates within a bucket, as Prometheus does."""
    buckets = sorted(
        (float(le), count) for (name, le), count in rises.items() if name == "ttft_seconds_bucket"
    )
    rank = share * buckets[-1][1]
    (low, below), (high, count) = next(pair for pair in pairwise([(0, 0), *buckets]) if pair[1][1] >= rank)
    return low + (high - low) * (rank - below) / (count - below)


def _case(
    label: str, router: RouterProcess, envoy: Envoy, seed: int, load: _Load
) -> tuple[list[_Turn], bool]:
    before = _counts(router)
    turns, problems = asyncio.run(_send_chats(router, envoy, f"{label} {seed}", load))
    # By then the engines' counters are polled, and the records are on disk.
    time.sleep(1.5)
    rises = _counts(router)
    rises.subtract(before)
    cached = sum(each.usage["prompt_tokens_details"]["cached_tokens"] for each in turns)
    real = cached / sum(each.usage["prompt_tokens"] for each in turns)
    shown = rises["engine_cached_tokens_total", ""] / rises["engine_prompt_tokens_total", ""]
    predicted, evicted = (
        rises[key] / rises["prompt_tokens_total", ""]
        for key in (("predicted_cached_tokens_total", ""), ("uncached_tokens_total", "evicted_waiting"))
    )
    click.echo(
        f"{label}: {len(turns)} requests, {rises['ttft_seconds_count', '']} timed, problems: {[*problems]}"
    )
    click.echo(
        f"  hit rate: {real:.1%} in the responses, {shown:.1%} shown; "
        f"{predicted:.1%} predicted, of which {evicted * 100:.1f} points were evicted while waiting"
    )
    is_true = abs(shown - real) <= _MOST_POINTS and not problems
    for share in (0.5, 0.9):
        real, shown = float(np.quantile([each.real for each in turns], share)), _quantile(rises, share)
        error = shown / real - 1
        click.echo(f"  TTFT p{share * 100:.0f}: {real:.3f} s at clients, {shown:.3f} s shown ({error:+.1%})")
        is_true &= abs(error) <= _MOST_TTFT_ERROR
    return turns, is_true


def _start_prometheus(stack: Stack, program: str, router: RouterProcess) -> str:
    """Returns the URL that lists every alert that has been pending or firing."""
    path, address = stack.folder / f"prometheus-{len(stack.processes)}.json", f"127.0.0.1:{free_port()}"
    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [
            str(_RULES / name)
            for name in yaml.safe_load((_RULES / "prometheus.yaml").read_text())["rule_files"]
        ],
        "scrape_configs": [
            {"job_name": "prefixroute", "static_configs": [{"targets": [router.settings["metrics"]]}]}
        ],
    }
    path.write_text(json.dumps(config))
    argv = [
        program,
        f"--config.file={path}",
        f"--web.listen-address={address}",
        f"--storage.tsdb.path={path}.data",
    ]
    stack.spawn(Process, "prometheus", argv, f"http://{address}/-/ready").wait_ready()
    return f"http://{address}/api/v1/series?match[]=ALERTS"


def _simulated_ttft(router: RouterProcess, trace: Path) -> float:
    """In shadow mode the shipped Envoy config picks the engine with the fewest requests."""
    argv = [sys.executable, "-m", "extproc", "simulate", str(trace), "--policy=least-request", "--json"]
    printed = subprocess.check_output([*argv, f"--config={router.config_path}"])
    return float(json.loads(printed)["policies"]["least-request"]["ttft_mean_s"])


def _measure(stack: Stack, addresses: list[str], name: str, seed: int, prometheus: str | None) -> bool:
    trace, first_process = stack.folder / f"{name}.jsonl", len(stack.processes)
    endpoints = [{"address": address} for address in addresses]
    router = stack.start_router(endpoints, models=[MODEL], shadow=True, record=str(trace))
    envoy = stack.start_envoy(router)
    alerts_url = prometheus and _start_prometheus(stack, prometheus, router)

    shadowed, is_true_in_shadow = _case(f"{name}, in shadow mode", router, envoy, seed, _LOADS[name])
    real, simulated = statistics.mean(turn.real for turn in shadowed), _simulated_ttft(router, trace)
    click.echo(
        f"  mean TTFT: {real:.3f} s, simulated {simulated:.3f} s, which is {simulated / real:.2f} times that"
    )

    router.write_config(shadow=False)
    while json.loads(fetch(f"http://{router.settings['admin']}/status"))["shadow"]:
        time.sleep(0.1)
    routed, is_true = _case(f"{name}, routed", router, envoy, seed, _LOADS[name])
    errors = [turn.predicted / turn.real - 1 for turn in routed]
    error = statistics.median(map(abs, errors))
    click.echo(
        f"  predicted TTFT: median error {error:.1%}, median signed error {statistics.median(errors):+.1%}"
    )
    if alerts_url:
        alerts = {(each["alertname"], each["alertstate"]) for each in json.loads(fetch(alerts_url))["data"]}
        click.echo(f"{name}: alerts: {sorted(alerts)}")
        is_true &= all(state != "firing" for _, state in alerts)
    for process in stack.processes[first_process:]:
        process.kill()
    # A prediction cannot know of the requests that will pass it, or evict its prefix, in a burst.
    is_predicted = error <= _MOST_PREDICTION_ERROR and 1 / _MOST_RATIO <= simulated / real <= _MOST_RATIO
    return is_true_in_shadow and is_true and (is_predicted or name == "overfill")


@click.command()
@click.option("--vllm", type=click.Path(exists=True), help="Start two servers with this `vllm` program.")
@click.option("--engine", "engines", multiple=True, help=f"Or use this running server of {MODEL}. Repeat it.")
@click.option("--load", "loads", type=click.Choice(list(_LOADS)), multiple=True, default=list(_LOADS))
@click.option("--prometheus", type=click.Path(exists=True), help="Evaluate the alerts with this program.")
@click.option("--seed", default=0, show_default=True, help="A running server needs a new one for each run.")
def main(
    vllm: str | None, engines: tuple[str, ...], loads: list[str], prometheus: str | None, seed: int
) -> None:
    """Exits with 1 if a figure misses its goal, or if a problem or an alert is raised."""
    if bool(vllm) == bool(engines):
        raise click.UsageError("give either --vllm or --engine")
    # A server's engine is a process of its own, which would outlive us.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Stack() as stack, ExitStack() as servers:
        started = servers.enter_context(serving(vllm, stack, [_SERVER] * 2)) if vllm else []
        addresses = [*engines, *(engine.address for engine in started)]
        # An engine's first prefill takes seconds longer than any later one.
        messages = [{"role": "user", "content": words(random.Random(seed), 3000)}]
        for address in addresses:
            fetch(f"http://{address}{_PATH}", {"model": MODEL, "messages": messages, "max_tokens": 4})
        results = [_measure(stack, addresses, name, seed, prometheus) for name in loads]
        sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
