"""One command in an empty folder, in front of two real vLLM servers. CONTRIBUTING.md says how to opt in."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import openai
import pytest

from fleetsim.stack import Stack, fetch, free_port
from fleetsim.stack.processes import RouterProcess
from tests.e2e.clients import predicted, text
from tests.e2e.real_vllm import MODEL, VLLM, running
from tests.waiting import eventually

INSTALLED, GUIDELLM = (os.environ.get(f"PREFIXROUTE_TEST_{name}") for name in ("INSTALLED", "GUIDELLM"))
BLOCK = 32
pytestmark = [
    pytest.mark.skipif(
        not (VLLM and INSTALLED and GUIDELLM), reason="set PREFIXROUTE_TEST_VLLM, _INSTALLED and _GUIDELLM"
    ),
    pytest.mark.one_transport,
    pytest.mark.timeout(1200),
]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    flags = (
        f"{MODEL} --enable-prefix-caching --enable-prompt-tokens-details --enforce-eager --dtype float32 "
        f"--max-model-len 2048 --max-num-seqs 8 --block-size {BLOCK}"
    )
    folder, address = tmp_path_factory.mktemp("empty"), f"127.0.0.1:{free_port()}"
    with Stack() as stack, running(stack, [flags] * 2) as engines:
        command = [Path(INSTALLED).absolute(), "up", *(f"--endpoint={each.address}" for each in engines)]
        up = stack.spawn(RouterProcess, "up", ["env", "-C", folder, *command, "--listen", address], address)
        eventually(lambda: re.search("checks? failed", up.log()) or up.exit_code() is not None, 300)
        assert "No check failed" in up.log(), up.log()
        up.url, up.settings = f"http://{address}", {"admin": re.search(r"--admin (\S+)", up.log())[1]}
        yield engines, up
        up.send(signal.SIGINT)
        eventually(lambda: up.exit_code() is not None)
        print(up.log())
        assert (up.exit_code(), list(folder.iterdir())) == (0, [])


def test_the_openai_sdk_is_served_by_cache(pool):
    engines, up = pool
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0)
    assert [each.id for each in client.models.list()] == [MODEL]
    for engine in engines * 2:
        # The router has not seen this chat, so only the engine's events can tell where it is.
        body = {"model": MODEL, "messages": [{"role": "user", "content": text(150)}], "max_tokens": 2}
        first = json.loads(fetch(f"http://{engine.address}/v1/chat/completions", body))
        whole_blocks = (first["usage"]["prompt_tokens"] - 1) // BLOCK * BLOCK
        eventually(lambda: predicted(up, engine, body) == whole_blocks)  # noqa: B023
        *_, last = client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
        print(f"{last.usage.prompt_tokens_details.cached_tokens} of {last.usage.prompt_tokens} tokens cached")
        assert last.usage.prompt_tokens_details.cached_tokens == whole_blocks > 0


def test_guidellm_is_served_by_cache(pool, tmp_path):
    engines, up = pool
    prefixes, prefix_tokens, requests = 3, 256, 18

    def cached_tokens():
        pages = "".join(fetch(f"http://{each.address}/metrics").decode() for each in engines)
        return sum(map(float, re.findall(r"^vllm:prefix_cache_hits_total\S* (\S+)", pages, re.MULTILINE)))

    before = cached_tokens()
    data = f"prompt_tokens=16,output_tokens=4,prefix_count={prefixes},prefix_tokens={prefix_tokens}"
    flags = (
        f"--backend kind=openai_http,target={up.url} --profile kind=synchronous "
        f"--constraint kind=max_requests,count={requests} --data kind=synthetic_text,{data}"
    )
    done = subprocess.run(
        [Path(GUIDELLM).absolute(), "run", *flags.split()], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-4000:]
    report = json.loads((tmp_path / "benchmarks.json").read_bytes())["benchmarks"][0]["metrics"]
    cached = cached_tokens() - before
    print(f"guidellm: {report['request_totals']}, with {cached:.0f} tokens cached")
    assert report["request_totals"]["successful"] == report["request_totals"]["total"] == requests
    # Each prefix is computed once. Without routing, it would be computed on both engines.
    assert cached >= (requests - prefixes) * prefix_tokens
