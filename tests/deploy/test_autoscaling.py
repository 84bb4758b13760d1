"""The KEDA rule's queries, as Prometheus evaluates them."""

import subprocess

import pytest
import yaml

from tests.tools import ROOT, tool

TRIGGERS = yaml.safe_load((ROOT / "deploy/keda/scaledobject.yaml").read_text())["spec"]["triggers"]
QUERIES = {each["name"]: each["metadata"]["query"] for each in TRIGGERS}
HELD = {'queue_requests{instance="r1"}': 10, 'queue_requests{instance="r2"}': 5}
IN_ENGINES = {
    f'engine_waiting_requests{{instance="{router}", endpoint="{engine}"}}': count
    for router in ("r1", "r2")
    for engine, count in (("a:1", 2), ("b:1", 1))
}


@pytest.mark.parametrize(
    ("trigger", "series", "expected"),
    [
        ("waiting", HELD | IN_ENGINES, [18]),
        ("waiting", HELD, [15]),
        ("waiting", {}, []),
        ("saturation", {'saturation{instance="decider"}': 0.75, 'saturation{instance="standby"}': 0}, [0.75]),
        ("traffic", {'requests_total{endpoint="a:1"}': "0+15"}, [1]),
        ("traffic", {'requests_total{endpoint="a:1"}': 7, 'in_flight_requests{endpoint="a:1"}': 2}, [2]),
        ("traffic", {"queue_requests": 0}, [0]),
    ],
    ids=[
        "each engine counts once",
        "engines with no metrics",
        "no router",
        "a standby",
        "short requests",
        "long requests",
        "no engine",
    ],
)
def test_a_query_gives_one_number_for_the_pool(tmp_path, trigger, series, expected):
    check = {
        "expr": QUERIES[trigger],
        "eval_time": "5m",
        "exp_samples": [{"value": each} for each in expected],
    }
    inputs = [{"series": f"prefixroute_{name}", "values": f"{value}x20"} for name, value in series.items()]
    case = {"interval": "15s", "input_series": inputs, "promql_expr_test": [check]}
    path = tmp_path / "case.yaml"
    path.write_text(yaml.safe_dump({"tests": [case]}))
    done = subprocess.run([tool("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
