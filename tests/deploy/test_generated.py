import subprocess

import pytest

from deploy.generate import GENERATED
from fleetsim.stack import envoy_binary
from tests.tools import ROOT

BOOTSTRAPS = [
    str(path.relative_to(ROOT))
    for folder in ("envoy", "deploy")
    for path in sorted((ROOT / folder).rglob("*.yaml"))
    if "\nstatic_resources:" in f"\n{path.read_text()}"
]


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_file_is_current(name):
    is_current = (ROOT / name).read_text() == GENERATED[name]()
    assert is_current, f"{name} is out of date. Run `.venv/bin/python -m deploy.generate`."


@pytest.mark.parametrize("name", sorted({*BOOTSTRAPS, "envoy/envoy.yaml", "deploy/demo/envoy.yaml"}))
def test_envoy_accepts_a_shipped_config(name):
    done = subprocess.run(
        [envoy_binary(), "--mode", "validate", "-c", ROOT / name], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
