"""What `doctor` advises for a vLLM server."""

from extproc.engines.adapter import Fixes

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
    remote_ranks=(
        "set endpoint and replay_endpoint to tcp://*:0 in vLLM's --kv-events-config, "
        "and set no event ports here, so that each rank reports its own address"
    ),
)
