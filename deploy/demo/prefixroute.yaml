# The router in the compose stack. After a change, run `python -m deploy.generate` for envoy.yaml.
models:
  - name: tiny
    tokenizer: /var/cache/prefixroute/tiny
endpoints:
  - vllm-1:8000
  - vllm-2:8000
  - vllm-3:8000
paths: inference
response_headers: true
# The default, 0.01, suits a busy pool. At a few requests a second it would leave the audited panels empty.
audit_share: 0.5
# Inside the container only: `docker compose -p prefixroute exec router prefixroute status`.
admin: 127.0.0.1:9091
