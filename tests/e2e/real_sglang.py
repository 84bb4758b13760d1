"""Starts a real SGLang on the CPU, sends it requests, and records its answers and events."""

import base64
import json
import os
import shlex
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
import zmq

from fleetsim.stack import Fake, Stack, fetch, free_port
from tests.e2e.clients import send
from tests.e2e.real_vllm import write_adapter
from tests.recordings import FOLDER
from tests.waiting import eventually

SGLANG = os.environ.get("PREFIXROUTE_TEST_SGLANG")
"""The Python of an environment that holds SGLang."""
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).with_name("sglang_on_cpu")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}
# The log of requests has the token ids for the routes that do not return them.
_FLAGS = (
    "--host 127.0.0.1 --device cpu --attention-backend torch_native --grammar-backend none "
    "--disable-overlap-schedule --skip-server-warmup --enable-cache-report --enable-metrics "
    "--log-requests --log-requests-level 3 --log-requests-format json"
)


@contextmanager
def running(stack, arguments):
    """Start a server with these arguments of `sglang.launch_server`, in the stack's folder."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "SGLang listens on every interface: run this in a network namespace that has only loopback"
    )
    port, python = free_port(3), Path(SGLANG).absolute()
    events = {
        "publisher": "zmq",
        "bind": True,
        "endpoint": f"tcp://127.0.0.1:{port + 1}",
        "replay_endpoint": f"tcp://127.0.0.1:{port + 2}",
    }
    environment = ENVIRONMENT | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    argv = ["env", "-C", stack.folder, *map("=".join, environment.items()), python]
    argv += ["-m", "sglang.launch_server", *shlex.split(f"{arguments} {_FLAGS} --port {port}")]
    engine = stack.spawn(Fake, "sglang", [*argv, "--kv-events-config", json.dumps(events)], "")
    engine.address, engine.events = f"127.0.0.1:{port}", events["endpoint"]
    try:
        eventually(lambda: _is_up(engine), seconds=900)
        yield engine
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(engine.pid).children(recursive=True):
                child.kill()


def _is_up(engine):
    assert engine.exit_code() is None, engine.log()[-6000:]
    with suppress(OSError):
        fetch(f"http://{engine.address}/ready")
        return True


class RecordedSglang(ExitStack):
    """Keeps one SGLang running, and replaces it when a scenario needs other flags."""

    _flags = None

    def replay(self, meta, steps):
        """Send a scenario's requests, and return a new recording of them, in the same format."""
        if self._flags != meta["flags"]:
            self._restart(meta)
        timed = []
        for step in steps:
            if step["kind"] != "event":
                timed.append((time.time(), self._send(step)))
                # The scheduler answers this between its steps, so by the second answer it has published.
                for _ in range(2):
                    send(self.engine, path="/server_info")
        while self._events.poll(2000):
            frames = self._events.recv_multipart()
            if (stamp := msgspec.msgpack.decode(frames[2])[0]) > timed[0][0]:
                frames = [base64.b64encode(frame).decode() for frame in frames]
                timed.append((stamp, {"kind": "event", "frames": frames}))
        return [step for _, step in sorted(timed, key=lambda each: each[0])]

    def _restart(self, meta):
        self.close()
        self._flags = None
        stack = self.enter_context(Stack())
        for name in meta.get("lora_adapters", ()):
            write_adapter(stack.folder / "adapters" / name)
        flags = meta["flags"].replace("--chat-template ", f"--chat-template {FOLDER}/")
        self.engine = self.enter_context(running(stack, f"--model-path {meta['model']} {flags}"))
        self._events = self.enter_context(zmq.Context.instance().socket(zmq.SUB))
        self._events.rcvhwm = 0
        self._events.subscribe(b"")
        self._events.connect(self.engine.events)
        eventually(lambda: self._send({"kind": "reset"}) and self._events.poll(1000), what="events")
        self._flags = meta["flags"]

    def _send(self, step):
        if step["kind"] == "reset":
            eventually(lambda: send(self.engine, b"", "/flush_cache").status == 200, what="a flush")
            return {"kind": "reset"}
        path = step["path"]
        live = {key: step[key] for key in ("note", "path", "body") if key in step}
        try:
            answer = send(self.engine, step["body"], path)
        except OSError as error:
            raise AssertionError(f"SGLang died of {live}:\n{self.engine.log()[-6000:]}") from error
        if answer.status != 200:
            return {"kind": "rejected", **live, "status": answer.status, "error": answer.body.decode()[:300]}
        reply = answer.json
        if path == "/generate":
            replies = reply if isinstance(reply, list) else [reply]
            ids = [each["prompt_token_ids"] for each in replies]
            output, cached = replies[0]["output_ids"], replies[0]["meta_info"]["cached_tokens"]
        elif "choices" in reply:
            ids = [choice["prompt_token_ids"] for choice in reply["choices"]]
            output = reply["choices"][0].get("token_ids") or reply["choices"][0].get("response_token_ids")
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        else:
            line = next(line for line in self.engine.log().splitlines()[::-1] if '"request.received"' in line)
            ids, output = [json.loads(line[line.index("{") :])["obj"]["input_ids"]], None
            details = reply["usage"].get("input_tokens_details") or {}
            cached = details.get("cached_tokens", reply["usage"].get("cache_read_input_tokens", 0))
        ids = ids[0] if ids.count(ids[0]) == len(ids) else ids
        return {"kind": "request", **live, "prompt_token_ids": ids, "output_token_ids": output} | {
            "cached_tokens": cached
        }
