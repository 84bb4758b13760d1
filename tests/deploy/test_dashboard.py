import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.tools import ROOT, tool

TEXT = (ROOT / "deploy/grafana/dashboards/prefixroute.json").read_text()
TOP = json.loads(TEXT)["panels"]
PANELS = [panel for each in TOP for panel in each.get("panels", [each])]
MISTAKES = {
    "wrong_type": ('"decimals": 1', '"decimals": "1"'),
    "unknown_key": ('"includeAll"', '"includeEvery"'),
    "unknown_panel_option": ('"wideLayout"', '"wide": true, "wideLayout"'),
    "unknown_choice": ('"mode": "multi"', '"mode": "many"'),
}


def test_grafanas_types_accept_the_dashboard_and_refuse_mistakes(tmp_path):
    compiler = Path(tool("tsc")).resolve()
    modules = compiler.parents[2]
    if not (modules / "@grafana/schema").is_dir():
        tool("@grafana/schema")  # Some other tsc: this skips or fails as for any missing program.
    (tmp_path / "node_modules").symlink_to(modules)
    shutil.copy(ROOT / "tests/deploy/grafana_types/checks.ts", tmp_path)
    texts = {"shipped": TEXT} | {name: TEXT.replace(*change, 1) for name, change in MISTAKES.items()}
    for name, text in texts.items():
        source = f'import type {{ Dashboard }} from "./checks";\nexport const dashboard: Dashboard = {text}'
        (tmp_path / f"{name}.ts").write_text(source)

    flags = "--strict --noEmit --skipLibCheck --lib es2022 --module esnext --moduleResolution bundler".split()  # noqa: SIM905
    argv = [compiler, *flags, *(f"{name}.ts" for name in texts)]
    output = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout

    refused = {line.split(".ts(")[0] for line in output.splitlines() if not line.startswith(" ")}
    assert refused == set(MISTAKES), output


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_has_a_unit_a_description_and_the_chosen_data_source(panel):
    assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
    assert panel["datasource"]["uid"] == "${datasource}"
    assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24


def test_the_first_screen_fits_a_laptop_and_the_rest_is_folded():
    shown = [each for each in TOP if each["type"] != "row"]
    assert max(each["gridPos"]["y"] + each["gridPos"]["h"] for each in shown) <= 18
    assert all(each["collapsed"] for each in TOP if each["type"] == "row")
    assert len({panel["title"] for panel in PANELS}) == len({panel["id"] for panel in PANELS}) == len(PANELS)


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_follows_the_chosen_pool_and_a_graph_of_zeros_has_a_sane_axis(panel):
    for target in panel["targets"]:
        query = target["expr"].replace("prefixroute:objective_target", "")
        selectors = re.findall(
            r"\b((?:prefixroute|envoy_http|envoy_cluster_up|ALERTS)[\w:]*)(\{.*?\})?", query
        )
        for name, labels in selectors:
            assert "$namespace" in labels and "$job" in labels, name
    if panel["type"] == "timeseries":
        assert panel["fieldConfig"]["defaults"]["custom"]["axisSoftMax"]
