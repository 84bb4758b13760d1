"""Rewrites every generated file. Run it from the repository's root: `.venv/bin/python -m deploy.generate`."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from deploy.grafana import dashboard

ROOT = Path(__file__).resolve().parents[1]


def _envoy_config(arguments: str) -> str:
    argv = [sys.executable, "-m", "extproc", "envoy-config", *arguments.split()]
    return subprocess.check_output(argv, cwd=ROOT, text=True)


def _alerts() -> str:
    source = "deploy/prometheus/alerts.yaml"
    return f"# Copied from {source} by `python -m deploy.generate`.\n{(ROOT / source).read_text()}"


GENERATED: dict[str, Callable[[], str]] = {
    "envoy/envoy.yaml": partial(_envoy_config, "--config envoy/prefixroute.yaml --listen 127.0.0.1:8080"),
    "deploy/demo/envoy.yaml": partial(
        _envoy_config,
        "--config deploy/demo/prefixroute.yaml --listen 0.0.0.0:8080 --router router:9002"
        " --envoy-admin 127.0.0.1:9901 --envoy-stats 0.0.0.0:9902",
    ),
    "deploy/grafana/dashboards/prefixroute.json": dashboard.render,
    # Helm reads only files inside the chart, and a link would break when the chart is copied.
    "deploy/helm/prefixroute/files/dashboard.json": dashboard.render,
    "deploy/helm/prefixroute/files/alerts.yaml": _alerts,
}

if __name__ == "__main__":
    for name, render in GENERATED.items():
        path, text = ROOT / name, render()
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
            print(f"wrote {name}")
