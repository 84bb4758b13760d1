models: [smol]
discovery: {dns: a.example:65535, events_port: 65535, replay_port: 65534, ranks: 256}
tier_weights: {cpu: 1}
fallbacks: 8
audit_share: 1
max_body_bytes: 1GiB
deadline_seconds: 60
grace_seconds: 86400
log_level: warning
