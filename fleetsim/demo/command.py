"""`prefixroute demo`: the same chats through real Envoy, by round robin and by prefixroute."""

import json
import signal
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from fleetsim.demo.traffic import DemoResult
    from fleetsim.stack import Envoy, Fake, RouterProcess

_SERVERS = 4
_ENGINE = {"block_size": 16, "num_blocks": 1536, "prefill_rate": 20_000, "step_s": 0.004}


@click.command()
@click.option("--keep", is_flag=True, help="Leave everything running until Ctrl-C.")
@click.option("--tour", is_flag=True, help="Walk through shadow, record, simulate, route and misses.")
def demo(keep: bool, tour: bool) -> None:
    """Compare round robin with prefixroute on fake vLLM servers behind real Envoy."""
    from fleetsim.demo import traffic
    from fleetsim.demo.tour import take_tour
    from fleetsim.stack import Stack, envoy_binary, plain_envoy

    envoy_binary()
    # A shell starts background jobs with SIGINT ignored, which would keep it from stopping the demo.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    cache_tokens = int(_ENGINE["block_size"] * _ENGINE["num_blocks"])
    click.echo(
        f"{traffic.CHATS} chats of {traffic.TURNS} turns, each about a document of "
        f"{traffic.DOCUMENT_TOKENS:,} tokens.\n"
        f"{_SERVERS} fake vLLM servers that cache {cache_tokens:,} tokens each: "
        "the chats fit the fleet, but not one server.\n"
    )
    with Stack() as stack:
        fakes = stack.start_fakes(_SERVERS, **_ENGINE)
        if tour:
            envoy, router = take_tour(stack, fakes)
            if keep:
                _stay_up(envoy, router, fakes)
            return
        envoy = stack.start_envoy_with(plain_envoy(fake.address for fake in fakes))
        results = {"round robin": traffic.run("round robin", envoy.url)}
        for process in (envoy, *fakes):
            process.kill()

        fakes = stack.start_fakes(_SERVERS, **_ENGINE)
        router = stack.start_router(fakes, audit_share=0.25, response_headers=True)
        envoy = stack.start_envoy(router)
        results["prefixroute"] = traffic.run("prefixroute", envoy.url)
        _print_results(results)
        if keep:
            _stay_up(envoy, router, fakes)


def _print_results(results: dict[str, "DemoResult"]) -> None:
    click.echo(f"\n{'':<13}{'hit rate':>9}{'first token, mean':>20}{'p90':>9}{'stayed on its server':>23}")
    for name, result in results.items():
        click.echo(
            f"{name:<13}{result.hit_rate:>9.1%}{result.ttft_mean * 1000:>17.0f} ms"
            f"{result.ttft_p90 * 1000:>6.0f} ms{result.stayed:>23.0%}"
        )
    click.echo(
        "\nHit rate is cached over prompt tokens, as the servers report them. Their speed is simulated."
    )


def _stay_up(envoy: "Envoy", router: "RouterProcess", fakes: list["Fake"]) -> None:
    from fleetsim.stack import MODEL

    question = "Which server holds this prompt? Ask twice, and the second answer reports cached tokens."
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": question}]})
    click.echo(
        "\nStill running; Ctrl-C stops it. Try this twice:\n\n"
        f"  curl -i {envoy.url}/v1/chat/completions -H 'content-type: application/json' -d '{body}'\n\n"
        f"Fleet:   prefixroute status --admin {router.settings['admin']}\n"
        f"Metrics: http://{router.settings['metrics']}/metrics\n"
        f"Servers: {' '.join(fake.address for fake in fakes)}"
    )
    try:
        signal.pause()
    except KeyboardInterrupt:
        click.echo()
