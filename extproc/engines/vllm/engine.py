"""vLLM's own routes, and its rule for pairs."""

from collections.abc import Mapping

import msgspec

from extproc import addresses
from extproc.config import MAX_RANKS
from extproc.engines.adapter import EngineMetrics, EventSource, Fixes
from extproc.engines.calls import EngineError
from extproc.engines.engine import Engine
from extproc.engines.vllm import nixl
from extproc.engines.vllm.metrics import read_metrics
from scorer.prompts import Api
from scorer.prompts.settings import release_of

_RENDER_PATHS = {
    Api.CHAT: "/v1/chat/completions/render",
    Api.COMPLETIONS: "/v1/completions/render",
    Api.MESSAGES: "/v1/messages/render",
    Api.RESPONSES: "/v1/responses/render",
}
# vLLM answers 403 without --enable-scale-out. Older releases lack some of the routes.
_ROUTE_IS_OFF = (403, 404, 405, 501)
_EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5857"}'"""
)

VLLM_FIXES = Fixes(
    unreachable="start vLLM, with --host 0.0.0.0 and this --port",
    api_key="set api_key or PREFIXROUTE_API_KEY to vLLM's --api-key",
    model_name="start vLLM with --served-model-name as under `models:`, or add its name there",
    no_events=(
        f"start vLLM with --enable-prefix-caching {_EVENTS_FLAG}; before 0.31 also set `events`; "
        "if its endpoint is a plain host and port, set `events_listen`"
    ),
    no_replay='"replay_endpoint" in --kv-events-config heals lost events',
    silent_replay=f"start vLLM with {_EVENTS_FLAG}, or correct `replay`",
    no_cached_tokens="start vLLM with --enable-prompt-tokens-details",
    no_offload_tokens='set "self_describing_kv_events": true in kv_connector_extra_config',
    no_load="start vLLM without --disable-log-stats",
    no_token_ids="use vLLM 0.33 or later, and from 0.36 on start it with --enable-prompt-token-ids",
    remote_ranks=(
        "set endpoint and replay_endpoint to tcp://*:0 in vLLM's --kv-events-config, "
        "and set no event ports here, so that each rank reports its own address"
    ),
)


class _Publisher(msgspec.Struct):
    enable_kv_cache_events: bool = True
    endpoint: str | None = None
    replay_endpoint: str | None = None


class _Rendered(msgspec.Struct):
    token_ids: list[int]


class VllmEngine(Engine):
    kind = "vllm"
    fixes = VLLM_FIXES
    _has_answered_version = False

    prefill_changes = staticmethod(nixl.prefill_changes)
    decoder_fields = staticmethod(nixl.decoder_fields)

    def accepts(self, prefiller: Engine) -> bool:
        """NIXL's handshake compares a hash that covers the whole version. An unknown one may be equal."""
        releases = {self.release, prefiller.release} - {None}
        return isinstance(prefiller, VllmEngine) and len(releases) <= 1

    async def learn_release(self, target: str, may_have_restarted: bool) -> bool:
        before = self.release
        if may_have_restarted or not self._has_answered_version:
            try:
                version = await self.version(target)
                self.release, self._has_answered_version = version if release_of(version) else None, True
            except EngineError as error:
                self.release, self._has_answered_version = None, (error.status or 500) < 500
        return self.release != before

    def id_fields(self, ids: object) -> Mapping[str, object]:
        return {"kv_transfer_params": {"prompt_token_ids": ids}}

    async def metrics(self, target: str) -> EngineMetrics:
        return read_metrics(await self._calls.call(target, "/metrics"))

    async def event_sources(self, target: str) -> dict[int, EventSource]:
        publishers = await self._calls.json(target, "/kv_event_sources", dict[int, _Publisher])
        try:
            return {
                rank: EventSource(
                    addresses.parse_socket(each.endpoint),
                    each.replay_endpoint and addresses.parse_socket(each.replay_endpoint),
                )
                for rank, each in sorted(publishers.items())[:MAX_RANKS]
                if each.enable_kv_cache_events and each.endpoint
            }
        except ValueError:
            raise EngineError("/kv_event_sources names a socket that we cannot use", 200) from None

    async def render(self, target: str, api: Api, body: bytes, seconds: float) -> list[list[int]] | None:
        path = _RENDER_PATHS[api]
        try:
            if api is Api.COMPLETIONS:
                prompts = await self._calls.json(target, path, list[_Rendered], body, seconds)
            else:
                prompts = [await self._calls.json(target, path, _Rendered, body, seconds)]
        except EngineError as error:
            if error.status in _ROUTE_IS_OFF:
                return None
            raise
        return [prompt.token_ids for prompt in prompts]
