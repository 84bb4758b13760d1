"""SGLang's HTTP routes, turned into the router's own types."""

import secrets
from collections.abc import Mapping

import msgspec

from extproc import addresses
from extproc.config.schema import Role
from extproc.engines.adapter import EngineMetrics, EventSource, Fixes, ServedName, Usage, UsageReader
from extproc.engines.body import Changes
from extproc.engines.calls import NO_SUCH_ROUTE, EngineCalls, EngineError, OptionalRoute
from extproc.engines.engine import Engine
from extproc.engines.kinds import HEALTH_PATH
from extproc.engines.sglang.kv_wire import decode_batch
from extproc.engines.sglang.metrics import read_metrics
from extproc.engines.sglang.server_info import ServerInfo
from scorer.prompts import Api
from scorer.prompts.settings import release_of

# SGLang's /health generates a token, and looks for the result only once a second.
_HEALTH_SECONDS = 5.0
_BOOTSTRAP_PORT = 8998
# Prefillers and decoders refuse a request with no room, and up to 0.5.23 a data-parallel prefiller exits on
# it. SGLang's own health check names this host, which is never dialled. Such a prompt is not cached.
_NO_TRANSFER = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
_EVENTS_FLAG = (
    """--kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5857"}'"""
)

SGLANG_FIXES = Fixes(
    unreachable="start SGLang, with --host 0.0.0.0 and this --port",
    api_key="set api_key or PREFIXROUTE_API_KEY to SGLang's --api-key",
    model_name="start SGLang with --served-model-name as under `models:`, or add its name there",
    no_events=(
        f"start SGLang with {_EVENTS_FLAG} and without --disable-radix-cache; "
        "if it has no /server_info, also set `events`; "
        "if its endpoint is a plain host and port, set `events_listen`"
    ),
    no_replay='"replay_endpoint" in --kv-events-config heals lost events',
    silent_replay=f"start SGLang with {_EVENTS_FLAG}, or correct `replay`",
    no_cached_tokens="start SGLang with --enable-cache-report",
    no_offload_tokens="SGLang's host tier announces its tokens; check which storage backend sends these",
    no_load="start SGLang with --enable-metrics",
    no_token_ids="use SGLang 1.0 or later, with the model's own template or a --chat-template in Jinja",
    no_totals="for audits and ejection in full duplex, start SGLang with --enable-metrics",
    remote_ranks=(
        "give this endpoint an `events_listen`, and set endpoint to that host and port in SGLang's "
        "--kv-events-config, so that each rank connects to the router"
    ),
)


class _SglangUsageReader(UsageReader):
    """Some releases and APIs leave out a count of 0. So does a server without `--enable-cache-report`."""

    def __init__(self, engine: "SglangEngine") -> None:
        super().__init__(0 if engine.reports_hits else None)
        self._engine = engine
        self._needs_the_flag = False

    def feed(self, chunk: bytes) -> None:
        # `/generate` and `/v1/responses` lack this field, and report their hits without the flag too.
        self._needs_the_flag = self._needs_the_flag or b'"prompt_tokens_details"' in chunk
        super().feed(chunk)

    def usage(self) -> Usage | None:
        usage = super().usage()
        if usage and self._needs_the_flag:
            self._engine.reports_hits = True
        return usage


class _PortInfo(msgspec.Struct):
    disaggregation_bootstrap_port: int | None = None


class SglangEngine(Engine):
    kind = "sglang"
    is_unready_in_pauses = True
    decode_events = staticmethod(decode_batch)
    fixes = SGLANG_FIXES
    tool_options: Mapping[str, object] = {}
    """With a choice of `none`, SGLang would drop the tools."""
    _probe_fields = _NO_TRANSFER

    def __init__(self, calls: EngineCalls) -> None:
        super().__init__(calls)
        self._loads = OptionalRoute(calls, "/v1/loads?include=core")
        self._metrics = OptionalRoute(calls, "/metrics")
        self._info = ServerInfo()
        self.reports_hits = False
        """Whether it has `--enable-cache-report`. Without `/server_info`, the first reported hit tells."""

    def request_name(self, name: ServedName) -> str:
        return f"{name.parent}:{name.id}" if name.parent else name.id

    def rank_headers(self, position: int | None) -> Mapping[str, str]:
        """With SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES=1 the second one wins, so a client's must not stay."""
        names = ("x-data-parallel-rank", "x-override-routed-dp-rank")
        return {} if position is None else dict.fromkeys(names, str(position))

    def priority(self, header: str | None, in_body: int | None) -> int:
        """SGLang serves higher numbers first by default, and does not read vLLM's header."""
        return (in_body or 0) * (-1 if self._info.schedule_low_priority_values_first else 1)

    def id_fields(self, ids: object) -> Mapping[str, object]:
        """With ids, SGLang would leave out the stop strings of a template that is not in Jinja."""
        return {"input_ids": ids} if (self._info.chat_template or ".jinja").endswith(".jinja") else {}

    def usage_reader(self) -> UsageReader:
        return _SglangUsageReader(self)

    async def check_health(self, target: str) -> None:
        if self.health_path == self.traits.health_path:
            try:
                await self._calls.call(target, self.traits.health_path)
            except EngineError as error:
                if error.status not in NO_SUCH_ROUTE:
                    raise
                self.health_path = HEALTH_PATH
            else:
                return
        try:
            await self._calls.call(target, self.health_path, seconds=_HEALTH_SECONDS)
        except EngineError as error:
            if error.status is None and not error.timed_out:
                self.health_path = self.traits.health_path  # It may come back as a newer release.
            raise

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        self._info = info = await self._calls.json(target, "/server_info", ServerInfo)
        self.reports_hits, self.keeps_sessions = info.enable_cache_report, info.enable_session_radix_cache
        is_decoder = info.disaggregation_mode == "decode"
        self.has_prefix_cache = not (is_decoder and info.disable_radix_cache)
        self.server_flags = {
            "reasoning_parser": info.reasoning_parser,
            "enable_multimodal": info.enable_multimodal,
            "unnamed_keys": info.unnamed_keys,
        }
        try:
            return info.event_sources()
        except (ValueError, RecursionError):
            raise EngineError("/server_info names a socket that we cannot use", 200) from None

    async def metrics(self, target: str) -> EngineMetrics:
        loads, text = await self._loads.get(target), await self._metrics.get(target)
        if loads is None and text is None:
            raise EngineError("neither /v1/loads nor /metrics answers")
        return read_metrics(loads, text)

    async def version(self, target: str) -> str:
        if not self._info.version:
            raise EngineError("/server_info has given no version")
        return self._info.version[:100]

    def caches_alone(self, role: Role) -> bool:
        """From 1.0 on, a prefiller answers such a request itself."""
        mode = self._info.disaggregation_mode or role
        if mode == "prefill":
            return (release_of(self._info.version) or (0, 0)) >= (1, 0)
        return mode != "decode"

    def room_fields(self, target: str, port: int | None, position: int | None, ranks: int) -> Changes:
        """Both engines meet in a room at the prefiller's port. The room also tells the rank."""
        # Prompt i of a list takes room + i, so rooms lie far apart and well below 2^63.
        room = (1 + secrets.randbits(52)) * ranks + (position or 0)
        host, port = addresses.split(target)[0], port or _BOOTSTRAP_PORT
        fields = {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}
        return fields if position is None else fields | {"disagg_prefill_dp_rank": position}

    def prefill_changes(self, body: bytes, api: Api | None, edits: Changes) -> Changes:
        """A rank that the client names is meant for the decoder. `/generate` reads ours from the body."""
        dropped = dict.fromkeys(("stream_options", "data_parallel_rank", "background"))
        return {"stream": False, **dropped, "routed_dp_rank": edits.get("disagg_prefill_dp_rank")}

    async def bootstrap_port(self, target: str, seconds: float) -> int:
        try:
            info = await self._calls.json(target, "/server_info", _PortInfo, seconds=seconds)
        except EngineError as error:
            if error.status not in (200, *NO_SUCH_ROUTE):
                raise
            return _BOOTSTRAP_PORT
        return info.disaggregation_bootstrap_port or _BOOTSTRAP_PORT

    def accepts(self, prefiller: Engine) -> bool:
        return isinstance(prefiller, SglangEngine)

    def session_headers(self, session_id: str) -> Mapping[str, str]:
        return {}
