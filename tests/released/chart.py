"""The Helm chart: its defaults, and what the files in `inputs/values` render."""

import json
import re
import subprocess
from pathlib import Path

import yaml

import extproc
from tests.released.changed_defaults import UPGRADE_FLAGS
from tests.released.compare import INPUTS
from tests.released.files import settings_of
from tests.tools import tool

CHART = Path(extproc.__file__).parents[1] / "deploy/helm/prefixroute"
# The values files mark their strings with `my-`, and their numbers with 47, so that each can be found again.
_MARKED = re.compile(r"\bmy-[a-z-]+|\b47\d*\b")


def read(folder):
    defaults = yaml.safe_load((CHART / "values.yaml").read_bytes())
    # A release may move to a newer Envoy.
    del defaults["envoy"]["image"]
    return {
        "defaults": defaults,
        "renders": {path.name: _render(path, folder) for path in sorted((INPUTS / "values").iterdir())},
    }


def _render(values, folder):
    argv = [tool("helm"), "template", "router", CHART, "--namespace=llm", "--values", values]
    argv += UPGRADE_FLAGS.get(values.name, [])
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    marked = set(_MARKED.findall(values.read_text()))
    objects = {}
    for each in filter(None, yaml.safe_load_all(done.stdout)):
        spec = each.get("spec", {})
        facts = {"has_values": sorted(marked & set(_MARKED.findall(json.dumps(each))))}
        if each["kind"] == "Deployment":
            # Kubernetes refuses an upgrade that changes this.
            facts["selector"] = json.dumps(spec["selector"], sort_keys=True)
            facts["containers"] = [container["name"] for container in spec["template"]["spec"]["containers"]]
        if each["kind"] == "Service":
            facts["ports"] = {port["name"]: port["port"] for port in spec["ports"]}
        if config := each.get("data", {}).get("prefixroute.yaml"):
            (folder / "prefixroute.yaml").write_text(config)
            settings = settings_of(folder / "prefixroute.yaml")
            facts["config"] = {key: settings[key] for key in yaml.safe_load(config)}
        objects[f"{each['kind']} {each['metadata']['name']}"] = facts
    return objects
