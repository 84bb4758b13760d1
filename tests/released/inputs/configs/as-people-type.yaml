---
# Numbers that are names, URLs for addresses, anchors, and keys with nothing after them.
models:
  - &first
    name: 1.10
    revision: 0123e45
    aliases: one
  - <<: *first
    name: 2024-01-01
    aliases: []
  - "  padded  "
endpoints:
  - http://10.0.0.1:8000/
  - HTTP://10.0.0.2:8000/v1/
  - [::1]:8000
  - address: "[fd00:0::1]:8000"
    events: 10.0.0.3:5557
    replay: tcp://*:5558
    drain: yes
events_listen: tcp://*:6557
tls:
#  cert: a.pem
max_waiting: 012
fallbacks: "3"
max_index_blocks: 2_000_000
max_body_bytes: 10 MB
audit_share: 1e-2
response_headers: on
log_format: JSON
log_level: INFO
