grpc: 0.0.0.0:7002
metrics: "[::]:7090"
admin: 0.0.0.0:7091
admin_token: an example token
api_key: an example key
tls: {cert: /tls/tls.crt, key: /tls/tls.key, client_ca: /tls/ca.crt}
models:
  - name: org/modèle
    aliases: [short, shorter]
    tokenizer: org/tokenizer
    revision: v2
    chat_template: "{{ messages[0].content }}"
    chat_template_content_format: openai
    default_chat_template_kwargs: {enable_thinking: false, depth: 3, scale: 0.50, tone: dry}
    trust_request_chat_template: true
    exclude_tools_when_tool_choice_none: true
    reasoning_effort_map: {minimal: low}
    anthropic_disabled_thinking_effort: none
    max_model_len: 32768
    max_prompt_chars: 100000
    tokenize: local
  - {name: remote, tokenize: engine, chat_template_content_format: string}
endpoints:
  - {address: 10.0.0.1:8000, events: tcp://10.0.0.1:5557, replay: tcp://10.0.0.1:5567, ranks: 2}
  - {address: engine.example:8000, events_listen: tcp://0.0.0.0:6557, drain: true}
discovery:
  dns: [a.example:8000, b.example:8000]
  kubernetes: {namespace: llm, service: vllm, port: http}
  events_port: 5557
  replay_port: 5567
  ranks: 4
events_listen: [tcp://0.0.0.0:7557]
score: min_max
tier_weights: {CPU: 0.4, disk: 0.1}
fallbacks: 2
max_waiting: 12
audit_share: 0.5
response_headers: true
score_metadata: true
max_body_bytes: 8MiB
max_index_blocks: 1000000
deadline_seconds: 0.25
grace_seconds: 60
log_format: json
log_level: debug
