"""What `doctor` advises for an SGLang server."""

from extproc.engines.adapter import Fixes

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
    remote_ranks=(
        "give this endpoint an `events_listen`, and set endpoint to that host and port in SGLang's "
        "--kv-events-config, so that each rank connects to the router"
    ),
)
