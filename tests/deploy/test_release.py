"""Runs those steps of the release workflow that need neither Docker nor GitHub."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.deploy.test_helm import LEAST, pod_of, render
from tests.tools import ROOT, tool

WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/release.yaml").read_text())
CHECK, *BUILD = (step["run"] for step in WORKFLOW["jobs"]["packages"]["steps"] if "run" in step)
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.fixture
def checkout(tmp_path):
    for name in ("scorer", "extproc", "fleetsim", "deploy/helm"):
        shutil.copytree(
            ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def run(script, folder, tag=f"v{VERSION}"):
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(tool("helm")).parent), os.defpath])
    environment = os.environ | {"PATH": path, "GITHUB_REF_NAME": tag}
    return subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_a_tag_gives_the_wheel_and_a_chart_for_that_version(checkout):
    for script in (CHECK, *BUILD):
        done = run(script, checkout)
        assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(checkout / f"dist/prefixroute-{VERSION}-py3-none-any.whl") as wheel:
        modules = {str(path.relative_to(checkout)) for path in checkout.glob("[sef]*/**/*.py")}
        assert modules and modules <= set(wheel.namelist())
    objects = render(LEAST, checkout / f"dist/prefixroute-{VERSION}.tgz")
    assert pod_of(objects)["spec"]["containers"][0]["image"] == f"prefixroute:{VERSION}"


def test_versions_that_differ_stop_the_release(checkout):
    assert "Make them agree" in run(CHECK, checkout, tag="v99.0.0").stdout
    chart = checkout / "deploy/helm/prefixroute/Chart.yaml"
    chart.write_text(chart.read_text().replace(f"\nversion: {VERSION}", "\nversion: 99.0.0"))
    assert run(CHECK, checkout).returncode == 1
