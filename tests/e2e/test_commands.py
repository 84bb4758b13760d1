"""The commands, run as a user runs them."""

import os
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from fleetsim.stack import RouterProcess, Stack, envoy_binary, free_port
from tests.e2e.clients import chat, predicted, send
from tests.tools import ROOT
from tests.waiting import eventually

COMMAND = [sys.executable, "-m", "extproc"]


def run(*words):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, cwd=ROOT, timeout=200)


@pytest.mark.one_transport
def test_the_shipped_envoy_config_is_the_commands_output_and_valid():
    printed = run("envoy-config", "--config", "envoy/prefixroute.yaml", "--listen", "127.0.0.1:8080")
    assert printed.stdout == (ROOT / "envoy" / "envoy.yaml").read_text(), "see envoy/prefixroute.yaml"
    assert "admin" not in printed.stdout
    subprocess.run([envoy_binary(), "--mode", "validate", "-c", ROOT / "envoy" / "envoy.yaml"], check=True)


@pytest.mark.one_transport
def test_envoy_config_takes_several_models_without_a_warning(tmp_path):
    (tmp_path / "c.yaml").write_text("models: [a, b]\nendpoints: [localhost:8000]\n")
    done = run("envoy-config", "--config", tmp_path / "c.yaml")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.one_transport
def test_version():
    assert re.fullmatch(r"prefixroute, version \d+\.\d+\.\d+\n", run("--version").stdout)


@pytest.mark.parametrize("command", ["serve", "check-config"])
@pytest.mark.one_transport
def test_a_bad_tokenizer_or_template_gives_one_message(command, tiny_folder, tmp_path):
    (tmp_path / "bad.jinja").write_text("{% for %}")
    pool = ["--model", "tiny", "--endpoint", f"127.0.0.1:{free_port()}", "--tokenizer"]
    for flags, cause in (
        ([tmp_path], "tokenizer.json"),
        ([tiny_folder, "--chat-template", tmp_path / "bad.jinja"], "template"),
    ):
        result = run(command, *pool, *flags)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
        assert cause in result.stderr


@pytest.mark.one_transport
def test_flags_alone_run_a_pool():
    with Stack() as stack:
        fake = stack.start_fakes(1)[0]
        ports = {key: f"127.0.0.1:{free_port()}" for key in ("grpc", "metrics", "admin")}
        argv = [
            *COMMAND,
            "serve",
            "--model",
            "tiny",
            "--tokenizer",
            stack.tokenizer,
            "--endpoint",
            fake.address,
        ]
        flags = [f"--{key}={address}" for key, address in ports.items()]
        router = stack.spawn(
            RouterProcess, "router", argv + flags, f"http://{ports['metrics']}/readyz"
        ).wait_ready()
        router.settings, body = ports, chat()
        send(fake, body)
        assert eventually(lambda: predicted(router, fake, body)) == send(fake, body).cached_tokens


def test_doctor_passes_a_good_pool_and_names_each_fix_for_a_bad_one():
    with Stack() as stack:
        flags = ["doctor", "--model", "tiny", "--tokenizer", stack.tokenizer]
        good = stack.start_fakes(1, ranks=2, block_size=64)[0]
        result = run(*flags, "--endpoint", good.address)
        assert (result.returncode, len(re.findall(" ok ", result.stdout))) == (0, 14), result.stdout

        faults = {
            f"127.0.0.1:{free_port()}": "reachable +FAIL.*--host",
            stack.start_fakes(1, model="other", tokenizer=stack.tokenizer)[
                0
            ].address: "model +FAIL.*--served-model-name",
            stack.start_fakes(1, events=False)[0].address: "events +FAIL.*--kv-events-config",
            stack.start_fakes(1, chat_template="{{ messages[0].content }}")[
                0
            ].address: "multi-turn +FAIL.*--chat-template",
            stack.start_fakes(1, prompt_tokens_details=False)[
                0
            ].address: "FAIL.*--enable-prompt-tokens-details",
        }
        no_replay = f"--endpoint={good.address},{good.events},tcp://127.0.0.1:{free_port(2)}"
        result = run(*flags, no_replay, *(f"--endpoint={address}" for address in faults))
        assert result.returncode == 1
        # Each endpoint has a paragraph, whose lines are wrapped.
        sections = dict(" ".join(each.split()).split(" ", 1) for each in result.stdout.split("\n\n"))
        for address, row in (faults | {good.address: "replay.*FAIL.*replay_endpoint"}).items():
            assert re.search(row, sections[address]), result.stdout


def start_demo(*flags):
    return subprocess.Popen(
        [*COMMAND, "demo", *flags], stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def test_the_demo_doubles_the_hit_rate_and_its_curl_line_works():
    with start_demo("--keep") as demo:
        try:
            output = "".join(
                iter(lambda: "" if (line := demo.stdout.readline()).startswith("Servers") else line, "")
            )
            rates = dict(re.findall(r"^(round robin|prefixroute) +([\d.]+)%", output, re.MULTILINE))
            assert float(rates["prefixroute"]) >= 2 * float(rates["round robin"]) > 0
            curl = shlex.split(re.search(r"curl .*", output)[0])
            eventually(
                lambda: re.search(
                    r"x-prefixroute-cached-tokens: [1-9]", subprocess.check_output([*curl, "-s"], text=True)
                )
            )
            children = psutil.Process(demo.pid).children(recursive=True)
        finally:
            os.killpg(demo.pid, signal.SIGINT)
            demo.communicate()
    assert (demo.returncode, len(children)) == (0, 6)
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(number):
    with start_demo() as demo:
        children = eventually(lambda: len(found := psutil.Process(demo.pid).children()) >= 4 and found)
        os.killpg(demo.pid, number)

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert eventually(lambda: all(map(is_gone, children)))
