# The router in the compose stack. After a change, run `python -m deploy.generate` for envoy.yaml.
grpc: 0.0.0.0:9002
metrics: 0.0.0.0:9090
models:
  - name: tiny
    tokenizer: /var/cache/prefixroute/tiny
endpoints:
  - vllm-1:8000
  - vllm-2:8000
  - vllm-3:8000
response_headers: true
# The default, 0.01, suits a busy pool. At a few requests a second it would leave the audited panels empty.
audit_share: 0.5
