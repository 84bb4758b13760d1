import re
import subprocess

import pytest
import yaml

from tests.tools import ROOT, tool

CASES = ROOT / "tests/deploy/alert_cases.yaml"
GROUPS = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
*FAULTS, HEALTHY = yaml.safe_load(CASES.read_text())["tests"]


@pytest.mark.parametrize(
    "arguments",
    [("check", "config", ROOT / "deploy/prometheus/prometheus.yaml"), ("test", "rules", CASES)],
    ids=["config", "cases"],
)
def test_promtool_passes(arguments):
    done = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("alert", sorted({rule["alert"] for rule in RULES if "alert" in rule}))
def test_an_alert_fires_in_one_case_is_quiet_in_the_healthy_one_and_is_in_the_runbook(alert):
    def outcomes(*cases):
        checks = (check for case in cases for check in case["alert_rule_test"])
        return {"exp_alerts" in check for check in checks if check["alertname"] == alert}

    assert True in outcomes(*FAULTS) and outcomes(HEALTHY) == {False}
    assert re.search(rf"(?m)^### {alert}$", (ROOT / "docs/monitoring.md").read_text())


def test_the_healthy_case_has_every_metric_that_a_rule_reads():
    read = {
        name for rule in RULES for name in re.findall(r"\b(?:prefixroute|envoy)_\w+\b(?!=)", rule["expr"])
    }
    given = {each["series"].partition("{")[0] for each in HEALTHY["input_series"]}
    assert read - given == set()
