"""Loading from a hub on loopback. The client reads its environment on import, so each load is a process."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.scorer.prompts.formats.families import write_family

LOAD = """
import sys
from scorer.prompts import Model
from scorer.prompts import ModelError
from scorer.prompts import ModelSettings
from scorer.prompts.tokenizer import files
from scorer.prompts import parse_body
files.FIRST_ANSWER_SECONDS = files.DOWNLOAD_SECONDS = float(sys.argv[3])
try:
    model = Model.load(ModelSettings(name=sys.argv[1], revision=sys.argv[2] or None))
except ModelError as error:
    print(error)
else:
    chat = parse_body("/v1/chat/completions", b'{"messages": [{"role": "user", "content": "U"}]}')
    print(model.decode(model.read(chat).prompts[0].tokens))
"""


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.cache = folder, cache
        self.asked = set()
        self.hangs_on = None
        self.is_mirror = False
        self.closing = threading.Event()

    def load(self, repo="org/open", revision="", seconds=60, **variables):
        env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.cache)}
        env |= {"HF_HUB_ETAG_TIMEOUT": "100000", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-c", LOAD, repo, revision, str(seconds)]
        return subprocess.check_output(command, env=env | variables, text=True, timeout=120).strip()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/tree/" in self.path and not self.server.is_mirror:
            files = [
                {"type": "file", "path": path.name, "size": 1, "oid": "0"}
                for path in self.server.folder.iterdir()
            ]
            self.answer(200, {}, json.dumps(files).encode())
            return
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.asked.add(name)
        if self.server.hangs_on in (name, "all"):
            self.server.closing.wait()
            return
        commit = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        file = self.server.folder / name
        if repo == "org/gated" and self.headers["Authorization"] != "Bearer letmein":
            self.refuse(401, "GatedRepo")
        elif repo not in ("org/open", "org/gated"):
            self.refuse(404, "RepoNotFound")
        elif revision not in ("main", "v2"):
            self.refuse(404, "RevisionNotFound")
        elif name == "chat_template.jinja":
            self.answer(200, commit, f"template of {revision}".encode())
        elif file.is_file():
            self.answer(200, commit, file.read_bytes())
        else:
            self.refuse(404, "EntryNotFound", commit)

    do_HEAD = do_GET

    def refuse(self, status, code, headers=None):
        self.answer(status, {} if self.server.is_mirror else {"X-Error-Code": code, **(headers or {})}, b"")

    def answer(self, status, headers, data):
        self.send_response(status)
        for key, value in (
            headers | {"ETag": hashlib.sha1(data).hexdigest(), "Content-Length": len(data)}
        ).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(folder, tmp_path):
    with Hub(folder, tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_fetches_only_tokenizer_files_of_the_revision(hub):
    assert hub.load(revision="v2") == "template of v2"
    assert all(name.endswith((".json", ".jinja")) for name in hub.asked - {""})
    assert "has no revision v3" in hub.load(revision="v3")


def test_a_gated_model_needs_the_token(hub):
    assert "is gated. Accept its terms on the hub and set HF_TOKEN" in hub.load("org/gated")
    assert hub.load("org/gated", HF_TOKEN="letmein") == "template of main"


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_missing_file_is_told_from_a_missing_model(hub, is_mirror):
    hub.is_mirror = is_mirror
    assert hub.load() == "template of main"
    assert "Check the hub id" in hub.load("org/typo")


def test_offline_uses_the_cache_and_never_the_hub(hub):
    assert "HF_HUB_OFFLINE is set" in hub.load(HF_HUB_OFFLINE="1")
    assert not hub.asked
    hub.load()
    hub.asked.clear()
    assert hub.load(HF_HUB_OFFLINE="1") == "template of main"
    assert not hub.asked


@pytest.mark.parametrize("hangs_on", ["all", "tokenizer.json"])
def test_a_hung_hub_gives_an_error_or_the_cached_files(hub, hangs_on):
    hub.hangs_on = hangs_on
    assert "(no answer in time), and it is not in the cache" in hub.load(seconds=0.7)
    hub.hangs_on = None
    hub.load()
    hub.hangs_on = hangs_on
    assert hub.load(seconds=0.7) == "template of main"


def test_mistrals_tokenizer_is_fetched_only_beside_its_own_weights(hub, folder, tmp_path):
    hub.folder = shutil.copytree(folder, tmp_path / "repository")
    write_family("mistral-v7", hub.folder)
    assert hub.load(revision="v2") == "<s>[INST] U[/INST]"
    assert "consolidated.safetensors" not in hub.asked
    (hub.folder / "consolidated.safetensors").unlink()
    assert hub.load() == "template of main"


def test_mistrals_tokenizer_is_found_in_the_cache(hub, tmp_path):
    hub.folder = write_family("mistral-v7", tmp_path / "repository")
    hub.load()
    assert hub.load(HF_HUB_OFFLINE="1") == "<s>[INST] U[/INST]"
