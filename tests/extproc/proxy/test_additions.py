"""`--add` and `--envoy-stats`. tests/deploy/test_security_page.py runs added filters in real Envoy."""

from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner

from extproc.cli import main
from fleetsim.stack import Stack, free_port
from tests.e2e.clients import ext_proc_of, send

PLAIN = "http_filters:\n  - name: first  # café\nclusters:\n  - name: auth\ntracing: {verbose: true}\n"


def envoy_config(*flags):
    pool = ["--model=tiny", f"--endpoint=127.0.0.1:{free_port()}"]
    return CliRunner().invoke(main, ["envoy-config", *pool, *flags])


@pytest.mark.parametrize(
    "data", [PLAIN.encode(), PLAIN.replace("\n", "\r\n").encode("utf-8-sig"), PLAIN.encode("utf-16")]
)
def test_filters_go_first_however_the_file_was_saved(tmp_path, data):
    (tmp_path / "add.yaml").write_bytes(data)
    document = yaml.safe_load(envoy_config(f"--add={tmp_path / 'add.yaml'}").stdout)
    assert ext_proc_of(document)[0]["http_filters"][0] == {"name": "first"}
    assert ext_proc_of(document)[0]["tracing"] == {"verbose": True}
    assert document["static_resources"]["clusters"][-1] == {"name": "auth"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "must have one or more of the keys"),
        (b"httpFilters: []", "and no other"),
        (b"http_filters: {name: a}", "http_filters must be a list"),
        (b"http_filters: [hush]\nhttp_filters: []", "add.yaml:2: is not valid YAML: a key appears twice"),
        (b"http_filters:\n\t- key: hush", "add.yaml:2: is not valid YAML"),
        (PLAIN.encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_and_never_quoted(tmp_path, data, message):
    (tmp_path / "add.yaml").write_bytes(data)
    done = envoy_config(f"--add={tmp_path / 'add.yaml'}")
    assert (done.exit_code, done.stdout) == (1, "")
    assert message in done.stderr and "hush" not in done.stderr


def test_the_stats_port_shows_the_stats_and_nothing_else_of_the_admin_port():
    listen, admin, stats = (f"127.0.0.1:{free_port()}" for _ in range(3))
    assert "add --envoy-admin" in envoy_config(f"--envoy-stats={stats}").stderr
    flags = [f"--listen={listen}", f"--envoy-admin={admin}", f"--envoy-stats={stats}"]
    with Stack() as stack:
        stack.start_envoy_with(
            yaml.safe_load(envoy_config(*flags, f"--router=127.0.0.1:{free_port()}").stdout)
        )
        port = SimpleNamespace(address=stats)
        assert b"envoy_server_uptime" in send(port, None, "/stats/prometheus").body
        for path in ("/config_dump", "/stats", "/stats/prometheus/../../config_dump"):
            assert send(port, None, path).status == 404
