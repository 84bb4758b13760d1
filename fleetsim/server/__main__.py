"""`python -m fleetsim.server`: one fake engine as a process."""

import asyncio
import dataclasses
import signal
from typing import Any

import click
import uvloop

from fleetsim.server import FakeSettings, fake_server
from scorer.prompts import ModelError

_SINGULAR = {"aliases": "alias", "adapters": "adapter"}


def _option(field: dataclasses.Field[Any]) -> click.Option:
    flag = _SINGULAR.get(field.name, field.name.replace("_", "-"))
    if field.type is bool:
        return click.Option([f"--{flag}/--no-{flag}"], default=field.default, show_default=True)
    if field.name in _SINGULAR:
        return click.Option([f"--{flag}", field.name], multiple=True, help="May be repeated.")
    kind = int if field.type in (int, int | None) else float if field.type is float else str
    return click.Option([f"--{flag}"], type=kind, default=field.default, show_default=True)


async def _serve(settings: FakeSettings) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with fake_server(settings) as fake:
        click.echo(f"http {fake.address} events {fake.events_address} replay {fake.replay_address}")
        await stopping.wait()


@click.command(params=[_option(field) for field in dataclasses.fields(FakeSettings)])
def main(**options: Any) -> None:
    """Serve a fake vLLM or SGLang, and print its addresses once it is up. A port of 0 takes a free one.

    With no --tokenizer it uses the tiny model. Steps are near-instant by default; for the pace of a GPU add
    --prefill-rate 18800 --step-s 0.014 --context-s 44e-9. For SGLang with its default page of one token, add
    --kind sglang --block-size 1 --num-blocks 65536.
    """
    try:
        uvloop.run(_serve(FakeSettings(**options)))
    except (ValueError, OSError, ModelError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
