models: [{name: smol, max_model_len: 1, max_prompt_chars: 1024}]
endpoints: []
discovery: {kubernetes: {inference_pool: pool}, events_port: 1, replay_port: 2, ranks: 1}
tier_weights: {cpu: 0}
fallbacks: 0
max_waiting: 0
audit_share: 0
max_body_bytes: 1024
max_index_blocks: 1
deadline_seconds: 0.001
grace_seconds: 0
log_level: error
