"""`python -m bench.live_speed`: the learned speed against real vLLM servers, behind real Envoy.

In shadow mode the router learns the engines' speed and records a trace, which `simulate` then replays. Then
it routes other chats, and the TTFT that `/explain` predicts for each request is set against the real one.
"""

import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import click

from bench.real_vllm import MODEL, serving
from fleetsim.stack import Envoy, RouterProcess, Stack, fetch
from fleetsim.tiny_model import words

# Two layers with made-up weights prefill about 2,000 tokens a second on one core.
_SERVER = (
    f'{MODEL} --hf-overrides {{"num_hidden_layers":2}} --load-format dummy --dtype float32 --enforce-eager '
    "--max-model-len 8192 --block-size 32 --enable-prefix-caching"
)
_PATH = "/v1/chat/completions"
_DOCUMENT_WORDS, _QUESTION_WORDS, _OUTPUT_TOKENS, _TURNS = (300, 3000), (20, 600), (4, 24), (1, 4)
_THINKING_SECONDS = 2.0
_MOST_ERROR, _MOST_RATIO = 0.25, 1.5


@dataclass(frozen=True)
class _Turn:
    predicted: float
    """The TTFT on the engine that the router would pick."""
    real: float
    others: int
    """The requests that the engine already had."""


async def _ask(session: aiohttp.ClientSession, url: str, body: object) -> tuple[float, str]:
    """Returns the TTFT and the answer. vLLM sends no chunk before it has the first token."""
    started = time.perf_counter()
    async with session.post(url, json=body) as response:
        first_line = await response.content.readline()
        seconds = time.perf_counter() - started
        lines = (first_line + await response.content.read()).split(b"\n\n")
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines[:-2]]
    return seconds, "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


async def _send_chats(router: RouterProcess, envoy: Envoy, seed: str, chats: int, rate: float) -> list[_Turn]:
    turns = []

    def length(rng: random.Random, least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    async def chat(session: aiohttp.ClientSession, rng: random.Random) -> None:
        await asyncio.sleep(rng.uniform(0, chats / rate))
        messages = [{"role": "system", "content": words(rng, length(rng, *_DOCUMENT_WORDS))}]
        for _ in range(rng.randint(*_TURNS)):
            messages.append({"role": "user", "content": words(rng, length(rng, *_QUESTION_WORDS))})
            body = {"model": MODEL, "messages": messages, "stream": True, "ignore_eos": True}
            body |= {"max_tokens": rng.randint(*_OUTPUT_TOKENS), "temperature": 0}
            async with session.post(f"http://{router.settings['admin']}/explain{_PATH}", json=body) as reply:
                explained = await reply.json()
            (row,) = (row for row in explained["endpoints"] if row["address"] == explained["picked"])
            seconds, answer = await _ask(session, envoy.url + _PATH, body)
            turns.append(_Turn(row["predicted_ttft_seconds"], seconds, row["in_flight"]))
            messages.append({"role": "assistant", "content": answer})
            await asyncio.sleep(rng.expovariate(1 / _THINKING_SECONDS))

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(chat(session, random.Random(f"{seed} {number}")) for number in range(chats)))
    return turns


def _simulated_ttft(router: RouterProcess, trace: Path) -> float:
    """In shadow mode the shipped Envoy config picks the engine with the fewest requests."""
    argv = [sys.executable, "-m", "extproc", "simulate", str(trace), "--policy=least-request", "--json"]
    printed = subprocess.check_output([*argv, f"--config={router.config_path}"])
    return float(json.loads(printed)["policies"]["least-request"]["ttft_mean_s"])


def _median_error(label: str, turns: list[_Turn]) -> float:
    errors = [turn.predicted / turn.real - 1 for turn in turns]
    error, ttft = statistics.median(map(abs, errors)), statistics.median(turn.real for turn in turns)
    click.echo(
        f"{label}: {len(turns)} requests, median TTFT {ttft:.3f} s, "
        f"median error {error:.1%}, median signed error {statistics.median(errors):+.1%}"
    )
    return error


def _measure(stack: Stack, addresses: list[str], seed: int, chats: int, rate: float) -> bool:
    # An engine's first prefill takes seconds longer than any later one.
    messages = [{"role": "user", "content": words(random.Random(seed), _DOCUMENT_WORDS[1])}]
    for address in addresses:
        fetch(f"http://{address}{_PATH}", {"model": MODEL, "messages": messages, "max_tokens": 4})
    trace = stack.folder / "trace.jsonl"
    endpoints = [{"address": address} for address in addresses]
    router = stack.start_router(endpoints, models=[MODEL], shadow=True, record=str(trace))
    envoy = stack.start_envoy(router)

    shadowed = asyncio.run(_send_chats(router, envoy, f"shadow {seed}", chats, rate))
    # A record is on disk within a second.
    time.sleep(1.5)
    real, simulated = statistics.mean(turn.real for turn in shadowed), _simulated_ttft(router, trace)
    click.echo(
        f"Shadow: {len(shadowed)} requests, {len(trace.read_bytes().splitlines())} recorded, mean TTFT "
        f"{real:.3f} s, simulated {simulated:.3f} s, which is {simulated / real:.2f} times that"
    )

    router.write_config(shadow=False)
    while json.loads(fetch(f"http://{router.settings['admin']}/status"))["shadow"]:
        time.sleep(0.1)
    routed = asyncio.run(_send_chats(router, envoy, f"routed {seed}", chats, rate))
    error = _median_error("Routed", routed)
    if behind := [turn for turn in routed if turn.others]:
        _median_error("Of those, to a busy engine", behind)
    return error <= _MOST_ERROR and 1 / _MOST_RATIO <= simulated / real <= _MOST_RATIO


@click.command()
@click.option("--vllm", type=click.Path(exists=True), help="Start two servers with this `vllm` program.")
@click.option("--engine", "engines", multiple=True, help=f"Or use this running server of {MODEL}. Repeat it.")
@click.option("--chats", default=40, show_default=True, help="In each of the two phases.")
@click.option("--rate", default=0.5, show_default=True, help="New chats a second.")
@click.option("--seed", default=0, show_default=True, help="A running server needs a new one for each run.")
def main(vllm: str | None, engines: tuple[str, ...], chats: int, rate: float, seed: int) -> None:
    """Exits with 1 if the median error is above 25%, or the simulated mean is more than 1.5 times off."""
    if bool(vllm) == bool(engines):
        raise click.UsageError("give either --vllm or --engine")
    with Stack() as stack, ExitStack() as servers:
        started = servers.enter_context(serving(vllm, stack, [_SERVER] * 2)) if vllm else []
        addresses = [*engines, *(engine.address for engine in started)]
        sys.exit(0 if _measure(stack, addresses, seed, chats, rate) else 1)


if __name__ == "__main__":
    main()
