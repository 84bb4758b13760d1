"""Records vLLM's own token ids for the conversations of each family, as digests.

    python -m tests.scorer.prompts.formats.record PYTHON [FAMILY...]
    python -m tests.scorer.prompts.formats.record PYTHON [FAMILY...] --seed 1 --count 1000

PYTHON is that of an environment with vLLM, which needs no GPU and no weights for this. The first form
rewrites that release's digests. The second compares our ids with vLLM's on other conversations.
"""

import argparse
import hashlib
import json
import os
import subprocess
import tempfile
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


class VllmRoutes:
    """A client of vllm_renderer.py, for one family."""

    def __init__(self, process, family, folder):
        self._process = process
        self.flags = ["--model", str(folder), "--served-model-name", "m", "--max-model-len", "131072"]
        self.flags += ["--dtype", "bfloat16"]
        if not family.startswith("mistral"):  # vLLM takes tools for Mistral with no parser.
            self.flags += [
                "--enable-auto-tool-choice",
                "--tool-call-parser",
                _TOOL_PARSERS.get(family, "hermes"),
            ]

    def call(self, path, fields=None):
        """Returns the answer, or None if vLLM refuses the request."""
        print(json.dumps([self.flags, path, fields]), file=self._process.stdin, flush=True)
        status, self.last_answer = json.loads(self._process.stdout.readline())
        return json.loads(self.last_answer) if status == 200 else None

    def render(self, api, fields):
        answer = self.call(f"/v1/{api}/render", fields)
        return answer and (answer[0] if isinstance(answer, list) else answer)["token_ids"]

    def tokenize(self, query):
        answer = self.call("/tokenize", query)
        return answer and answer["tokens"]


def start_vllm(python):
    variables = {
        "VLLM_SYSTEM_START_DATE": DATE,
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_LOGGING_LEVEL": "CRITICAL",
    }
    command, pipe = [python, "-P", Path(__file__).with_name("vllm_renderer.py")], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | variables)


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
    path = DIGESTS / f"{family}-{version}.json"
    recorded = {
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
    path.write_text(json.dumps(recorded, indent=1) + "\n")
    print(f"{family}: vLLM {version} rendered {sum(map(bool, rendered))} of {len(cases)}")


def engine_ids(server, remote, api, fields):
    sent = body(api, **fields)
    answer = server.tokenize(remote.engine_query(sent))
    return answer and remote.read_ids(sent, answer).prompts[0].tokens.tolist()


def compare(server, family, folder, seed, count):
    """Returns how many conversations we render differently. Engine mode's misses are only counted."""
    version = server.call("/version")["version"]
    model = Model.load(ModelSettings(name="m", tokenizer=str(folder)))
    probes = {name: server.tokenize(query) for name, query in model.probes().items()}
    assert model.adopt(probes, version) == []
    remote = load(folder, version, probes["plain"], tokenize="engine")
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
    parser.add_argument("python")
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seed", type=int)
    parser.add_argument("--count", type=int, default=1000)
    options, wrong = parser.parse_args(), 0
    with start_vllm(options.python) as process, tempfile.TemporaryDirectory() as scratch:
        for family in options.families:
            folder = write_family(family, Path(scratch, family))
            server = VllmRoutes(process, family, folder)
            if options.seed is None:
                record(server, family, folder)
            else:
                wrong += compare(server, family, folder, options.seed, options.count)
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
