import re
import subprocess

import pytest
import yaml

from tests.tools import ROOT, tool

CASES = ROOT / "tests/deploy/alert_cases.yaml"
RULES = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())["groups"][0]["rules"]


@pytest.mark.parametrize(
    "arguments",
    [("check", "config", ROOT / "deploy/prometheus/prometheus.yaml"), ("test", "rules", CASES)],
    ids=["config", "cases"],
)
def test_promtool_passes(arguments):
    done = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES])
def test_an_alert_has_a_case_that_fires_one_that_does_not_and_an_entry_in_the_docs(alert):
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    assert {"exp_alerts" in check for check in checks if check["alertname"] == alert} == {True, False}
    assert re.search(rf"(?m)^### {alert}$", (ROOT / "docs/monitoring.md").read_text())
