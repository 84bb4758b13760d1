grpc_health: 0.0.0.0:7003
transport: grpcio
paths: [/v1/chat/completions, /v1/models]
models: [{name: unread, tokenize: none}]
endpoints:
  - {address: 10.0.0.1:8000, role: prefill, engine: vllm, weight: 0.1}
  - {address: 10.0.0.2:8000, role: decode, expect_events: false}
discovery:
  dns: a.example:8000
  prefill_dns: b.example:8000
engine: vllm
expect_events: false
disaggregation: direct
prefill_seconds: 90
endpoint_tls: {ca: /tls/engines.crt, server_name: engines.example, verify: true, prefill: false}
ejection: false
record: /traces/live.jsonl
tenants: [red, blue]
queue:
  enabled: true
  max_wait_seconds: 20
  proxy_hold_seconds: 25
  max_requests: 100
  max_bytes: 64MiB
  overflow: refuse
  tenant_header: x-team
  objectives: {chat: 10, batch: -1}
  trust_priority: true
