"""Records vLLM's own token ids for the conversations of each family, as digests.

    python -m tests.scorer.prompts.formats.record VLLM [FAMILY...]
    python -m tests.scorer.prompts.formats.record VLLM [FAMILY...] --seed 1 --count 1000

VLLM is the `vllm` program, which needs no GPU and no weights for this. The first form rewrites the digests of
that release. With `--seed`, it writes nothing, and compares our ids with vLLM's on other conversations.
"""

import argparse
import hashlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from scorer import Unscorable
from scorer.prompts import Model, ModelSettings
from scorer.prompts.mismatch import explain_mismatch
from tests.scorer.prompts.formats.conversations import conversations
from tests.scorer.prompts.formats.families import FAMILIES, write_family
from tests.scorer.prompts.small_models import body, ids

DIGESTS = Path(__file__).with_name("digests")
DATE = "2026-03-04"
SEED, COUNT = 0, 120
_TOOL_PARSERS = {"gpt-oss": "openai", "deepseek-v3.2": "deepseek_v32", "deepseek-v4": "deepseek_v4"}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class RenderServer:
    """A client of `vllm launch render` on a Unix socket."""

    def __init__(self, path):
        self._path = str(path)

    def call(self, path, fields=None):
        """Returns the answer, or None if vLLM refuses the request."""
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(self._path)
            data = fields and json.dumps(fields)
            connection.request("POST" if data else "GET", path, data, {"content-type": "application/json"})
            answer = connection.getresponse()
            self.last_answer = answer.read()
            return json.loads(self.last_answer) if answer.status == 200 else None

    def render(self, api, fields):
        answer = self.call(f"/v1/{api}/render", fields)
        return answer and (answer[0] if isinstance(answer, list) else answer)["token_ids"]

    def tokenize(self, query):
        answer = self.call("/tokenize", query)
        return answer and answer["tokens"]


@contextmanager
def serving(program, family, folder):
    path = folder / "socket"
    parser = _TOOL_PARSERS.get(family, "mistral" if family.startswith("mistral") else "hermes")
    command = [program, "launch", "render", folder, "--served-model-name", "m", "--uds", path]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", parser, "--max-model-len", "131072"]
    variables = {"VLLM_SYSTEM_START_DATE": DATE, "VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
    try:
        server = RenderServer(path)
        while True:
            with suppress(OSError):
                server.call("/version")
                break
            if process.poll() is not None:
                raise SystemExit((folder / "log").read_text())
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        process.wait()


def load(folder, version, plain_ids, **settings):
    """The model as a router has it once it has probed an engine of that version."""
    model = Model.load(ModelSettings(name="m", tokenizer=str(folder), **settings))
    model.adopt({"plain": plain_ids}, version)
    return model


def record(server, family, folder):
    version = server.call("/version")["version"]
    cases = conversations(SEED, COUNT)
    model = Model.load(ModelSettings(name="m", tokenizer=str(folder)))
    probes = {name: server.tokenize(query) for name, query in model.probes().items()}
    remote = load(folder, version, probes["plain"], tokenize="engine")
    rendered = [server.render(api, fields) for api, fields in cases]
    path = DIGESTS / f"{family}.json"
    releases = json.loads(path.read_text()) if path.exists() else {}
    releases[version] = {
        "conversations": digest(cases),
        "probes": {name: answer and digest(answer) for name, answer in probes.items()},
        "plain": " ".join(map(str, probes["plain"])),
        "ids": " ".join(digest(each) if each else "-" for each in rendered),
        # The queries with which engine mode got the same ids from /tokenize.
        "queries": " ".join(
            digest(remote.engine_query(body(api, **fields)))
            if each and engine_ids(server, remote, api, fields) == each
            else "-"
            for (api, fields), each in zip(cases, rendered, strict=True)
        ),
    }
    DIGESTS.mkdir(exist_ok=True)
    path.write_text(json.dumps(releases, indent=1, sort_keys=True) + "\n")
    print(f"{family}: vLLM {version} rendered {sum(map(bool, rendered))} of {len(cases)}")


def engine_ids(server, remote, api, fields):
    sent = body(api, **fields)
    answer = server.tokenize(remote.engine_query(sent))
    return answer and remote.read_ids(sent, answer).prompts[0].tokens.tolist()


def compare(server, family, folder, seed, count):
    """Returns how many conversations we render differently. Engine mode's misses are only counted."""
    version = server.call("/version")["version"]
    plain = server.tokenize({"messages": [{"role": "user", "content": "Hi"}]})
    model, remote = load(folder, version, plain), load(folder, version, plain, tokenize="engine")
    rendered = wrong = wrong_remotely = 0
    for at, (api, fields) in enumerate(conversations(seed, count)):
        if theirs := server.render(api, fields):
            rendered += 1
            try:
                ours = ids(model, api, **fields)
                wrong_remotely += engine_ids(server, remote, api, fields) != theirs
            except Unscorable as error:
                print(f"{family} {at}: {error}")
                ours = []
            if ours != theirs:
                wrong += 1
                print(f"{family} {at} ({api}): {explain_mismatch(model, 'chat', ours, theirs, ()).place}")
    print(
        f"{family}: of {rendered} that vLLM {version} rendered, {wrong} differ; {wrong_remotely} by /tokenize"
    )
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("vllm")
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seed", type=int)
    parser.add_argument("--count", type=int, default=1000)
    options, wrong = parser.parse_args(), 0
    for family in options.families:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_family(family, Path(scratch))
            with serving(options.vllm, family, folder) as server:
                if options.seed is None:
                    record(server, family, folder)
                else:
                    wrong += compare(server, family, folder, options.seed, options.count)
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
