"""The images and the compose stack under Docker. These tests skip where no engine answers.

They run in order on one stack, in a project of their own. It is built from a copy of the checkout that only
its owner can read, as after a clone under umask 077.
"""

import json
import os
import secrets
import shutil
import subprocess
import time
from contextlib import suppress
from urllib.parse import quote

import pytest

from fleetsim.stack import MODEL, fetch, free_port
from tests.deploy.native_compose import eventually
from tests.tools import ROOT

COPIED = (
    *("Dockerfile", ".dockerignore", "LICENSE", "README.md", "pyproject.toml"),
    *("locks", "scorer", "extproc", "fleetsim", "deploy", "tests/e2e/test_pool.py"),
)
REAL = ("--file=deploy/compose.vllm.yaml",)

pytestmark = pytest.mark.timeout(1200)


class Project:
    def __init__(self, folder):
        self.folder, self.name = folder, f"prefixroute-test-{secrets.token_hex(4)}"
        self.ports = {name: str(free_port()) for name in ("ENVOY_PORT", "PROMETHEUS_PORT", "GRAFANA_PORT")}

    def docker(self, *arguments, check=True):
        environment = os.environ | self.ports
        done = subprocess.run(
            ["docker", *arguments], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout[-4000:] + done.stderr[-4000:]
        return done

    def compose(self, *arguments, check=True):
        project = ("compose", f"--project-name={self.name}", "--file=deploy/compose.yaml")
        return self.docker(*project, *arguments, check=check)

    def ask(self, service, path, body=None):
        """The JSON answer from a published port, or None while there is none."""
        with suppress(OSError):
            return json.loads(fetch(f"http://127.0.0.1:{self.ports[f'{service}_PORT']}{path}", body))

    def has_series(self, query):
        answer = self.ask("PROMETHEUS", f"/api/v1/query?query={quote(query)}")
        return answer and answer["data"]["result"]


def has_engine():
    commands = (["docker", "info"], ["docker", "compose", "version"])
    with suppress(OSError, subprocess.TimeoutExpired):
        return not any(subprocess.run(each, capture_output=True, timeout=60).returncode for each in commands)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if not has_engine():
        pytest.skip("no Docker engine with Compose answers")
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "tests/e2e").mkdir(parents=True)
    for name in COPIED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
        # Root's files would not show that the stack can read a user's.
        if os.geteuid() == 0:
            with suppress(OSError):
                os.chown(path, 1000, 1000)
    project = Project(folder)
    try:
        project.compose("up", "--build", "--detach")
        yield project
    finally:
        print(project.compose("logs", "--tail=30", check=False).stdout)
        project.compose("--profile=e2e", "down", "--volumes", "--timeout=1", "--rmi=local", check=False)


def test_the_e2e_service_passes(project):
    output = project.compose("run", "--build", "--rm", "--no-deps", "e2e").stdout
    assert " passed" in output and "skipped" not in output


def test_prometheus_scrapes_every_service_and_records_the_traffic(project):
    eventually(lambda: project.has_series("count(up == 1) == count(up) == 5"), "five targets")
    eventually(lambda: project.has_series("rate(prefixroute_prompt_tokens_total[1m]) > 0"), "traffic")
    groups = project.ask("PROMETHEUS", "/api/v1/rules")["data"]["groups"]
    assert groups and not any(rule["health"] == "err" for group in groups for rule in group["rules"])


def test_grafanas_user_reads_the_dashboard(project):
    seen = project.compose("exec", "-T", "grafana", "cat", "/etc/grafana/dashboards/prefixroute.json").stdout
    assert seen == (ROOT / "deploy/grafana/dashboards/prefixroute.json").read_text()


def test_grafana_has_the_dashboard_and_reads_prometheus(project):
    if project.compose("exec", "-T", "grafana", "test", "-d", "/usr/share/grafana", check=False).returncode:
        pytest.skip("this engine's image under Grafana's name is a stand-in")
    board = eventually(lambda: project.ask("GRAFANA", "/api/dashboards/uid/prefixroute"), "the dashboard")
    assert board["dashboard"]["panels"]
    query = {
        "refId": "A",
        "datasource": {"uid": "prometheus"},
        "expr": "prefixroute_build_info",
        "instant": True,
    }
    answer = project.ask("GRAFANA", "/api/ds/query", {"from": "now-5m", "to": "now", "queries": [query]})
    assert answer["results"]["A"]["frames"][0]["data"]["values"][1] == [1]


def test_the_router_follows_an_edit_of_its_config(project):
    config = project.folder / "deploy/demo/prefixroute.yaml"
    config.write_text(config.read_text() + "shadow: true\n")
    eventually(lambda: project.has_series("prefixroute_shadow == 1"), "shadow mode")


def test_envoy_serves_and_keeps_quiet_while_the_router_is_down(project):
    project.compose("kill", "router")
    since = time.time()
    eventually(
        lambda: project.has_series('max_over_time(up{job="prefixroute"}[10s]) == 0'), "two failed scrapes"
    )
    assert project.ask("ENVOY", "/v1/completions", {"model": MODEL, "prompt": "a"})["choices"]
    lines = project.compose("logs", f"--since={since:.0f}", "envoy").stdout.splitlines()
    assert len(lines) < 0.5 * (time.time() - since), lines[:5]


def test_a_broken_config_leaves_envoy_its_last_good_file(project):
    def prepare():
        project.compose(*REAL, "up", "--detach", "--wait", "--force-recreate", "config")
        return project.compose(*REAL, "run", "--rm", "--no-deps", "prepare", check=False)

    def envoys_file():
        reader = ("run", "--rm", "--no-deps", "--entrypoint=cat", "envoy", "/etc/envoy/envoy.yaml")
        return project.compose(*REAL, *reader).stdout

    assert prepare().returncode == 0
    good = envoys_file()
    assert "host.docker.internal" in good
    config = project.folder / "deploy/vllm/prefixroute.yaml"
    config.write_text(config.read_text().replace("endpoints:", "endponts:"))
    failed = prepare()
    assert failed.returncode and "endponts" in failed.stdout + failed.stderr
    assert envoys_file() == good


def test_a_change_to_the_readme_rebuilds_one_small_layer(project):
    image = f"{project.name}-router"

    def layers():
        return json.loads(project.docker("inspect", "--format={{json .RootFS.Layers}}", image).stdout)

    before = layers()
    readme = project.folder / "README.md"
    readme.write_text(readme.read_text() + "One more line.\n")
    project.compose("build", "router")
    after = layers()
    assert after[:-1] == before[:-1] and after[-1] != before[-1]
    sizes = project.docker("history", "--human=false", "--format={{.Size}}", image).stdout.split()
    newest = next(size for size in map(int, sizes) if size)
    print(f"the project's layer has {newest} bytes")
    assert newest < 20e6
