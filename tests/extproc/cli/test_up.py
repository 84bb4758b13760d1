"""The parts of `prefixroute up` that need no pool. tests/e2e/test_day_two.py runs the whole."""

import asyncio
import json
import re
import socket
from contextlib import ExitStack

import pytest

from extproc.cli.up.child import Child
from extproc.cli.up.managed_envoy import ManagedEnvoy
from extproc.cli.up.supervisor import reserve
from extproc.config.schema import Config
from extproc.errors import ConfigError
from extproc.proxy.bootstrap import EnvoyOptions
from extproc.proxy.bootstrap.nodes import typed
from fleetsim.stack import free_port
from tests.waiting import until


def test_a_default_port_moves_past_other_programs_and_other_reservations():
    port = free_port(21)
    address = f"127.0.0.1:{port}"
    with ExitStack() as held, socket.create_server(("127.0.0.1", port), reuse_port=True):
        moved = [reserve("metrics", address, held, may_move=True) for _ in range(2)]
        assert moved == [f"127.0.0.1:{port + 10}", f"127.0.0.1:{port + 20}"]
        for taken in (address, moved[0]):
            with pytest.raises(
                ConfigError, match=rf"metrics: cannot listen on {taken} \(Address already in use\)"
            ):
                reserve("metrics", taken, held)


async def test_a_filter_that_envoy_refuses_is_named_and_its_keys_are_not(tmp_path):
    auth = typed("filters.http.api_key_auth.v3.ApiKeyAuth", key_sources=[{"header": "authorization"}])
    auth["credentials"] = [{"client": name, "key": "hush"} for name in "ab"]
    (additions := tmp_path / "add.yaml").write_text(
        json.dumps({"http_filters": [{"name": "a", "typed_config": auth}]})
    )
    envoy = ManagedEnvoy(EnvoyOptions("127.0.0.1:1", additions=additions), tmp_path, "text")
    with pytest.raises(ConfigError, match=r"^Envoy refuses the config: Duplicated credential key") as raised:
        await envoy.configure(Config(models="tiny", endpoints=[]))
    assert "hush" not in str(raised.value)
    assert not (tmp_path / "lds.json").exists()


async def test_a_child_that_never_starts_is_an_error_and_a_later_crash_waits_longer_each_time(caplog):
    child = Child("it", ["false"])
    with pytest.raises(ConfigError, match="it did not start"):
        await child.start(lambda: asyncio.sleep(0, False))
    keeping = asyncio.create_task(child.keep_running())
    await until(lambda: len(caplog.records) >= 3)
    keeping.cancel()
    await child.end(0)
    assert re.findall(r"again in (\S+) s", caplog.text)[:3] == ["0.1", "0.2", "0.4"]
