"""Runs in vLLM's environment, and answers requests with vLLM's own render routes, in process.

It reads one JSON request a line, and writes one answer a line. This is the app of `vllm launch render`, with
no socket and no device, so it runs on any machine.
"""

import asyncio
import json
import os
import sys
from types import SimpleNamespace


async def open_app(flags):
    import httpx
    from vllm import config
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.render import entry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    # A renderer reads only these parts of vLLM's configuration. The rest describes a device.
    settings = SimpleNamespace(
        model_config=engine_args.create_model_config(),
        structured_outputs_config=engine_args.create_structured_outputs_config(),
        parallel_config=config.ParallelConfig(),
        cache_config=config.CacheConfig(),
        observability_config=config.ObservabilityConfig(),
        lora_config=None,
        speculative_config=None,
    )
    app = entry.build_app(args, ("render",))
    await entry.init_render_app_state(settings, app.state, args)
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://vllm")


async def main():
    # vLLM logs to standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    apps = {}
    for line in sys.stdin:
        flags, path, body = json.loads(line)
        if (key := tuple(flags)) not in apps:
            apps[key] = await open_app(flags)
        answer = await (apps[key].get(path) if body is None else apps[key].post(path, json=body))
        print(json.dumps([answer.status_code, answer.text]), file=answers, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
