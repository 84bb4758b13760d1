"""An Envoy that takes its listener and clusters from files, so that they change while streams go on."""

import asyncio
import json
import re
from pathlib import Path

from extproc.children import envoy_command
from extproc.cli.up.child import Child, answer_of, output_of
from extproc.config.schema import Config
from extproc.errors import ConfigError, cannot_listen
from extproc.proxy.bootstrap import EnvoyOptions, bootstrap
from extproc.proxy.bootstrap.nodes import Node

_WORKERS = 2
_FLAGS = (
    # A replaced listener closes each connection after its response, and would cut it only after a day.
    *("--drain-strategy", "immediate", "--drain-time-s", "86400"),
    # Without this, Envoy warns ten times a second while the router restarts, and again for each request.
    *("--component-log-level", "config:error,ext_proc:error"),
)
_JSON_LINE = '{"time": "%Y-%m-%dT%T.%e%z", "level": "%l", "message": "Envoy: %j"}'
_TYPES = "type.googleapis.com/envoy.config"


class ManagedEnvoy(Child):
    def __init__(self, options: EnvoyOptions, folder: Path, log_format: str) -> None:
        """Only we can read `folder`. It has the admin socket, and filters that may hold clients' keys."""
        json_log = ["--log-format", _JSON_LINE] if log_format == "json" else []
        super().__init__("Envoy", [*envoy_command(folder / "envoy.json", _WORKERS), *_FLAGS, *json_log])
        self._options = options
        self._folder, self._admin_socket = folder, str(folder / "admin")

    async def configure(self, config: Config) -> None:
        """A config that Envoy would refuse changes nothing."""
        document = bootstrap(config, self._options)
        whole = self._write("whole.json", document)
        try:
            await output_of(*envoy_command(whole, 1), "--mode", "validate")
        except ConfigError as error:
            # Envoy quotes a client's key that is listed twice.
            cause = re.sub(r"(key: ').*", r"\1...'", str(error).rpartition(f"{whole}': ")[2], flags=re.DOTALL)
            raise ConfigError(f"Envoy refuses the config: {cause}") from None
        resources = document["static_resources"]
        (listener,) = resources.pop("listeners")
        # By default Envoy would share the port with another Envoy, without an error.
        listener["enable_reuse_port"] = False
        # Envoy may see the listener's file before that of its clusters.
        listener["filter_chains"][0]["filters"][0]["typed_config"]["route_config"]["validate_clusters"] = (
            False
        )
        clusters = {each["name"]: each for each in resources["clusters"]}
        # Envoy takes the cluster of its xDS server only from the bootstrap.
        resources["clusters"] = [clusters.pop("prefixroute_xds")]
        files = (
            ("cds", "cluster.v3.Cluster", [*clusters.values()]),
            ("lds", "listener.v3.Listener", [listener]),
        )
        for name, kind, items in files:
            path = self._write(
                f"{name}.json", {"resources": [{"@type": f"{_TYPES}.{kind}", **i} for i in items]}
            )
            document["dynamic_resources"][f"{name}_config"] = {"path_config_source": {"path": str(path)}}
        self._write("envoy.json", document | {"admin": {"address": {"pipe": {"path": self._admin_socket}}}})

    async def is_listening(self) -> bool:
        if await self._count("listener_manager.(listener_create_failure|lds.update_rejected)"):
            raise cannot_listen("--listen", self._options.listen, "Envoy could not open it")
        return "LIVE" in await self._admin("GET", "/ready")

    async def drain(self) -> None:
        """Takes no new connections, and returns once every response has been sent."""
        await self._admin("POST", "/drain_listeners?graceful&skip_exit")
        await self._admin("POST", "/drain_listeners")
        while await self._count("http.inference.downstream_(rq_active|cx_tx_bytes_buffered)"):
            await asyncio.sleep(0.1)

    def _write(self, name: str, content: Node) -> Path:
        """Envoy notices a file only when it is moved into place."""
        (self._folder / "draft").write_text(json.dumps(content, default=str))
        return (self._folder / "draft").replace(self._folder / name)

    async def _count(self, stats: str) -> int:
        text = await self._admin("GET", f"/stats?filter=^{stats}$")
        return sum(map(int, re.findall(r": (\d+)$", text, re.MULTILINE)))

    async def _admin(self, method: str, path: str) -> str:
        return await answer_of(method, f"http://envoy{path}", self._admin_socket)
