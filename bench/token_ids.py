"""`python -m bench.token_ids`: the TTFT of a cached agent turn on a real vLLM, with and without our ids.

All sides share one engine and take turns. Each request ends in a tool result that no side has sent before.
The model is as small as can be, so the times are those of the engine's front end, as behind a fast GPU.
"""

import http.client
import itertools
import json
import statistics
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import click
import zmq
from zmq.devices import ThreadProxy

from bench.agents.families import FAMILIES
from bench.agents.runs import AgentRun
from bench.peers import VLLM_ROUTER, PeerMissing, python_of
from bench.real_vllm import serving
from bench.requests.jobs import MODEL, PATH
from fleetsim.stack import Fake, Process, RouterProcess, Stack, free_port
from scorer.prompts import Model, ModelSettings, parse_body

_GOALS = {8000: 0.9, 32_000: 0.5, 90_000: 0.5}
_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 151_936,
    "max_position_embeddings": 131_072,
}
_FLAGS = (
    f"--served-model-name {MODEL} --load-format dummy --dtype float32 --enforce-eager --block-size 32 "
    "--enable-prefix-caching --enable-prompt-tokens-details --enable-scale-out "
    "--enable-auto-tool-choice --tool-call-parser hermes"
)
_STRAIGHT, _WITH_IDS, _WITHOUT_IDS = "straight to vLLM", "Envoy, with ids", "Envoy, without ids"
_FLOOR = "straight, with ids"
"""The client adds the ids before its clock starts, so no router could do better."""
_WARM_UP_ROUNDS, _PAUSE_SECONDS, _MOST_UNCACHED = 3, 0.05, 64
_numbers = itertools.count()


def _turn(run: AgentRun, tools: int, turns: int, model: Model | None = None) -> bytes:
    body = json.loads(run.body(turns))
    del body["tools"][tools:]
    body["messages"][-1]["content"] += f" {next(_numbers):06}"
    body |= {"max_tokens": 1, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    if model:
        ids = model.read(parse_body(PATH, json.dumps(body).encode())).prompts[0].tokens
        body["kv_transfer_params"] = {"prompt_token_ids": ids.tolist()}
    return json.dumps(body, ensure_ascii=False).encode()


def _ask(address: str, body: bytes) -> tuple[float, int, int]:
    """Returns the TTFT, the prompt's tokens and its uncached tokens. The first chunk has the first token."""
    # vLLM closes a connection that has been idle for 5 s, as during another side's first prefill.
    connection = http.client.HTTPConnection(address)
    connection.connect()
    started = time.perf_counter()
    connection.request("POST", PATH, body, {"content-type": "application/json"})
    response = connection.getresponse()
    first_line = response.readline()
    seconds, answer = time.perf_counter() - started, first_line + response.read()
    connection.close()
    if response.status != 200:
        raise click.ClickException(f"the answer was {response.status}: {answer[:300]!r}")
    usage = json.loads(answer.split(b"\n\n")[-3].removeprefix(b"data: "))["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return seconds, usage["prompt_tokens"], usage["prompt_tokens"] - cached


def _measure(
    sides: Mapping[str, str],
    router: RouterProcess,
    model: Model,
    turn: tuple[AgentRun, int, int],
    rounds: int,
) -> float:
    """Prints a line for each side. Returns the ratio of the medians with ids and straight."""
    _ask(sides[_STRAIGHT], _turn(*turn))
    times: dict[str, list[float]] = {side: [] for side in sides}
    names, sent = list(sides), 0.0
    for number in range(-_WARM_UP_ROUNDS, rounds):
        if number == 0:
            sent = router.metric("token_ids_total", outcome="sent")
        for side in names[number % len(names) :] + names[: number % len(names)]:
            body = _turn(*turn, model if side == _FLOOR else None)
            time.sleep(_PAUSE_SECONDS)
            seconds, tokens, uncached = _ask(sides[side], body)
            if uncached > _MOST_UNCACHED:
                raise click.ClickException(f"{side}: {uncached} tokens were not cached")
            times[side] += [seconds] * (number >= 0)
    if router.metric("token_ids_total", outcome="sent") != sent + rounds:
        raise click.ClickException("some requests went without their ids")
    straight = statistics.median(times[_STRAIGHT])
    click.echo(f"{tokens:,} tokens, {len(_turn(*turn)) // 1000} kB, {rounds} requests a side")
    for side, seconds_of in times.items():
        low, median, high = statistics.quantiles(seconds_of)
        quartiles = f"{1000 * low:.1f} to {1000 * high:.1f}"
        click.echo(f"  {side:22}{1000 * median:7.1f} ms (quartiles {quartiles}){median / straight:7.2f}")
    return statistics.median(times[_WITH_IDS]) / straight


def _start_peer(stack: Stack, engine: Fake) -> str:
    port, url = free_port(), f"http://{engine.address}"
    # It takes events only over TCP.
    relay, events = ThreadProxy(zmq.XSUB, zmq.XPUB), f"tcp://127.0.0.1:{free_port()}"
    relay.connect_in(engine.events)
    relay.bind_out(events)
    relay.start()
    flags = (
        f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
        f"--worker-startup-check-interval 1 --policy kv_aware --log-level warning --kv-event-model {MODEL} "
        f"--kv-event-source={url}={events} --worker-urls {url}"
    )
    argv = [python_of(VLLM_ROUTER), "-m", "vllm_router.launch_router", *flags.split()]
    stack.spawn(Process, "vllm-router", argv, f"http://127.0.0.1:{port}/readiness").wait_ready()
    return f"127.0.0.1:{port}"


def write_model(folder: Path) -> Path:
    (FAMILIES["qwen3"].write(folder) / "config.json").write_text(json.dumps(_CONFIG))
    return folder


def compare(stack: Stack, engine: Fake, folder: Path, rounds: int, seed: int, tools: int) -> bool:
    models, sides = (
        [{"name": MODEL, "tokenizer": str(folder)}],
        dict.fromkeys((_STRAIGHT, _FLOOR), engine.address),
    )
    for side in (_WITHOUT_IDS, _WITH_IDS):
        router = stack.start_router([engine], models=models, send_token_ids=side == _WITH_IDS)
        sides[side] = stack.start_envoy(router).address
    try:
        sides["vllm-router kv_aware"] = _start_peer(stack, engine)
    except PeerMissing as error:
        click.echo(error)
    run, model = AgentRun(seed), Model.load(ModelSettings(name=MODEL, tokenizer=str(folder)))
    lengths = {
        turns: model.read(parse_body(PATH, _turn(run, tools, turns))).prompt_tokens for turns in range(1, 190)
    }
    are_met = []
    for tokens, goal in _GOALS.items():
        turns = min(lengths, key=lambda each: abs(lengths[each] - tokens))
        are_met.append(_measure(sides, router, model, (run, tools, turns), rounds) <= goal)
        click.echo(f"  The goal with ids is {goal}: {'met' if are_met[-1] else 'missed'}")
    checks = {each: router.metric("token_id_checks_total", result=each) for each in ("equal", "different")}
    click.echo(f"Comparisons with the engine's own ids meanwhile: {checks}")
    renders = engine.log().count(f"POST {PATH}/render")
    click.echo(f"Prompts that the engine rendered for those and for vllm-router: {renders}")
    return all(are_met)


@click.command()
@click.option("--vllm", type=click.Path(exists=True), help="A `vllm` program for the CPU.")
@click.option("--fetch", is_flag=True, help="Only download what a run with no network needs.")
@click.option("--rounds", default=25, show_default=True, type=click.IntRange(2))
@click.option("--seed", default=0, show_default=True)
@click.option("--tools", default=12, show_default=True, help="With all 30, even one turn has 10,000 tokens.")
def main(vllm: str | None, fetch: bool, rounds: int, seed: int, tools: int) -> None:
    """Exits with 1 if a goal is missed."""
    if bool(vllm) == fetch:
        raise click.UsageError("give either --vllm or --fetch")
    with Stack() as stack, ExitStack() as servers:
        folder = write_model(stack.folder / "qwen3")
        if not vllm:
            python_of(VLLM_ROUTER)
            return
        (engine,) = servers.enter_context(serving(vllm, stack, [f"{folder} {_FLAGS}"]))
        sys.exit(0 if compare(stack, engine, folder, rounds, seed, tools) else 1)


if __name__ == "__main__":
    main()
